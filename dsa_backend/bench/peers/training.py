"""cuDNN's training kernels on the benchmark's inputs. They take a batch axis, of one here."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsa_backend.bench.workload import Call, Peer
from dsa_backend.bench.workloads.attention import LATENT, SCALE
from dsa_backend.bench.workloads.training import Results, TrainingInputs


def peers(inputs: TrainingInputs) -> list[Peer]:
    return [Peer("cuDNN", partial(_prepare, inputs), capturable=False)]


def _prepare(x: TrainingInputs) -> Call:
    from cudnn import DSA

    step, indices = x.shape.step, x.indices
    loss_grad, offsets = torch.ones(1, device=x.q.device), x.ends[:1] - 1

    def attend(indices: Tensor) -> Any:
        return DSA.sparse_attention_forward_wrapper(
            x.q, x.kv, indices, attn_sink=x.sink, softmax_scale=SCALE
        )

    def attend_backward(indices: Tensor, saved: Any) -> tuple[Tensor, Tensor]:
        grads = DSA.sparse_attention_backward_wrapper(
            *(x.q, x.kv, saved["out"], x.out_grad, saved["lse"], x.sink, indices),
            softmax_scale=SCALE,
            deterministic=step == "attend_backward_deterministic",
        )
        return grads["dq"][..., :LATENT], grads["dkv"]

    def target_of(indices: Tensor, saved: Any) -> Tensor:
        arguments = x.q[None], x.kv[None], saved["lse"][None], indices[None], SCALE
        return DSA.sparse_attn_score_recompute_wrapper(*arguments)["target"]

    def index_backward(indices: Tensor, target: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        student = x.index_q[None], x.weights[None], x.index_keys[None]
        grads = DSA.indexer_backward_wrapper(*student, target, predicted, indices[None], loss_grad)
        return grads["d_index_q"][0], grads["d_index_k"][0]

    def train_step() -> Results:
        """Unlike ours, it does not compute the loss's value."""
        student = x.index_q[None], x.index_keys[None, :, None], x.weights[None]
        scored = DSA.indexer_forward_wrapper(*student, ratio=1, q_causal_offsets=offsets)
        chosen = DSA.indexer_top_k_wrapper(scored["scores"][0], x.ends, x.shape.k)
        indices, predicted = chosen["indices"], chosen["values"].softmax(1)[None]
        saved = attend(indices)
        index_grads = index_backward(indices, target_of(indices, saved), predicted)
        return Results(indices, None, *attend_backward(indices, saved), *index_grads)

    if step == "train_step":
        return train_step
    saved = attend(indices)
    if step == "score_recompute":
        return lambda: Results(indices, target_of(indices, saved)[0])
    if step == "index_backward":
        # Each call overwrites the target, which spoils later results but not their time.
        target = target_of(indices, saved)
        predicted = DSA.sparse_indexer_score_recompute_wrapper(
            x.index_q[None], x.index_keys[None], x.weights[None], indices[None]
        )["predict"]
        grads = partial(index_backward, indices, target, predicted)
        return lambda: Results(indices, None, None, None, *grads())
    return lambda: Results(indices, None, *attend_backward(indices, saved))

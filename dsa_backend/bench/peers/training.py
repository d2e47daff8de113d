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


def _prepare(inputs: TrainingInputs) -> Call:
    from cudnn import DSA

    chain, step, indices = _Chain(DSA, inputs), inputs.shape.step, inputs.indices
    if step == "train_step":
        return chain.train_step
    saved = chain.attend(indices)
    if step == "score_recompute":
        return lambda: Results(indices, chain.target(indices, saved)[0])
    if step == "index_backward":
        # Each call overwrites the target, which spoils later results but not their time.
        target = chain.target(indices, saved)
        predicted = DSA.sparse_indexer_score_recompute_wrapper(
            inputs.index_q[None], inputs.index_keys[None], inputs.weights[None], indices[None]
        )["predict"]
        return lambda: Results(
            indices, None, None, None, *chain.index_backward(indices, target, predicted)
        )
    return lambda: Results(indices, None, *chain.attend_backward(indices, saved))


class _Chain:
    def __init__(self, library: Any, inputs: TrainingInputs) -> None:
        self.library, self.inputs = library, inputs
        self.loss_grad = torch.ones(1, device=inputs.q.device)
        self.offsets = inputs.ends[:1] - 1

    def attend(self, indices: Tensor) -> Any:
        x = self.inputs
        return self.library.sparse_attention_forward_wrapper(
            x.q, x.kv, indices, attn_sink=x.sink, softmax_scale=SCALE
        )

    def attend_backward(self, indices: Tensor, saved: Any) -> tuple[Tensor, Tensor]:
        x = self.inputs
        grads = self.library.sparse_attention_backward_wrapper(
            *(x.q, x.kv, saved["out"], x.out_grad, saved["lse"], x.sink, indices),
            softmax_scale=SCALE,
            deterministic=x.shape.step == "attend_backward_deterministic",
        )
        return grads["dq"][..., :LATENT], grads["dkv"]

    def target(self, indices: Tensor, saved: Any) -> Tensor:
        x = self.inputs
        arguments = x.q[None], x.kv[None], saved["lse"][None], indices[None], SCALE
        return self.library.sparse_attn_score_recompute_wrapper(*arguments)["target"]

    def index_backward(
        self, indices: Tensor, target: Tensor, predicted: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = self.inputs
        student = x.index_q[None], x.weights[None], x.index_keys[None]
        grads = self.library.indexer_backward_wrapper(
            *student, target, predicted, indices[None], self.loss_grad
        )
        return grads["d_index_q"][0], grads["d_index_k"][0]

    def train_step(self) -> Results:
        """Unlike ours, it does not compute the loss's value."""
        x = self.inputs
        student = x.index_q[None], x.index_keys[None, :, None], x.weights[None]
        scored = self.library.indexer_forward_wrapper(
            *student, ratio=1, q_causal_offsets=self.offsets
        )
        chosen = self.library.indexer_top_k_wrapper(scored["scores"][0], x.ends, x.shape.k)
        indices, predicted = chosen["indices"], chosen["values"].softmax(1)[None]
        saved = self.attend(indices)
        index_grads = self.index_backward(indices, self.target(indices, saved), predicted)
        return Results(indices, None, *self.attend_backward(indices, saved), *index_grads)

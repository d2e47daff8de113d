"""Benchmark inputs for the training kernels: the last queries of one long, contiguous sequence."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import TOP_K, Random
from dsa_backend.bench.workloads.attention import LATENT, SCALE, WIDTH
from dsa_backend.bench.workloads.indexer import WIDTH as INDEX_WIDTH
from dsa_backend.bench.workloads.lists import NEIGHBOURS, Lists, draw_lists, waves
from dsa_kernels import indexer_loss, indexer_topk, sparse_attention
from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.loss.divergence import choose_steps
from dsa_kernels.loss.reference import normalise

Step = Literal[
    "attend_backward",
    "attend_backward_deterministic",
    "score_recompute",
    "index_backward",
    "train_step",
]
_PROBED_QUERIES = 200
_ORACLE_CHUNK = 16
# Fitted, so that the indexer's own lists overlap as `real` ones do.
_SPECTRAL_SLOPE, _NOISE = 0.54, 0.1


@dataclass(frozen=True)
class TrainingShape:
    step: Step
    heads: int
    lists: Lists
    index_heads: int = 64
    context: int = 32768
    tokens: int = 4096
    k: int = TOP_K

    def shrunk(self) -> "TrainingShape":
        return replace(self, context=100, tokens=6, k=32)

    def floor_us(self) -> float:
        """The BF16 products alone."""
        scores, index = self.heads * WIDTH, self.index_heads * INDEX_WIDTH
        forward = scores + self.heads * LATENT
        backward = 2 * forward + scores
        selecting = index * (self.context - self.tokens / 2) / self.k
        per_pair = {
            "score_recompute": scores,
            "index_backward": 3 * index,
            "train_step": selecting + forward + backward + scores + 3 * index,
        }.get(self.step, backward)
        return workload.EMPTY_GRAPH_US + 2 * per_pair * self.tokens * self.k / workload.BF16_FLOPS


class Results(NamedTuple):
    """What a step computed from `indices`. The loss is the mean KL."""

    indices: Tensor
    target: Tensor | None = None
    latent_grad: Tensor | None = None
    kv_grad: Tensor | None = None
    index_q_grad: Tensor | None = None
    index_keys_grad: Tensor | None = None


class TrainingInputs:
    def __init__(self, shape: TrainingShape, device: torch.device) -> None:
        self.shape, random, tokens = shape, Random(device), shape.tokens

        def normal(*size: int) -> Tensor:
            return random.normal(*size, dtype=torch.bfloat16)

        def like_neighbours(*size: int) -> Tensor:
            """Makes the indexer's own selections overlap as the case says."""
            if shape.lists == "uniform":
                return normal(tokens, *size)
            if shape.lists == "real":
                drift = waves(torch.arange(tokens, device=device), _SPECTRAL_SLOPE)
                smooth = torch.tensordot(drift.bfloat16(), normal(drift.shape[1], *size), 1)
                return smooth + _NOISE * normal(tokens, *size)
            bases = normal(-(-tokens // NEIGHBOURS), *size).repeat_interleave(NEIGHBOURS, 0)
            return (9 * bases[:tokens] + normal(tokens, *size)) / 9

        self.q, self.kv = normal(tokens, shape.heads, WIDTH), normal(shape.context, WIDTH)
        self.out_grad = normal(tokens, shape.heads, LATENT)
        self.sink = torch.full((shape.heads,), -1e4, device=device)  # cuDNN needs one
        self.index_q = like_neighbours(shape.index_heads, INDEX_WIDTH)
        self.index_keys = normal(shape.context, INDEX_WIDTH)
        self.weights = like_neighbours(shape.index_heads) / (shape.index_heads * INDEX_WIDTH) ** 0.5
        self.ends = torch.arange(1 - tokens, 1, device=device).int() + shape.context
        earlier = torch.full_like(self.ends, shape.context - tokens)
        self.indices = draw_lists(random, earlier, shape.k, shape.lists, tokens)

    def ours(self, implementation: str | None) -> workload.Call:
        step, indices = self.shape.step, self.indices
        latent, rope, kv, index_q, index_keys, weights = leaves = [
            tensor.detach().requires_grad_()
            for tensor in (
                *self.q.tensor_split([LATENT], 2),
                *(self.kv, self.index_q, self.index_keys, self.weights.float()),
            )
        ]
        teacher, student = ((latent, rope), kv), (index_q, index_keys, weights)
        starts = torch.zeros_like(self.ends)

        def attend(indices: Tensor) -> tuple[Tensor, Tensor]:
            return sparse_attention(
                *teacher, indices, SCALE, sink=self.sink, implementation=implementation
            )

        def mean_loss(**support: Any) -> Tensor:
            arguments = *student, *teacher, SCALE
            return indexer_loss(*arguments, **support, implementation=implementation).mean()

        def train_step() -> Results:
            arguments = *student, starts, self.ends, self.shape.k
            chosen = indexer_topk(*arguments, return_softmax=True, implementation=implementation)
            out, lse = attend(chosen.indices)
            loss = mean_loss(indices=chosen.indices, lse=lse, softmax=chosen.softmax)
            grads = torch.autograd.grad([out, loss], leaves, [self.out_grad, torch.ones_like(loss)])
            return Results(chosen.indices, None, grads[0], *grads[2:5])

        if step == "train_step":
            return train_step
        if step == "index_backward":
            loss = mean_loss(indices=indices)
            grads = functools.partial(torch.autograd.grad, loss, student, retain_graph=True)
            return lambda: Results(indices, None, None, None, *grads()[:2])
        out, lse = attend(indices)
        if step == "score_recompute":
            return self._recompute(lse.detach(), implementation)

        def attend_backward() -> Results:
            before = torch.are_deterministic_algorithms_enabled()
            torch.use_deterministic_algorithms(step == "attend_backward_deterministic")
            try:
                grads = torch.autograd.grad(out, leaves[:3], self.out_grad, retain_graph=True)
            finally:
                torch.use_deterministic_algorithms(before)
            return Results(indices, None, grads[0], grads[2])

        return attend_backward

    def _recompute(self, lse: Tensor, implementation: str | None) -> workload.Call:
        """The first step of `indexer_loss`, which the peer offers by itself."""
        teacher = Teacher(self.q[..., :LATENT], self.q[..., LATENT:], self.kv, SCALE)
        student = Student(self.index_q, self.index_keys, self.weights)
        support = Support(len(self.kv), self.indices, None, None)
        steps = choose_steps(student, teacher, support, implementation)
        return lambda: Results(
            self.indices, normalise(steps.attention_scores(teacher, support, lse))
        )

    def check(self, results: Results) -> None:
        """All must be finite, and one key and the queries that list it must agree with FP64."""
        key = workload.probed_key(results.indices, _PROBED_QUERIES)
        queries = (results.indices == key).any(1).nonzero()[:, 0]
        parts = [self._exact(part, results.indices, key) for part in queries.split(_ORACLE_CHUNK)]
        for name, actual, *exact in list(zip(Results._fields, results, *parts, strict=True))[1:]:
            if actual is None:
                continue
            workload.check_finite(name, actual)
            of_keys = name in ("kv_grad", "index_keys_grad")
            expected = torch.stack(exact).sum(0) if of_keys else torch.cat(exact)
            workload.check_near(
                name, actual[key if of_keys else queries], expected, 2**-6, dim=None
            )

    def _exact(self, queries: Tensor, indices: Tensor, key: int) -> Results:
        """These queries' results, and their part of one key's."""
        lists = indices[queries]
        inputs = self.q[queries], self.kv[lists], self.index_q[queries], self.index_keys[lists]
        q, kv, index_q, index_keys = leaves = [x.double().requires_grad_() for x in inputs]
        probabilities = (SCALE * q @ kv.mT).softmax(2)
        target = probabilities.detach().mean(1)
        scores = self.weights[queries, None].double() @ (index_q @ index_keys.mT).relu()
        loss = -(target * scores[:, 0].log_softmax(1)).sum() / self.shape.tokens
        total = loss + (probabilities @ kv[..., :LATENT] * self.out_grad[queries]).sum()
        grads = torch.autograd.grad(total, leaves)
        kv_grad, index_keys_grad = (grad[lists == key].sum(0) for grad in grads[1::2])
        return Results(lists, target, grads[0][..., :LATENT], kv_grad, grads[2], index_keys_grad)

"""Random inputs of the indexer's loss, and an FP64 oracle: autograd through dense matrices."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_kernels import indexer_loss
from tests.kernels.attention_problem import random_lists
from tests.kernels.compare import assert_within
from tests.kernels.pools import int32

STUDENT = ("index_q", "index_keys", "weights")


@dataclass
class LossProblem:
    index_q: Tensor
    index_keys: Tensor
    weights: Tensor
    q: Tensor
    kv: Tensor
    upstream: Tensor  # [T], the gradient of the loss
    scale: float = 0.07
    indices: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None

    @classmethod
    def random(
        cls,
        form,
        counts,
        *,
        keys=None,
        heads=8,
        kv_heads=None,
        index_heads=32,
        width=576,
        dtype=torch.bfloat16,
    ):
        """Query t has `counts[t]` keys: overlapping lists if "sparse", else ranges.

        With `kv_heads` the teacher is grouped-query attention.
        """
        counts, queries, most = int32(counts), len(counts), max(counts)
        keys = keys or most + 40
        kv_shape = (keys, width) if kv_heads is None else (keys, kv_heads, width)
        shapes = [(queries, index_heads, 128), (keys, 128), (queries, heads, width), kv_shape]
        # Eighths multiply and add exactly, so no rounding decides which side of the ReLU is taken.
        index_q, index_keys, q, kv = ((torch.randn(s) * 8).round().div(8).to(dtype) for s in shapes)
        weights = torch.randn(queries, index_heads) * (index_heads * 128) ** -0.5
        weights = weights.to(torch.promote_types(dtype, torch.float32))
        problem = cls(index_q, index_keys, weights, q, kv, torch.randn(queries))
        if form == "sparse":
            lists = random_lists(queries, keys, most, "shared")
            return replace(problem, indices=lists.where(torch.arange(most) < counts[:, None], -1))
        starts = int32(torch.rand(queries) * (keys - counts))
        return replace(problem, starts=starts, ends=starts + counts)

    def multiplicity(self):
        """How often each query counts each key: [T, N]."""
        keys = torch.arange(len(self.kv))
        if self.indices is None:
            return ((keys >= self.starts[:, None]) & (keys < self.ends[:, None])).double()
        return torch.stack([(row[:, None] == keys).sum(0) for row in self.indices]).double()

    def arguments(self):
        """Fresh leaves, with NaN in every key that no query sees and every query that sees none."""
        seen = self.multiplicity() > 0
        arguments = {name: getattr(self, name) for name in ("scale", "indices", "starts", "ends")}
        for name in (*STUDENT, "q", "kv"):
            poisoned = getattr(self, name).clone()
            poisoned[~seen.any(0 if name in ("index_keys", "kv") else 1)] = math.nan
            arguments[name] = poisoned.requires_grad_()
        return arguments

    def run(self, function=indexer_loss, **options):
        """Return the loss and the student's three gradients."""
        arguments = self.arguments() | options
        loss = function(**arguments)
        loss.backward(self.upstream.to(loss.dtype))
        return loss.detach(), *(arguments[name].grad for name in STUDENT)

    def logits(self):
        """Attention's, in FP64: [H, T, N]."""
        kv = self.kv.double().view(len(self.kv), -1, self.kv.shape[-1])
        q = self.q.double().unflatten(1, (kv.shape[1], -1))
        return self.scale * torch.einsum("tghd,ngd->ghtn", q, kv).flatten(0, 1)

    def oracle(self):
        student = [getattr(self, name).double().clone().requires_grad_() for name in STUDENT]
        index_q, index_keys, weights = student
        times = self.multiplicity()
        used = times.any(1)
        bias = times.log().where(used[:, None], 0)
        target = (self.logits() + bias).softmax(2).mean(0)
        products = torch.einsum("thd,nd->thn", index_q, index_keys)
        scores = torch.einsum("th,thn->tn", weights, products.relu())
        log_predicted = (scores + bias).log_softmax(1).where(times > 0, 0)
        log_target = (target / times.clamp(min=1)).clamp(min=1e-10).log() + bias.nan_to_num(0, 0, 0)
        loss = (target * (log_target - log_predicted)).sum(1) * used
        return loss.detach(), *torch.autograd.grad(loss, student, self.upstream.double())

    def check(self, result):
        __tracebackhide__ = True
        # A probability inherits the absolute error of its logit, which grows with the logit.
        largest = 1 + 100 * abs(self.scale) + 100 * float(self.weights.abs().max())
        accumulation = largest * (2**-48 if self.q.dtype == torch.float64 else 2**-20)
        for name, actual, expected in zip(("loss", *STUDENT), result, self.oracle(), strict=True):
            assert name == "loss" or actual.dtype == getattr(self, name).dtype
            tolerance = torch.finfo(actual.dtype).eps / 2 * expected.abs()
            assert_within(name, actual, expected, tolerance + accumulation * expected.abs().max())

"""Random grouped-query inputs, their layouts in memory, and an FP64 oracle with a plain softmax."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_kernels import gqa_sparse_attention, paged_gqa_sparse_attention
from tests.kernels.attention_problem import Layout, random_lists
from tests.kernels.compare import assert_within
from tests.kernels.pools import after_rows, as_bytes, int32, pad_to_pages, scatter_pages
from tests.kernels.target import guarded

FP8 = torch.float8_e4m3fn


def attend(target, layout, **options):
    """Run a layout into poisoned outputs."""
    arguments = layout.arguments | options
    q = arguments["q"]
    with guarded() as new:
        out, lse = new(q.shape, q.dtype), new(q.shape[:2], torch.float32)
        target.call(layout.operator, **arguments, out=out, lse=lse)
    return out, lse


@dataclass
class GqaProblem:
    q: Tensor  # [T, heads, width]
    kv: Tensor  # [R, L, KV heads, 2, width], as stored
    requests: Tensor  # [T]
    indices: Tensor  # [T, K] or [T, KV heads, K], within the request
    lengths: Tensor | None = None
    block: int = 1
    ends: Tensor | None = None
    scales: Tensor | None = None  # [KV heads, 2], for FP8
    scale: float = 0.15

    @classmethod
    def random(
        cls, requests, heads, k, *, length=None, fp8=False, per_head=False, block=1, lists="uniform"
    ):
        """`heads` is (query heads, KV heads, width); `requests` as in `AttentionProblem.random`."""
        requests = int32(torch.arange(requests) if isinstance(requests, int) else requests)
        (heads, kv_heads, width), count = heads, len(requests)
        length = length or (k // 64 + 1) * 128 * block
        kv = torch.randn(int(requests.max()) + 1, length, kv_heads, 2, width)
        indices = [random_lists(count, length // block, k, lists) for _ in range(kv_heads)]
        return cls(
            q=torch.randn(count, heads, width).bfloat16(),
            kv=(kv * 40).clamp(-448, 448).to(FP8) if fp8 else kv.bfloat16(),
            requests=requests,
            indices=torch.stack(indices, 1) if per_head else indices[0],
            block=block,
            scales=(torch.rand(kv_heads, 2) + 0.5) / 40 if fp8 else None,
        )

    def counted(self):
        """Return which slots count, and their rows among all requests': [T, KV heads, slots]."""
        (_, length, kv_heads, *_), (count, *_, k) = self.kv.shape, self.indices.shape
        indices = self.indices.view(count, -1, k).expand(-1, kv_heads, -1).long()
        if self.lengths is not None:
            indices = indices.where(torch.arange(k) < self.lengths.view(count, -1, 1), -1)
        positions = (indices[..., None] * self.block + torch.arange(self.block)).flatten(2)
        counts = (positions >= 0) & (positions < length)
        if self.ends is not None:
            counts &= positions < self.ends[:, None, None]
        return counts, (positions + self.requests[:, None, None] * length).where(counts, 0)

    def poisoned_bytes(self):
        """The cache with 0xFF in every byte that no index names: [R, L, KV heads, bytes]."""
        counts, rows = self.counted()
        unused = torch.ones(self.kv.shape[:3], dtype=torch.bool)
        unused.view(-1)[(rows * self.kv.shape[2] + self._heads())[counts]] = False
        return as_bytes(self.kv.flatten(3)).masked_fill(unused[..., None], 0xFF)

    def layout(self, name, **options):
        return getattr(self, name)(**options)

    def contiguous(self, offset=0):
        memory, length = self.poisoned_bytes().flatten(0, 1), self.kv.shape[1]
        skipped = offset // memory[0].numel() // self.block * self.block
        k, v = after_rows(memory, skipped).view(self.kv.dtype).chunk(2, 2)
        first, entries = self.requests * length + skipped, self.indices.long()
        inside = entries + first.view(-1, *[1] * (entries.ndim - 1)) // self.block
        outside = (entries + (len(k) - length) // self.block).clamp(max=2**31 - 1)
        indices = entries.where(entries < 0, inside.where(entries < length // self.block, outside))
        ends = None if self.ends is None else int32(self.ends.clamp(0, length) + first)
        arguments = self._arguments(k=k, v=v, indices=int32(indices), ends=ends)
        return Layout(gqa_sparse_attention, arguments)

    def paged(self, page=16, heads_first=False, **pool_options):
        """As in vLLM, a token's key and value share a row, and either axis of a page may lead."""
        assert self.kv.shape[1] % page == 0
        kv_heads = self.kv.shape[2]
        pages = pad_to_pages(self.poisoned_bytes().flatten(2), page)
        if heads_first:
            pages = pages.unflatten(3, (kv_heads, -1)).transpose(2, 3).flatten(3)
        pool, table = scatter_pages(pages, self.kv.dtype, **pool_options)
        pool = pool.unflatten(2, (page if heads_first else kv_heads, -1))
        k, v = (pool.transpose(1, 2) if heads_first else pool).chunk(2, 3)
        paging = {"block_table": table, "requests": self.requests.clone()}
        if self.scales is not None:
            paging |= {"k_scale": self.scales[:, 0], "v_scale": self.scales[:, 1]}
        lists = {"indices": self.indices.clone(), "ends": self.ends}
        arguments = self._arguments(k_pages=k, v_pages=v, **paging, **lists)
        return Layout(paged_gqa_sparse_attention, arguments)

    def _arguments(self, **more):
        lists = {"lengths": self.lengths, "block": self.block}
        return {"q": self.q, "scale": self.scale} | lists | more

    def _heads(self):
        return torch.arange(self.kv.shape[2])[:, None]

    def _chunks(self):
        slots = self.indices.shape[-1] * self.block * self.kv.shape[2]
        step = max(1, (1 << (18 if self.q.is_cuda else 13)) // slots)
        counts, rows = self.counted()
        for first in range(0, len(self.q), step):
            which = slice(first, first + step)
            yield which, counts[which], rows[which]

    def _oracle(self, which, counts, rows):
        """FP64 `(q, k, v, weights, lse)`, with axes [query, KV head, head or slot, ...]."""
        kv = self.kv.flatten(0, 1)[rows, self._heads()].double()
        if self.scales is not None:
            kv = kv * self.scales[:, None, :, None]
        k, v = kv.where(counts[..., None, None], 0).unbind(3)
        q = self.q[which].double().unflatten(1, (k.shape[1], -1))
        empty = ~counts.any(2)[:, :, None, None]
        logits = (self.scale * q @ k.mT).where(counts[:, :, None] | empty, -math.inf)
        lse = logits.logsumexp(3, keepdim=True)
        return q, k, v, (logits - lse).exp().where(~empty, 0), lse.where(~empty, -math.inf)

    def check(self, result):
        """The bounds are those of `AttentionProblem`, for at most 16 additions in a logit."""
        __tracebackhide__ = True
        parts = []
        for chunk in self._chunks():
            q, k, v, weights, lse = self._oracle(*chunk)
            terms = (q.abs() @ k.abs().mT).amax(3, keepdim=True) * abs(self.scale)
            lse_tolerance = 2**-24 * (16 * terms + 8 * lse.abs().nan_to_num(0, 0) + 128)
            out, spread = weights @ v, (weights.square() @ v.square()).sqrt()
            out_tolerance = 2**-8 * (2 * out.abs() + 4 * spread) + 2**-100
            out_tolerance += 2 * lse_tolerance * (weights @ v.abs())
            parts.append([x.flatten(1, 2) for x in (out, out_tolerance, lse, lse_tolerance)])
        out, out_tolerance, lse, lse_tolerance = map(torch.cat, zip(*parts, strict=True))
        assert_within("lse [query, head]", result[1], lse[..., 0], lse_tolerance[..., 0])
        assert_within("out [query, head, channel]", result[0], out, out_tolerance)

    def check_gradients(self, gradients, out_grad, lse_grad):
        """P and dS are rounded to BF16 before their products, and so is the saved output.

        Those errors are independent, each with a standard deviation under half of 2^-8, so their
        sum is held to eight standard deviations. The rounding of the result is added.
        """
        __tracebackhide__ = True
        width = self.q.shape[2]
        q_grad, q_variance = torch.zeros(2, *self.q.shape, dtype=torch.float64)
        sums = torch.zeros(4, self.kv.shape[:3].numel(), width, dtype=torch.float64)
        for which, counts, rows in self._chunks():
            q, k, v, p, _ = self._oracle(which, counts, rows)
            upstream, out = out_grad[which].double().reshape(q.shape), p @ v
            delta = (upstream * out).sum(3, keepdim=True)
            delta -= lse_grad[which].view(delta.shape)
            ds = self.scale * p * (upstream @ v.mT - delta)
            drift = self.scale**2 * (upstream.square() * (out.square() + p.square() @ v.square()))
            drift = drift.sum(3, keepdim=True)  # delta's error, which all of a row's slots share
            q_grad[which] = (ds @ k).flatten(1, 2)
            q_variance[which] = (ds.square() @ k.square() + drift * (p @ k).square()).flatten(1, 2)
            k_variance = (ds.square() + drift * p.square()).mT @ q.square()
            parts = ds.mT @ q, k_variance, p.mT @ upstream, p.square().mT @ upstream.square()
            targets = (rows * self.kv.shape[2] + self._heads()).flatten()
            sums.index_add_(1, targets, torch.stack(parts).flatten(1, 3))
        sums = sums.view(2, 2, -1, self.kv.shape[2], width)
        for name, actual, (exact, variance) in zip(
            "qkv", gradients, [(q_grad, q_variance), *sums], strict=True
        ):
            tolerance = 2**-8 * (exact.abs() + 4 * variance.sqrt())
            tolerance += 2**-24 * exact.abs().max() * (variance > 0)  # fixed point's resolution
            assert_within(f"the gradient of {name}", actual, exact, tolerance)

    def queries(self, which):
        names = ("q", "requests", "indices", "lengths", "ends")
        parts = {name: x[which].clone() for name in names if (x := getattr(self, name)) is not None}
        return replace(self, **parts)

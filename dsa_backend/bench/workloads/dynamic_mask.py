"""Benchmark inputs for causal dynamic mask attention, and PyTorch's two ways to compute it.

Our time includes choosing the keys. The peers get their masks before the clock starts.
"""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import TOP_K, Call, Peer, Random
from dsa_kernels import dynamic_mask_attention

_MASK_ROWS = 256  # built at a time


@dataclass(frozen=True)
class DynamicMaskShape:
    tokens: int
    rising: bool = False  # each key is more important than the last, so every query drops one
    heads: int = 32
    key_heads: int = 8
    width: int = 128
    keep: int = TOP_K

    def shrunk(self) -> "DynamicMaskShape":
        return replace(self, tokens=150, heads=4, key_heads=2, width=32, keep=32)

    def floor_us(self) -> float:
        """The two BF16 products, over the kept pairs."""
        keep = min(self.keep, self.tokens)
        pairs = self.tokens * keep - keep * (keep - 1) // 2
        return workload.EMPTY_GRAPH_US + 4 * self.width * self.heads * pairs / workload.BF16_FLOPS


class DynamicMaskInputs:
    def __init__(self, shape: DynamicMaskShape, device: torch.device) -> None:
        self.shape, self.group, random = shape, shape.heads // shape.key_heads, Random(device)
        self.q, self.k, self.v = (
            random.normal(shape.tokens, heads, shape.width, dtype=torch.bfloat16)
            for heads in (shape.heads, shape.key_heads, shape.key_heads)
        )
        importance = random.uniform(shape.tokens, shape.key_heads)
        self.importance = importance.sort(0).values if shape.rising else importance
        self.positions = torch.arange(shape.tokens, device=device)
        order = self.importance.T.argsort(dim=1, descending=True, stable=True)
        self.ranks = order.argsort(1).int().contiguous()

    def ours(self, implementation: str | None) -> Call:
        options = workload.attention_options(self.q, implementation)
        bounds = self.positions.new_tensor([0, self.shape.tokens])
        arguments = self.q, self.k, self.v, self.importance, self.shape.keep, bounds
        return lambda: dynamic_mask_attention(*arguments, **options)[0]

    def peers(self) -> list[Peer]:
        return [Peer("FlexAttention", self._flex), Peer("masked SDPA", self._sdpa)]

    def _flex(self) -> Call:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        shape, group, ranks, limits = self.shape, self.group, self.ranks, self._worst_ranks
        importance = self.importance.T.contiguous()

        def is_kept(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (ranks[head // group, key] <= limits[head // group, query])

        def biased(logit: Tensor, _: Tensor, head: Tensor, __: Tensor, key: Tensor) -> Tensor:
            return logit + importance[head // group, key]

        sizes = 1, shape.heads, shape.tokens, shape.tokens
        blocks = torch.compile(create_block_mask)(is_kept, *sizes, device=ranks.device)
        attend = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
        q, k, v = (x.transpose(0, 1).contiguous()[None] for x in (self.q, self.k, self.v))

        def call() -> Tensor:
            return attend(q, k, v, biased, blocks, enable_gqa=True)[0].transpose(0, 1)

        return call

    def _sdpa(self) -> Call:
        """Key heads become the batch, so that a group shares one mask."""
        shape, limits = self.shape, self._worst_ranks
        mask = self.q.new_empty((shape.key_heads, 1, shape.tokens, shape.tokens))
        for rows in self.positions.split(_MASK_ROWS):
            kept = self._visible_ranks(rows) <= limits[:, rows, None]
            mask[:, 0, rows] = self.importance.T[:, None].bfloat16().where(kept, -torch.inf)
        q = self.q.transpose(0, 1).unflatten(0, (shape.key_heads, -1)).contiguous()
        k, v = (x.transpose(0, 1)[:, None].expand_as(q).contiguous() for x in (self.k, self.v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return lambda: attend(q, k, v, mask).flatten(0, 1).transpose(0, 1)

    def check(self, out: Tensor) -> None:
        workload.check_output(out, self._exact)

    def _exact(self, query: int) -> Tensor:
        heads = torch.arange(self.shape.key_heads, device=self.q.device)[:, None]
        keys = self.ranks[:, : query + 1].argsort(1)[:, : self.shape.keep]
        q = self.q[query].double().unflatten(0, (len(heads), -1)) * self.shape.width**-0.5
        logits = q @ self.k[keys, heads].double().mT + self.importance[keys, heads][:, None]
        return (logits.softmax(2) @ self.v[keys, heads].double()).flatten(0, 1)

    @functools.cached_property
    def _worst_ranks(self) -> Tensor:
        """[key heads, queries]: a query keeps the keys that it sees up to this rank."""
        limits = [
            self._visible_ranks(rows).kthvalue(self.shape.keep, 2).values
            for rows in self.positions.split(_MASK_ROWS)
        ]
        return torch.cat(limits, 1).clamp(max=self.shape.tokens - 1)

    def _visible_ranks(self, rows: Tensor) -> Tensor:
        return self.ranks[:, None].where(self.positions <= rows[:, None], self.shape.tokens)

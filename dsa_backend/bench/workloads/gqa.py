"""Benchmark inputs for grouped-query sparse attention: BF16, with one list for all heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import PAGE, TOP_K, Random
from dsa_backend.bench.workloads.attention import gather_rate
from dsa_backend.bench.workloads.lists import NEIGHBOURS, Lists, draw_lists
from dsa_kernels import gqa_sparse_attention, paged_gqa_sparse_attention

WIDTH = 128
SCALE = WIDTH**-0.5
_PROBED_QUERIES = 40


@dataclass(frozen=True)
class GqaShape:
    step: Literal["decode", "prefill", "backward"]
    heads: int
    kv_heads: int
    batch: int
    tokens: int  # the queries of each request: the last of its context
    lists: Lists = "uniform"
    context: int = 32768
    k: int = TOP_K
    batch_invariant: bool = False

    def shrunk(self) -> "GqaShape":
        return replace(
            self, batch=min(self.batch, 3), tokens=min(self.tokens, 6), context=128, k=32
        )

    def floor_us(self) -> float:
        """The slower of the products and gathering the rows, as for latent attention."""
        pairs, row_bytes = self.batch * self.tokens * self.k, 4 * self.kv_heads * WIDTH
        products = 5 if self.step == "backward" else 2
        multiplying = 2 * products * self.heads * WIDTH * pairs / workload.BF16_FLOPS
        neighbours = min(self.tokens, NEIGHBOURS)
        union = min(neighbours * self.k, self.context) if self.lists == "uniform" else self.k
        rows = self.batch * self.tokens / neighbours * union
        rate = workload.MEMORY_BYTES  # decode reads each row once, so never from the L2 cache
        if self.tokens > 1:
            rate = gather_rate("bf16", self.batch * self.context * row_bytes)
        return workload.EMPTY_GRAPH_US + max(multiplying, rows * row_bytes / rate)


class GqaInputs:
    """Serving cases read shuffled pages. The backward pass reads the pool as one sequence."""

    def __init__(self, shape: GqaShape, device: torch.device) -> None:
        self.shape, random = shape, Random(device)
        queries, bf16 = shape.batch * shape.tokens, torch.bfloat16
        self.q, self.out_grad = random.normal(2, queries, shape.heads, WIDTH, dtype=bf16)
        self.table = random.block_table(shape.batch, shape.context)
        if shape.step == "backward":
            self.table = self.table.sort().values
        pool = (self.table.numel(), PAGE, shape.kv_heads, WIDTH)
        self.k, self.v = (random.normal(*pool, dtype=bf16) for _ in "kv")
        self.requests = torch.arange(queries, dtype=torch.int32, device=device) // shape.tokens
        earlier = shape.context - (0 if shape.step == "decode" else shape.tokens)
        candidates = torch.full_like(self.requests, earlier)
        self.indices = draw_lists(random, candidates, shape.k, shape.lists, shape.tokens)

    def slots(self) -> Tensor:
        return workload.slots_of(self.table, self.requests, self.indices)

    def leaves(self) -> list[Tensor]:
        rows = self.q, self.k.flatten(0, 1), self.v.flatten(0, 1)
        return [x.detach().requires_grad_() for x in rows]

    def ours(self, implementation: str | None) -> workload.Call:
        if self.shape.step == "backward":
            q, k, v = self.leaves()
            out, _ = gqa_sparse_attention(
                q, k, v, self.indices, SCALE, implementation=implementation
            )
            return lambda: torch.autograd.grad(out, (q, k, v), self.out_grad, retain_graph=True)
        options = workload.attention_options(self.q, implementation)
        arguments = self.q, self.k, self.v, self.indices, SCALE, self.table, self.requests
        return lambda: paged_gqa_sparse_attention(
            *arguments, batch_invariant=self.shape.batch_invariant, **options
        )[0]

    def check(self, result: Tensor | tuple[Tensor, ...]) -> None:
        """Sampled queries must agree with FP64, and in the backward pass one key and value too."""
        slots = self.slots()
        self.check_queries(result, lambda query: slots[query])
        if isinstance(result, Tensor):
            return
        key = workload.probed_key(slots, _PROBED_QUERIES)
        exact = torch.zeros(2, *self.k.shape[2:], dtype=torch.float64, device=slots.device)
        for query, place in (slots == key).nonzero().tolist():
            exact += torch.stack([grad[place] for grad in self._exact(query, slots[query])[2:]])
        for name, actual, expected in zip("kv", result[1:], exact, strict=True):
            workload.check_near(f"the gradient of {name}", actual[key], expected, 2**-6, dim=None)

    def check_queries(
        self, result: Tensor | tuple[Tensor, ...], slots_of: Callable[[int], Tensor]
    ) -> None:
        """`result` is the output, or the three gradients, when each query sees these slots."""
        is_output = isinstance(result, Tensor)
        parts = (result,) if isinstance(result, Tensor) else result
        for part in parts:
            workload.check_finite("the result", part)
        for query in workload.sample_rows(len(self.q)):
            out, q_grad, *_ = self._exact(query, slots_of(query))
            exact, tolerance = (out, 2**-7) if is_output else (q_grad, 2**-6)
            workload.check_near(f"query {query}", parts[0][query], exact, tolerance, dim=1)

    def _exact(self, query: int, slots: Tensor) -> tuple[Tensor, ...]:
        """One query's output in FP64, and the gradients of the query and of its rows."""
        inputs = self.q[query], self.k.flatten(0, 1)[slots], self.v.flatten(0, 1)[slots]
        q, k, v = (x.double().requires_grad_() for x in inputs)
        logits = SCALE * torch.einsum("ghd,ngd->ghn", q.unflatten(0, (k.shape[1], -1)), k)
        out = torch.einsum("ghn,ngd->ghd", logits.softmax(2), v).flatten(0, 1)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), self.out_grad[query].double())

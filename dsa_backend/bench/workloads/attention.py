"""Benchmark inputs for sparse attention: BF16 queries over BF16 or 656-byte FP8 pages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import PAGE, TOP_K, Random
from dsa_backend.bench.workloads.lists import NEIGHBOURS, Lists, draw_lists
from dsa_kernels import formats, paged_sparse_attention
from dsa_kv_cache import read_latent

LATENT, WIDTH = formats.LATENT_DIM, formats.LATENT_DIM + formats.ROPE_DIM
SCALE = 0.07

_ROW_BYTES = {"bf16": 2 * WIDTH, "fp8": formats.FP8_LATENT_BYTES}
# Bytes per microsecond when gathering random rows on an H200, by the most rows in the pool.
_GATHER_RATES = {
    "bf16": {32768: 9.0e6, 131072: 5.8e6, float("inf"): 4.8e6},
    "fp8": {32768: 5.1e6, 131072: 4.0e6, float("inf"): 3.7e6},
}


@dataclass(frozen=True)
class AttentionShape:
    cache: str  # "bf16" or "fp8"
    heads: int
    contexts: tuple[int, ...]  # one for each request
    tokens: int  # the queries of each request
    decode: bool
    lists: Lists = "uniform"
    k: int = TOP_K
    batch_invariant: bool = False

    def shrunk(self) -> "AttentionShape":
        contexts = tuple(20 + context % 131 for context in self.contexts[:3])
        return replace(self, contexts=contexts, tokens=min(self.tokens, 6), k=32)

    def candidates(self) -> list[int]:
        """How many positions each request's lists are drawn from."""
        return [context - (0 if self.decode else self.tokens) for context in self.contexts]

    def floor_us(self) -> float:
        """The slower of the BF16 products and gathering the rows.

        Neighbours with shared lists need not gather a row each, so only one list of theirs counts.
        """
        pairs = self.tokens * sum(min(count, self.k) for count in self.candidates())
        multiplying = 2 * (WIDTH + LATENT) * self.heads * pairs / workload.BF16_FLOPS
        rows = pairs if self.lists == "uniform" else pairs / min(self.tokens, NEIGHBOURS)
        row_bytes = _ROW_BYTES[self.cache]
        gathering = rows * row_bytes / gather_rate(self.cache, sum(self.contexts) * row_bytes)
        return workload.EMPTY_GRAPH_US + max(multiplying, gathering)


class AttentionInputs:
    def __init__(self, shape: AttentionShape, device: torch.device) -> None:
        self.shape, random = shape, Random(device)
        batch = len(shape.contexts)
        self.q = random.normal(batch * shape.tokens, shape.heads, WIDTH, dtype=torch.bfloat16)
        self.table = random.block_table(batch, max(shape.contexts))
        self.requests = torch.arange(len(self.q), dtype=torch.int32, device=device) // shape.tokens
        self.pages = random.normal(self.table.numel(), PAGE, WIDTH, dtype=torch.bfloat16)
        if shape.cache == "fp8":
            latent, rope = self.pages.tensor_split([LATENT], 2)
            scales = torch.ones(len(latent), PAGE, 4, device=device)
            parts = latent.to(torch.float8_e4m3fn), scales, rope
            self.pages = torch.cat([part.view(torch.uint8) for part in parts], 2)

        candidates = torch.tensor(shape.candidates(), device=device)[self.requests]
        self.indices = draw_lists(random, candidates, shape.k, shape.lists, shape.tokens)
        self.lengths = candidates.clamp(max=shape.k).int()
        self.lengths_if_short = self.lengths if min(shape.candidates()) < shape.k else None

    def slots(self) -> Tensor:
        return workload.slots_of(self.table, self.requests, self.indices)

    def ours(self, implementation: str | None) -> workload.Call:
        options = workload.attention_options(self.q, implementation, LATENT)
        arguments = self.q, self.pages, self.indices, SCALE, self.table, self.requests
        return lambda: paged_sparse_attention(
            *arguments,
            lengths=self.lengths_if_short,
            tokens_per_request=self.shape.tokens if self.shape.decode else None,
            batch_invariant=self.shape.batch_invariant,
            **options,
        )[0]

    def check(self, out: Tensor) -> None:
        slots = self.slots()

        def exact(row: int) -> Tensor:
            return exact_output(self.q[row], read_latent(self.pages, slots[row][slots[row] >= 0]))

        workload.check_output(out, exact)


def gather_rate(cache: str, pool_bytes: int) -> float:
    rows = pool_bytes / _ROW_BYTES[cache]
    return next(rate for most, rate in _GATHER_RATES[cache].items() if rows <= most)


def exact_output(q: Tensor, rows: Tensor, sink: Tensor | None = None) -> Tensor:
    """One query's, in FP64."""
    logits = SCALE * q.double() @ rows.double().T
    out = logits.softmax(1) @ rows[:, :LATENT].double()
    return out if sink is None else out * (logits.logsumexp(1) - sink).sigmoid()[:, None]

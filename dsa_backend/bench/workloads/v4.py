"""Benchmark inputs for DeepSeek-V4's attention at ratio 4, over planar FP8 pages."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import PAGE, Random
from dsa_backend.bench.workloads.attention import LATENT, SCALE, exact_output
from dsa_backend.bench.workloads.lists import draw_lists
from dsa_kernels import Window, formats, paged_sparse_attention
from dsa_kv_cache import empty_latent_pages, read_latent, write_latent

RATIO = 4
_ROW_BYTES = formats.PLANAR_LATENT_BYTES


@dataclass(frozen=True)
class V4Shape:
    heads: int
    batch: int
    tokens: int  # the queries of each request: the last of its context
    context: int = 32768
    k: int = 512
    window: int = 128

    def shrunk(self) -> "V4Shape":
        sizes = {"batch": min(self.batch, 3), "tokens": min(self.tokens, 6)}
        return replace(self, **sizes, context=512, k=32, window=16)

    def floor_us(self) -> float:
        """The slower of the BF16 products and one read of each row that may be used."""
        pairs = self.batch * self.tokens * (self.k + self.window)
        multiplying = 4 * LATENT * self.heads * pairs / workload.BF16_FLOPS
        rows = min(pairs, self.batch * (self.context // RATIO + self.tokens + self.window))
        return workload.EMPTY_GRAPH_US + max(multiplying, rows * _ROW_BYTES / workload.MEMORY_BYTES)


class V4Inputs:
    def __init__(self, shape: V4Shape, device: torch.device) -> None:
        self.shape, random, tokens = shape, Random(device), shape.tokens
        self.q = random.normal(shape.batch * tokens, shape.heads, LATENT, dtype=torch.bfloat16)
        self.sink = random.normal(shape.heads)
        rows = torch.arange(len(self.q), dtype=torch.int32, device=device)
        self.requests, ends = rows // tokens, shape.context - tokens + 1 + rows % tokens
        self.table = random.block_table(shape.batch, shape.context // RATIO)
        self.pages = _random_pages(random, self.table.numel())
        self.indices = draw_lists(random, ends // RATIO, shape.k, "uniform", tokens)

        # As in vLLM, pages that every window has left are freed, and their entries name page 0.
        freed = (shape.context - tokens + 1 - shape.window) // PAGE
        kept = random.block_table(shape.batch, shape.context - freed * PAGE)
        table = torch.nn.functional.pad(kept, (freed, 0))
        self.window = Window(_random_pages(random, kept.numel()), table, ends, shape.window)

    def recent(self) -> Tensor:
        """Each query's window, as a list of positions."""
        return self.window.ends[:, None] + torch.arange(-self.shape.window, 0).to(self.requests)

    def slots(self) -> tuple[Tensor, Tensor]:
        """The lists and the windows as rows of their pools, which is how the peers take them."""
        return (
            workload.slots_of(self.table, self.requests, self.indices),
            workload.slots_of(self.window.block_table, self.requests, self.recent()),
        )

    def ours(self, implementation: str | None) -> workload.Call:
        options = workload.attention_options(self.q, implementation)
        arguments = self.q, self.pages, self.indices, SCALE, self.table, self.requests
        return lambda: paged_sparse_attention(
            *arguments, sink=self.sink, window=self.window, **options
        )[0]

    def check(self, out: Tensor) -> None:
        selected, recent = self.slots()

        def exact(row: int) -> Tensor:
            parts = (self.pages, selected[row]), (self.window.pages, recent[row])
            return exact_output(self.q[row], torch.cat([read_latent(*x) for x in parts]), self.sink)

        workload.check_output(out, exact)


def _random_pages(random: Random, count: int) -> Tensor:
    pages = empty_latent_pages(
        count, PAGE, dtype=torch.float8_e4m3fn, planar=True, device=random.device
    )
    slots = torch.arange(count * PAGE, device=random.device)
    write_latent(pages, random.normal(len(slots), LATENT, dtype=torch.bfloat16), None, slots)
    return pages

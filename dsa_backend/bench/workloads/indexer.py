"""Benchmark inputs for the indexer: FP8 queries over vLLM's planar FP8 pages, or both BF16."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from dsa_backend.bench import workload
from dsa_backend.bench.workload import PAGE, TOP_K, Random, WrongResultError
from dsa_kernels import Selection, formats, paged_indexer_topk

FP8 = torch.float8_e4m3fn
WIDTH = formats.INDEX_DIM


@dataclass(frozen=True)
class IndexerShape:
    heads: int
    contexts: tuple[int, ...]  # one for each request
    tokens: int  # the queries of each request: the last of its context
    decode: bool
    scores: Literal["random", "rising", "tied"] = "random"
    k: int = TOP_K
    fp8: bool = True

    def shrunk(self) -> "IndexerShape":
        contexts = tuple(100 + context % 331 for context in self.contexts[:3])
        return replace(self, contexts=contexts, tokens=min(self.tokens, 6), k=32)

    def floor_us(self) -> float:
        """The slower of the products and one read of the keys."""
        hidden = self.tokens * (self.tokens - 1) // 2
        pairs = sum(self.tokens * context - hidden for context in self.contexts)
        rate = workload.FP8_FLOPS if self.fp8 else workload.BF16_FLOPS
        multiplying = 2 * WIDTH * self.heads * pairs / rate
        reading = (
            (WIDTH + 4 if self.fp8 else 2 * WIDTH) * sum(self.contexts) / workload.MEMORY_BYTES
        )
        return workload.EMPTY_GRAPH_US + max(multiplying, reading)


class IndexerInputs:
    def __init__(self, shape: IndexerShape, device: torch.device) -> None:
        self.shape, random = shape, Random(device)
        batch, tokens = len(shape.contexts), shape.tokens
        self.longest = max(shape.contexts)
        self.q = random.normal(batch * tokens, shape.heads, WIDTH)
        self.q = self.q.to(FP8 if shape.fp8 else torch.bfloat16)
        self.weights = random.normal(batch * tokens, shape.heads)
        self.table = random.block_table(batch, self.longest)
        rows = torch.arange(batch * tokens, dtype=torch.int32, device=device)
        self.requests = rows // tokens
        contexts = torch.tensor(shape.contexts, dtype=torch.int32, device=device)
        self.ends = contexts[self.requests] - tokens + 1 + rows % tokens

        if shape.fp8:
            self.pages = self._fp8_pages(random)
        else:
            self.pages = random.normal(self.table.numel(), PAGE, WIDTH, dtype=torch.bfloat16)

    def _fp8_pages(self, random: Random) -> Tensor:
        shape, count = self.shape, self.table.numel()
        scales = random.uniform(count, PAGE) + 0.5
        if shape.scores == "random":
            keys = (
                random.normal(count, PAGE * WIDTH, dtype=torch.bfloat16).to(FP8).view(torch.uint8)
            )
        else:
            # With one key throughout and positive weights, the scales alone order the scores.
            keys = random.normal(WIDTH).to(FP8).view(torch.uint8).repeat(count, PAGE)
            self.weights.abs_()
        if shape.scores == "rising":
            ramp = torch.linspace(0.5, 1.5, self.table.shape[1] * PAGE, device=random.device)
            scales[self.table] = ramp.view(-1, PAGE)
        elif shape.scores == "tied":
            scales = (4 * scales).round()
        return torch.cat([keys, scales.view(torch.uint8)], 1).view(count, PAGE, WIDTH + 4)

    def new_indices(self) -> Tensor:
        return self.ends.new_full((len(self.q), self.shape.k), -2)

    def keys_of(self, request: int) -> tuple[Tensor, Tensor]:
        """One request's keys and scales, contiguous."""
        pages, context = self.pages[self.table[request]].flatten(1), self.shape.contexts[request]
        if not self.shape.fp8:
            return pages.view(-1, WIDTH)[:context], self.weights.new_ones(context)
        keys, scales = (part.flatten() for part in pages.tensor_split([PAGE * WIDTH], 1))
        return keys.view(FP8).view(-1, WIDTH)[:context], scales.view(torch.float32)[:context]

    def ours(self, implementation: str | None) -> workload.Call:
        out = Selection(self.new_indices())
        arguments = self.q, self.pages, self.weights, self.table, self.requests, self.ends
        return lambda: (
            paged_indexer_topk(
                *arguments,
                self.shape.k,
                max_keys=self.longest,
                tokens_per_request=self.shape.tokens if self.shape.decode else None,
                out=out,
                implementation=implementation,
            ).indices
        )

    def check(self, indices: Tensor) -> None:
        """Every row must be well formed, and sampled rows the best up to FP8 rounding."""
        ordered = indices.sort().values
        repeats = (ordered.diff() == 0) & (ordered[:, 1:] >= 0)
        miscounted = (indices >= 0).sum(1) != self.ends.clamp(max=self.shape.k)
        malformed = miscounted | repeats.any(1) | (ordered[:, -1] >= self.ends)
        if malformed.any():
            rows = malformed.nonzero().flatten().tolist()
            raise WrongResultError(f"missing, repeated or hidden keys in rows {rows[:8]}")

        for row in workload.sample_rows(len(indices)):
            end = int(self.ends[row])
            keys, scales = (part[:end].double() for part in self.keys_of(row // self.shape.tokens))
            q, weights = self.q[row].double(), self.weights[row].double()
            scores = weights @ (q @ keys.T).relu_() * scales
            # Hopper's FP8 tensor cores add with about 13 bits.
            slack = 2**-10 * (weights * q.norm(dim=1)).norm() * keys.norm(dim=1) * scales
            chosen = indices[row][indices[row] >= 0].long()
            best_dropped = (scores - slack).index_fill(0, chosen, -math.inf).max()
            if not (lead := float(best_dropped - (scores + slack)[chosen].min())) <= 0:
                raise WrongResultError(
                    f"row {row} drops a key that leads a chosen one by {lead:.3g}"
                )

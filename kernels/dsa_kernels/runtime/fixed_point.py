"""Sums whose bits do not depend on the order of their terms, for the deterministic gradients.

Integer addition is associative, so kernels add `round(term * scale)` atomically in int64. Each row
of the sums has its own scale, set by the queries that name it, so a query with huge or non-finite
terms costs no other row its precision. The scales stay on the GPU, which spares the host a wait.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.runtime.layout import chunks

_BITS = 61  # leaves a factor of four for the rounding of the terms and of the bounds
_CHUNK_SLOTS = 1 << 22


class Lists(NamedTuple):
    """The rows that queries name. Entries outside `[0, rows)` do not count."""

    read: Callable[[slice], Tensor]  # some queries' entries, with a list along the last axis
    queries: int
    slots: int  # of one query
    rows: int

    def largest(self, peaks: Tensor) -> Tensor:
        """Each list's largest of its rows' `peaks`. Other rows may hold anything."""
        found = (peaks[rows].where(counts, 0).amax(-1) for _, rows, counts in self._chunks())
        return torch.cat(list(found))

    def scales(self, bounds: Tensor) -> Tensor:
        """Each row's FP32 power of two, given a bound on what each list adds to any one value.

        It is NaN, as the sums then are, if a list that names the row has no finite bound.
        """
        bounds = bounds.float().nan_to_num(math.inf, math.inf)
        worst = bounds.new_zeros(self.rows)
        for queries, rows, counts in self._chunks():
            offered = bounds[queries, ..., None].where(counts, 0)
            worst.scatter_reduce_(0, rows.flatten(), offered.flatten(), "amax")
        room = _BITS - (self.queries - 1).bit_length()
        exponent = (room - torch.frexp(worst).exponent).clamp(max=126)
        return ((exponent + 127) << 23).view(torch.float32).where(worst.isfinite(), math.nan)

    def _chunks(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Entries that do not count are spread over the rows, or their atomics would queue."""
        for first, size in chunks(self.queries, max(1, _CHUNK_SLOTS // self.slots), 1):
            queries = slice(first, first + size)
            entries = self.read(queries).long()
            counts = (entries >= 0) & (entries < self.rows)
            spread = torch.arange(entries.shape[-1], device=entries.device) % self.rows
            yield queries, entries.where(counts, spread), counts


def to_float(sums: Tensor, scales: Tensor) -> Tensor:
    return sums.float().div_(scales[..., None])

"""Scores as integers in the same order, and the search for the k-th best of them."""

import triton
import triton.language as tl

TILE = tl.constexpr(4096)  # the ranks that a block holds in registers
UNRANKED = tl.constexpr(-(2**31))  # NaN, or a column that does not exist


@triton.jit
def row_length(lengths: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + row), 0), width)


@triton.jit
def load_ranks(
    scores: tl.tensor, columns: tl.tensor, end: tl.tensor, PADDING: tl.constexpr = 1
) -> tl.tensor:
    """Rank the columns below `end`. Rows padded to a multiple of `PADDING` load as vectors."""
    values = tl.load(scores + columns, columns < (end + PADDING - 1) // PADDING * PADDING)
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    ranks = tl.where(bits < 0, -magnitude, magnitude)
    return tl.where((columns < end) & (magnitude <= 0x7F800000), ranks, UNRANKED)


@triton.jit
def find_bar(
    held: tl.tensor, scores: tl.tensor, end: tl.tensor, k: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Bisect the ranks in `held` and those of columns [TILE, end). Return a bar and its count.

    The best k are those above the bar, then enough of those that equal it, unless it is UNRANKED.
    """
    low = tl.full((), UNRANKED, tl.int32)
    ranked = _count_above(held, scores, end, low)
    high = tl.where(ranked <= k, low, 0x7F800000)
    above = tl.where(ranked <= k, ranked, 0)
    while (low < high) & (above < k):
        middle = (low & high) + ((low ^ high) >> 1)  # the mean, without overflow
        count = _count_above(held, scores, end, middle)
        if count <= k:
            high, above = middle, count
        else:
            low = middle + 1
    return high, above


@triton.jit
def _count_above(held: tl.tensor, scores: tl.tensor, end: tl.tensor, bar: tl.tensor) -> tl.tensor:
    counts = (held > bar).to(tl.int32)
    for first in range(TILE, end, TILE):
        counts += (load_ranks(scores, first + tl.arange(0, TILE), end) > bar).to(tl.int32)
    return tl.sum(counts)

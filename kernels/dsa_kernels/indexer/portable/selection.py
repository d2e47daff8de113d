"""Exact selection in three kernels, of which only the last has one block to a row.

Deal a row's columns into TILE hands, like cards. The k-th best of the hands' maxima is a bar that
at least k scores reach, and with k up to TILE / 2 about 1.4 k of them pass it, however long the
row and whatever its trend. `deal` finds the maxima, `shortlist` lists the columns above the bar,
and `choose` bisects that list in registers. So a row is read twice, by many blocks.

If the list has fewer than k entries, the bar is the k-th score itself. If it outgrows TILE, which
takes scores whose period divides TILE, `choose` bisects the whole row instead.
"""

import triton
import triton.language as tl

from dsa_kernels.indexer.portable.ranks import TILE, UNRANKED, find_bar, load_ranks, row_length
from dsa_kernels.portable.jit import kernel

HANDS_PER_BLOCK = tl.constexpr(512)
MOST_SEGMENTS = tl.constexpr(16)

# A row's int32 notes: the bar, each segment's count, the maxima, then TILE for each segment's list.
_COUNTS = tl.constexpr(16)
_MAXIMA = tl.constexpr(_COUNTS + MOST_SEGMENTS)
LISTS = tl.constexpr(_MAXIMA + TILE)

_ROUNDS = tl.constexpr(8)


@kernel(unaligned="lengths")
def dsa_deal(
    scores: tl.tensor,
    pitch: tl.int64,
    lengths: tl.tensor,
    width: tl.int32,
    k: tl.int32,
    notes: tl.tensor,
    segments: tl.int32,
    PADDING: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = row_length(lengths, row, width)
    if _is_shortlisted(length, k):
        scores += row * pitch * PADDING
        hands = tl.program_id(1) * HANDS_PER_BLOCK + tl.arange(0, HANDS_PER_BLOCK)
        columns = tl.arange(0, _ROUNDS)[:, None] * TILE + hands[None, :]
        best = tl.full(columns.shape, UNRANKED, tl.int32)
        for first in range(0, length, _ROUNDS * TILE):
            best = tl.maximum(best, load_ranks(scores, first + columns, length, PADDING))
        tl.store(_of_row(notes, row, segments) + _MAXIMA + hands, tl.max(best, 0))


@kernel(unaligned="lengths")
def dsa_shortlist(
    scores: tl.tensor,
    pitch: tl.int64,
    lengths: tl.tensor,
    width: tl.int32,
    k: tl.int32,
    notes: tl.tensor,
    segments: tl.int32,
    PADDING: tl.constexpr,
) -> None:
    row, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = row_length(lengths, row, width)
    if _is_shortlisted(length, k):
        scores += row * pitch * PADDING
        notes = _of_row(notes, row, segments)
        lanes = tl.arange(0, TILE)
        span = tl.cdiv(length, segments * TILE) * TILE
        ranks = load_ranks(scores, segment * span + lanes, length, PADDING)
        bar, _ = find_bar(tl.load(notes + _MAXIMA + lanes), scores, 0, k)
        end, count = tl.minimum((segment + 1) * span, length), 0
        for first in range(segment * span, end, TILE):
            passed = (ranks > bar).to(tl.int32)
            ranks = load_ranks(scores, first + lanes + TILE, end, PADDING)  # arrives meanwhile
            slots = count + tl.cumsum(passed) - 1
            listed = (passed != 0) & (slots < TILE)
            tl.store(notes + LISTS + segment * TILE + slots, first + lanes, listed)
            count += tl.sum(passed)
        tl.store(notes + _COUNTS + segment, count)
        tl.store(notes, bar, segment == 0)


@kernel(unaligned="lengths starts indices")
def dsa_choose(
    scores: tl.tensor,
    pitch: tl.int64,
    lengths: tl.tensor,
    width: tl.int32,
    k: tl.int32,
    notes: tl.tensor,
    segments: tl.int32,
    starts: tl.tensor | None,
    indices: tl.tensor,
    indices_pitch: tl.int64,
    PADDING: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * pitch * PADDING
    indices += row * indices_pitch
    length = row_length(lengths, row, width)
    lanes = tl.arange(0, TILE)

    # The candidates are `columns`, then the columns in [TILE, end).
    columns, end = lanes, length
    bar, above = UNRANKED, k
    if _is_shortlisted(length, k):
        notes = _of_row(notes, row, segments)
        places, above = _join_lists(notes, segments)
        bar = tl.load(notes)
        if (k <= above) & (above <= TILE):
            columns, end = tl.load(notes + LISTS + places, lanes < above, length), above
    ranks = load_ranks(scores, columns, length)
    if above >= k:
        bar, above = find_bar(ranks, scores, end, k)

    ties = tl.where(bar == UNRANKED, 0, k - above)
    origin = 0 if starts is None else tl.maximum(tl.load(starts + row), 0)
    taken = 0
    for first in range(0, end, TILE):
        # One scan counts both kinds: the scores above the bar in the low half, ties in the high.
        marks = tl.where(ranks == bar, 1 << 16, (ranks > bar).to(tl.int32))
        seen, total = tl.cumsum(marks), tl.sum(marks)
        slots = taken + (seen & 0xFFFF) + tl.minimum(seen >> 16, ties) - 1
        kept = (ranks > bar) | ((ranks == bar) & ((seen >> 16) <= ties))
        tl.store(indices + slots, origin + columns, kept)
        taken += (total & 0xFFFF) + tl.minimum(total >> 16, ties)
        ties = tl.maximum(ties - (total >> 16), 0)
        columns = first + lanes + TILE
        ranks = load_ranks(scores, columns, end)
    for first in range(taken, k, TILE):
        tl.store(indices + first + lanes, -1, first + lanes < k)


@triton.jit
def _is_shortlisted(length: tl.tensor, k: tl.tensor) -> tl.tensor:
    return (length > TILE) & (k <= TILE // 2)


@triton.jit
def _of_row(notes: tl.tensor, row: tl.tensor, segments: tl.tensor) -> tl.tensor:
    return notes + row * (segments * TILE + LISTS)


@triton.jit
def _join_lists(notes: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the first TILE entries of the segments' lists are, and how many there are in all."""
    lanes = tl.arange(0, TILE)
    places, total = lanes, 0
    for segment in range(segments):
        places = tl.where(lanes >= total, lanes - total + segment * TILE, places)
        total += tl.load(notes + _COUNTS + segment)
    return places, total

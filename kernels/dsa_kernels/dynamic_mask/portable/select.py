"""Causal selection: each span of queries lists its keys, and finds where their runs end.

A key is kept from its own position until the `keep`-th better key arrives. A block reads its
sequence's keys in order of importance until it has the `keep` best that precede its span. The span
brings at most SPAN rivals, so only the SPAN weakest of those, and its own keys, can be dropped.
Blocks do not depend on each other, and each key's end is written by the one block that drops it.
"""

import triton
import triton.language as tl

from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import NO_KEYS

_RIVALS = tl.constexpr(16)  # compared with a span of keys at a time


@kernel(unaligned="")
def dsa_mask_select(
    importance: tl.tensor, order: tl.tensor, tokens: tl.int32, keep: tl.int32, spans: tl.tensor,
    lists: tl.tensor, list_stride: tl.int64, walks: tl.tensor, run_ends: tl.tensor,
    SPAN: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    span, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    importance += head * tokens
    order += head * tokens
    run_ends += head * tokens
    first, stop = tl.load(spans + 4 * span), tl.load(spans + 4 * span + 1)
    start, end = tl.load(spans + 4 * span + 2), tl.load(spans + 4 * span + 3)
    if (first >= stop) | (start == end):
        return

    # A span with earlier keys follows a whole span, so these places never overlap.
    earlier = tl.minimum(first - start, keep)
    offset = head * list_stride + (first // SPAN).to(tl.int64) * keep + first - earlier
    entries = lists + offset
    found, cursor = 0, start
    while (found < earlier) & (cursor < end):
        rank = cursor + tl.arange(0, SCAN)
        key = tl.load(order + rank, rank < end, first)
        precedes = (key < first).to(tl.int32)
        slot = found + tl.cumsum(precedes, 0) - 1
        tl.store(entries + slot, key, (key < first) & (slot < earlier))
        found += tl.sum(precedes, 0)
        cursor += SCAN
    tl.debug_barrier()

    safe = tl.maximum(earlier - SPAN, 0)
    place = safe + tl.arange(0, SPAN)
    weak = _listed(importance, entries, place, earlier)
    weak_ends = _run_ends(weak, keep - place, importance, first, stop)
    tl.store(run_ends + weak[0], weak_ends, (weak[0] >= 0) & (weak_ends < stop))

    # An own key that beats a safe one is safe too, so all of those may count as better.
    own = _consecutive(importance, first + tl.arange(0, SPAN), stop)
    room = tl.zeros([SPAN], tl.int32) + keep - safe
    for rival in range(safe, earlier, _RIVALS):
        rivals = _listed(importance, entries, rival + tl.arange(0, _RIVALS), earlier)
        room -= tl.sum(_beats(own, rivals), 1)
    own_ends = tl.maximum(_run_ends(own, room, importance, first, stop), own[0])
    tl.store(run_ends + own[0], own_ends, (own[0] >= 0) & (own_ends < stop))

    admitted = (own[0] >= 0) & (own_ends > own[0])
    tl.store(entries + earlier + tl.cumsum(admitted.to(tl.int32), 0) - 1, own[0], admitted)
    unmasked = safe + tl.sum(((weak[0] >= 0) & (weak_ends >= stop)).to(tl.int32), 0)
    if tl.min(weak[1], 0) == NO_KEYS:  # such keys come last, and no query keeps them
        weighty = 0
        for scanned in range(0, unmasked, SCAN):
            keys, scores = _listed(importance, entries, scanned + tl.arange(0, SCAN), unmasked)
            weighty += tl.sum(((keys >= 0) & (scores != NO_KEYS)).to(tl.int32), 0)
        unmasked = weighty
    walk = walks + 3 * (head * tl.num_programs(0) + span)
    tl.store(walk, offset)
    tl.store(walk + 1, unmasked)
    tl.store(walk + 2, earlier + tl.sum(admitted.to(tl.int32), 0))


@triton.jit
def _run_ends(
    holders: tl.tuple, room: tl.tensor, importance: tl.tensor, first: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """The first query to see `room` better keys of the span; `stop` or later if there is none."""
    ends = tl.zeros_like(room) + first
    for rival in range(first, stop, _RIVALS):
        beaten = _beats(holders, _consecutive(importance, rival + tl.arange(0, _RIVALS), stop))
        ends += tl.sum((tl.cumsum(beaten, 1) < room[:, None]).to(tl.int32), 1)
        room -= tl.sum(beaten, 1)
    return ends


@triton.jit
def _beats(holders: tl.tuple, rivals: tl.tuple) -> tl.tensor:
    """`[holders, rivals]`: 1 where the rival exists and is the better key."""
    key, score = holders[0][:, None], holders[1][:, None]
    rival, rival_score = rivals[0][None, :], rivals[1][None, :]
    better = (rival_score > score) | ((rival_score == score) & (rival < key))
    return (better & (rival >= 0)).to(tl.int32)


@triton.jit
def _listed(
    importance: tl.tensor, entries: tl.tensor, places: tl.tensor, length: tl.tensor
) -> tl.tuple:
    """Keys, with -1 for none, and their importances."""
    keys = tl.load(entries + places, places < length, -1)
    return keys, tl.load(importance + keys, keys >= 0, 0.0)


@triton.jit
def _consecutive(importance: tl.tensor, keys: tl.tensor, stop: tl.tensor) -> tl.tuple:
    return tl.where(keys < stop, keys, -1), tl.load(importance + keys, keys < stop, 0.0)

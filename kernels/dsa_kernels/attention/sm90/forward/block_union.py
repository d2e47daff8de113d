"""The union of a request's speculative tokens' lists, made inside the block that attends to it.

The block takes the same slots of each list. Its union is the first list as it is, and then what the
others add. So the first list's rows are on their way before the union is known, and the PV
warpgroups, which would wait for those rows, make it meanwhile.

Each entry looks for itself in the earlier lists by bisection. That finds nearly all of an ascending
list's keys. An entry that is not found, as in a shuffled list or another request's, or that repeats
one of its own list, is gathered again: slower, never wrong.

An entry is `position << MASK_BITS | a bit for each query that sees it`. Those after the first list
end up with their row of the pool in place of the position.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, range_constexpr

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.parameters import BLOCK_UNION_ROWS, BLOCK_UNION_SLOTS, TILE, Attend
from dsa_kernels.attention.sm90.rows import Row
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile
from dsa_kernels.sm90 import memory, ptx, sync

THREADS = 256
MASK_BITS = 4
MASK = (1 << MASK_BITS) - 1
NOWHERE = (BLOCK_UNION_ROWS - 1) << MASK_BITS  # after every position, and seen by no query

_SIZE = 4 * BLOCK_UNION_SLOTS
_WARP_TOTALS = _SIZE + 16
SHARED_BYTES = _WARP_TOTALS + THREADS // 32 * 4


class Lists(NamedTuple):
    """Each query's request and length, and this thread's indices of its list."""

    requests: list[Int32]
    lengths: list[Int32]
    indices: list[list[Int32]]


def _read(p: Attend, work: WorkTile, count: Int32, queries: int) -> Lists:
    """Start all the loads. The block has `count` of at most `queries` queries."""
    first, lists = work.first_tile * TILE, Lists([], [], [])
    stop = ptx.imin(first + p.split_tiles * TILE, p.slots)
    for query in range(queries):
        token = work.token + ptx.imin(query, count - 1)
        own = p.indices.at(token) + Int64((first + ptx.thread()) * 4)
        left = ptx.choose(query < count, stop - first - ptx.thread(), 0)
        turns = range(0, BLOCK_UNION_SLOTS // queries, THREADS)
        lists.indices.append([memory.load(own + 4 * i, when=i < left, otherwise=-1) for i in turns])
        lists.requests.append(rows.table_row(p, token))
        lists.lengths.append(rows.row_length(p, token))
    return lists


@cute.jit
def join(
    p: Attend, work: WorkTile, count: Int32, queries: Constexpr, union: Int32, barrier: Constexpr
) -> list[Int32]:
    """Complete the first list's masks. Returns the queries' requests, for `append`."""
    lists = _read(p, work, count, queries)
    _store_lists(work, lists, union)
    sync.named_barrier_sync(barrier, THREADS)
    for query in range_constexpr(1, queries):
        for slot in cutlass.range(ptx.thread(), p.split_tiles * TILE, THREADS, unroll=1):
            _join_earlier(p, lists.requests, union, query, slot)
    sync.named_barrier_sync(barrier, THREADS)
    return lists.requests


def size(union: Int32) -> Int32:
    return memory.load(union + _SIZE)


def row_of(p: Attend, entry: Int32) -> Row:
    """For an entry after the first list."""
    row = entry >> MASK_BITS
    return Row(row >> p.cache.page_shift, row & ((Int32(1) << p.cache.page_shift) - 1))


def _store_lists(work: WorkTile, lists: Lists, union: Int32) -> None:
    at = union + ptx.thread() * 4
    for query, (length, indices) in enumerate(zip(lists.lengths, lists.indices, strict=True)):
        left = length - work.first_tile * TILE - ptx.thread()
        for turn, index in enumerate(indices):
            counts = (turn * THREADS < left) & (index >= 0) & (index < BLOCK_UNION_ROWS - 1)
            entry = ptx.choose(counts, index << MASK_BITS | 1 << query, NOWHERE)
            memory.store(at + (query * len(indices) + turn) * (THREADS * 4), entry)


@cute.jit
def _bisect(p: Attend, starts: list[Int32], key: Int32) -> list[Int32]:
    """In each list, the address of the last entry that is not above `key`, or else its first."""
    left = p.split_tiles * (TILE * 4)
    while left > 4:
        half = left >> 3 << 2
        starts = _advanced(starts, half, key)
        left -= half
    return starts


def _advanced(starts: list[Int32], step: Int32, key: Int32) -> list[Int32]:
    probes = [memory.load(at + step) for at in starts]
    return [ptx.choose(x <= key, at + step, at) for at, x in zip(starts, probes, strict=True)]


def _join_earlier(p: Attend, requests: list[Int32], union: Int32, query: int, slot: Int32) -> None:
    """Move the query's bit to the first earlier list that has its key.

    Of repeated entries, only the one that its own list's bisection finds may move.
    """
    starts = [union + 4 * BLOCK_UNION_SLOTS // len(requests) * i for i in range(query + 1)]
    own = starts[query] + slot * 4
    key = memory.load(own) | MASK
    places = _bisect(p, starts, key)
    target = own
    for other in reversed(range(query)):
        alike = (memory.load(places[other]) | MASK == key) & (requests[other] == requests[query])
        target = ptx.choose(alike, places[other], target)
    moves = (target != own) & (places[query] == own) & (key < NOWHERE)
    memory.atomic("or.b32", target, Int32(1 << query), when=moves)
    memory.store(own, key - MASK, when=moves)


def append(p: Attend, work: WorkTile, requests: list[Int32], union: Int32, barrier: int) -> Int32:
    """Close up what is left of the later lists, after the first one's tiles. Returns the size."""
    lane, warp, per_list = ptx.lane(), ptx.thread() >> 5, BLOCK_UNION_SLOTS // len(requests)
    per_thread = (BLOCK_UNION_SLOTS - per_list) // THREADS
    first, entries, located = per_list + ptx.thread() * per_thread, [], []
    for at in range(0, per_thread, 4):
        request = requests[1]
        for query in range(2, len(requests)):
            request = ptx.choose(first + at >= query * per_list, requests[query], request)
        for entry in memory.load_vector(union + (first + at) * 4, "rrrr"):
            position = ptx.choose(entry & MASK != 0, entry >> MASK_BITS, -1)
            entries.append(entry & MASK)
            located.append(rows.locate(p.cache, request, position))
    own = sum(Int32(mask != 0) for mask in entries)
    reached = ptx.warp_running_sum(own)
    memory.store(union + _WARP_TOTALS + warp * 4, reached, when=lane == 31)
    sync.named_barrier_sync(barrier, THREADS)
    totals = memory.load(union + _WARP_TOTALS + lane * 4, when=lane < THREADS // 32)
    slot = work.tiles * TILE + ptx.warp_reduce("add", ptx.choose(lane < warp, totals, 0))
    target = union + (slot + reached - own) * 4
    for mask, row in zip(entries, located, strict=True):
        entry = (row.page << p.cache.page_shift | row.offset) << MASK_BITS | mask
        memory.store(target, ptx.choose(rows.exists(p.cache, row), entry, 0), when=mask != 0)
        target = ptx.add_if(mask != 0, target, 4)
    total = work.tiles * TILE + ptx.warp_reduce("add", totals)
    memory.store(union + _SIZE, total, when=ptx.thread() == 0)
    return total

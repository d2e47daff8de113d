"""The union of neighbouring queries' index lists, so that each cache row is gathered once.

With few heads, prefill is limited by gathering rows from L2, and neighbouring queries choose
mostly the same ones. A union lets 2, 4 or 8 queries share the 64 rows of `attend.py`.
Its entries are two words: the page, and `offset in page << 8 | a bit for each query that sees it`.

A bitmap of the positions gives each its rank in the union. Groups that a bit a query cannot
describe (a repeated index, or two requests) get their lists end to end instead, which costs what
the queries would cost alone. The limit is the rate of shared-memory atomics.

With a `window`, the positions that the queries' windows span follow the union.
"""

from functools import reduce
from itertools import chain

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.parameters import UNION_SLOTS, Attend, IndexUnion
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

THREADS = 512
STRETCH = 1 << 17  # positions in the bitmap; a wider range takes several passes
WORDS = STRETCH // 32 // THREADS  # of the bitmap, for each thread
ROUNDS = UNION_SLOTS // THREADS
NOWHERE = 2**31 - 1

BITMAP = 0
RANKS = BITMAP + STRETCH // 8  # of each bitmap word's first position
SCRATCH = RANKS + STRETCH // 8
ENTRIES = SCRATCH + scan.SHARED_BYTES  # position in the stretch << 8 | queries


class Kernel:
    threads = THREADS
    resident_blocks = 2

    def __init__(self, queries: int, window: bool) -> None:
        self.queries, self.window = queries, window
        self.shared_bytes = ENTRIES + queries * UNION_SLOTS * 4

    @cute.kernel
    def run(self, parameters: IndexUnion) -> None:
        sync.griddepcontrol_wait()
        p, group = parameters.call, ptx.block_index()
        first = group * self.queries
        slots = p.slots + p.window_size if const_expr(self.window) else p.slots
        union = parameters.lists + Int64(group) * Int64(self.queries * slots * 8)
        request = rows.table_row(p, first)
        last = ptx.imin(first + self.queries, p.tokens) - 1
        other = rows.table_row(p, ptx.imin(first + (ptx.thread() & (self.queries - 1)), last))
        apart = ptx.ballot(other != request) != 0
        positions = self.read_positions(p, first, last)
        count, stretch = Int32(0), _first_from(positions, Int32(0))
        while (stretch != NOWHERE) & ~apart:
            size = _rank_positions(positions, stretch)
            apart = _mark_queries(positions, stretch)
            for rank in cutlass.range(ptx.thread(), size, THREADS, unroll=4):
                entry = memory.load(shared(ENTRIES) + rank * 4)
                _write(p, union, count + rank, request, stretch + (entry >> 8), entry & 255)
            count += size
            stretch = _first_from(positions, ptx.imin(stretch, NOWHERE - STRETCH) + STRETCH)
        if apart:
            count = self.concatenate(p, union, first, last)
        if const_expr(self.window):
            count += self.append_windows(p, union + Int64(count * 8), first, last)
        memory.store(parameters.lengths + Int64(group) * 4, count, when=ptx.thread() == 0)

    def read_positions(self, p: Attend, first: Int32, last: Int32) -> list[list[Int32]]:
        """For each query, this thread's indices; negative where there is none."""
        positions = []
        for query in range(self.queries):
            token = ptx.imin(first + query, last)
            length = ptx.choose(first + query <= last, rows.row_length(p, token), 0)
            row = p.indices.at(token)
            slots = [ptx.thread() + i * THREADS for i in range(ROUNDS)]
            positions.append(
                [memory.load(row + Int64(s * 4), when=s < length, otherwise=-1) for s in slots]
            )
        return positions

    @cute.jit
    def concatenate(self, p: Attend, union: Int64, first: Int32, last: Int32) -> Int32:
        count = Int32(0)
        for token in cutlass.range(first, last + 1, unroll=1):
            request, length = rows.table_row(p, token), rows.row_length(p, token)
            for slot in cutlass.range(ptx.thread(), length, THREADS, unroll=1):
                position = memory.load(p.indices.at(token) + Int64(slot * 4))
                _write(p, union, count + slot, request, position, Int32(1) << (token - first))
            count += length
        return count

    @cute.jit
    def append_windows(self, p: Attend, union: Int64, first: Int32, last: Int32) -> Int32:
        """Windows that lie far apart, or in different requests, go end to end."""
        size, tokens = p.window_size, [ptx.imin(first + q, last) for q in range(self.queries)]
        ends = [rows.window_end(p, token) for token in tokens]
        requests = [rows.table_row(p, token, True) for token in tokens]
        lowest, highest = reduce(ptx.imin, ends), reduce(ptx.imax, ends)
        alike = reduce(ptx.imin, requests) == reduce(ptx.imax, requests)
        together = alike & (highest - lowest <= (self.queries - 1) * size)
        count = ptx.choose(together, highest - lowest + size, (last - first + 1) * size)
        for slot in cutlass.range(ptx.thread(), count, THREADS, unroll=1):
            request, position = requests[0], lowest - size + slot
            seen = _whose_windows_hold(position, ends, size)
            if ~together:
                query = slot // size
                request, seen = rows.table_row(p, first + query, True), Int32(1) << query
                position = rows.window_end(p, first + query) - size + (slot - query * size)
            row = rows.locate_in_either(p, True, request, ptx.choose(seen != 0, position, -1))
            _store_entry(union, slot, row, seen)
        return count


def _whose_windows_hold(position: Int32, ends: list[Int32], size: Int32) -> Int32:
    inside = [(position >= end - size) & (position < end) for end in ends]
    return sum(ptx.choose(holds, 1 << query, 0) for query, holds in enumerate(inside))


def _write(
    p: Attend, union: Int64, slot: Int32, request: Int32, position: Int32, queries: Int32
) -> None:
    _store_entry(union, slot, rows.locate(p.cache, request, position), queries)


def _store_entry(union: Int64, slot: Int32, row: rows.Row, queries: Int32) -> None:
    memory.store(union + Int64(slot * 8), row.page, row.offset << 8 | queries)


def _first_from(positions: list[list[Int32]], start: Int32) -> Int32:
    """The block's lowest position at or after `start`, or NOWHERE."""
    lowest = Int32(NOWHERE)
    for position in chain(*positions):
        lowest = ptx.imin(lowest, ptx.choose(position >= start, position, NOWHERE))
    return scan.minimum(lowest, shared(SCRATCH), THREADS)


def _within(position: Int32, stretch: Int32) -> tuple[Int32, Boolean]:
    offset = position - stretch
    return offset, (position >= stretch) & (offset < STRETCH) & (position != NOWHERE)


@cute.jit
def _rank_positions(positions: list[list[Int32]], stretch: Int32) -> Int32:
    """Fill the bitmap and the ranks, and clear as many entries. Returns how many."""
    own = shared(ptx.thread() * (4 * WORDS))
    memory.store(own + BITMAP, *[0] * WORDS)
    sync.block()
    _set_bits(positions, stretch)
    sync.block()
    size = scan.rank_bitmap(own, 4 * WORDS, BITMAP, RANKS, shared(SCRATCH), THREADS)
    for rank in cutlass.range(ptx.thread() * 4, size, THREADS * 4):
        memory.store(shared(ENTRIES) + rank * 4, 0, 0, 0, 0)
    sync.block()
    return size


def _set_bits(positions: list[list[Int32]], stretch: Int32) -> None:
    for position in chain(*positions):
        offset, inside = _within(position, stretch)
        word = shared(BITMAP) + (offset >> 5) * 4
        memory.atomic("or.b32", word, Int32(1) << (offset & 31), when=inside)


def _mark_queries(positions: list[list[Int32]], stretch: Int32) -> Boolean:
    """Fill the entries. Returns whether some query names a position twice."""
    repeated = Int32(0)
    for query, its_positions in enumerate(positions):
        for position in its_positions:
            offset, inside = _within(ptx.pinned(position), stretch)
            word = shared(ptx.choose(inside, offset >> 5, 0) * 4)
            below = memory.load(word + BITMAP) & ((Int32(1) << (offset & 31)) - 1)
            entry = shared(ENTRIES) + (memory.load(word + RANKS) + ptx.count_bits(below)) * 4
            old = memory.atomic("or.b32", entry, offset << 8 | 1 << query, when=inside)
            repeated |= old & 1 << query
    return scan.minimum(-repeated, shared(SCRATCH), THREADS) < 0

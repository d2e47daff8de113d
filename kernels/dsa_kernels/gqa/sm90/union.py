"""The index union of a group of neighbouring queries, with a mask for each query.

A pass takes one request's queries and one stretch of positions. It reads their lists twice: to set
a bitmap, whose running count gives each position its rank, and then to set each query's mask bit at
that rank. Shared-memory atomics are the limit. Each pass is padded to whole tiles, so passes and
requests simply follow each other.

A bit cannot count a position twice. A group in which some list repeats one gets its lists end to
end instead, which costs about what its queries would cost alone.
"""

from collections.abc import Iterator

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsa_kernels.gqa.sm90 import lists
from dsa_kernels.gqa.sm90.lists import View
from dsa_kernels.gqa.sm90.parameters import (
    QUERY_ROWS,
    UNION_PASS_BYTES,
    UNION_STRETCH,
    UNION_TILE,
    IndexUnion,
)
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

THREADS = 512
OWN_BYTES = UNION_STRETCH // 8 // THREADS  # of the bitmap, for each thread
CHUNK = 256  # slots that a warp reads at once
NOWHERE, REPEATED = 2**31 - 1, -1

BITMAP = 0
RANKS = BITMAP + UNION_STRETCH // 8  # of each bitmap word's first position
VIEWS = RANKS + UNION_STRETCH // 8
SCRATCH = VIEWS + 16 * QUERY_ROWS
POSITIONS = SCRATCH + scan.SHARED_BYTES  # by rank; the masks follow, as [rank / 32, queries | 1]


class Kernel:
    """The grid is (groups, lists)."""

    threads = THREADS
    resident_blocks = 2
    shared_bytes = POSITIONS + UNION_PASS_BYTES

    @cute.kernel
    def run(self, p: IndexUnion) -> None:
        thread = ptx.thread()
        queries = ptx.imin(p.unions.queries, p.tokens - _token(p, 0))
        sync.griddepcontrol_wait()
        view = lists.view_of(p.lists, _token(p, thread), _list(), thread < queries)
        memory.store(shared(VIEWS) + thread * 16, *view, 0, when=thread < queries)
        sync.block()

        size, first, start = Int32(0), Int32(0), Int32(0)
        while (first < queries) & (start != REPEATED):
            request = _view(first).request
            other = (thread > first) & (thread < queries) & (view.request != request)
            stop = scan.minimum(ptx.choose(other, thread, queries), shared(SCRATCH), THREADS)
            count, start = self.rank_pass(p, first, stop, start)
            if start != REPEATED:
                self.write_pass(p, request, size, count)
                size += _padded(count)
            if start == NOWHERE:
                first, start = stop, Int32(0)
        if start == REPEATED:
            size = self.concatenate(p, queries)
        if (size == 0) & (thread < UNION_TILE):
            _write_word(p, thread, Int32(-1), None, Int32(-1))
        at = p.unions.sizes + _union(p) * 4
        memory.store(at, ptx.imax(size, UNION_TILE), when=thread == 0)

    @cute.jit
    def rank_pass(
        self, p: IndexUnion, first: Int32, stop: Int32, start: Int32
    ) -> tuple[Int32, Int32]:
        """Return how many positions this pass took, and where the next starts."""
        own = shared(ptx.thread() * OWN_BYTES)
        memory.store(own + BITMAP, *[0] * (OWN_BYTES // 4))
        sync.block()
        self.visit(p, first, stop, start, _set_bits)
        sync.block()
        count = scan.rank_bitmap(own, OWN_BYTES, BITMAP, RANKS, shared(SCRATCH), THREADS)
        count = ptx.imin(count, p.pass_rows)
        words = (_padded(count) >> 5) * (p.unions.queries | 1)
        for word in cutlass.range(ptx.thread() * 4, words, THREADS * 4, unroll=1):
            memory.store(_mask_at(p, 0, 0) + word * 4, 0, 0, 0, 0)
        sync.block()
        following = self.visit(p, first, stop, start, _mark)
        return count, scan.minimum(following, shared(SCRATCH), THREADS)

    @cute.jit
    def visit(
        self, p: IndexUnion, first: Int32, stop: Int32, start: Int32, act: Constexpr
    ) -> Int32:
        """Hand every chunk of the lists to `act`, and return the least of its results."""
        least, count = Int32(NOWHERE), stop - first
        chunks = ((p.lists.entries << p.lists.block_shift) + (CHUNK - 1)) // CHUNK
        for item in cutlass.range(ptx.warp(), count * chunks, THREADS // 32, unroll=1):
            chunk = item // count
            query = first + item - chunk * count
            view = _view(query)
            if chunk * CHUNK < view.slots:
                positions = _read_chunk(p, query, view, chunk)
                least = ptx.imin(least, act(p, query, positions, start))
        return least

    @cute.jit
    def write_pass(self, p: IndexUnion, request: Int32, size: Int32, count: Int32) -> None:
        for rank in cutlass.range(ptx.thread(), _padded(count), THREADS, unroll=1):
            position = memory.load(shared(POSITIONS) + rank * 4, when=rank < count, otherwise=-1)
            masks = _mask_at(p, rank, 0)
            _write_word(p, size + rank, _row(p, request, position), masks, None)

    @cute.jit
    def concatenate(self, p: IndexUnion, queries: Int32) -> Int32:
        size = Int32(0)
        for query in cutlass.range(queries, unroll=1):
            view, own_list = _view(query), lists.list_of(p.lists, _token(p, query), _list())
            for slot in cutlass.range(ptx.thread(), _padded(view.slots), THREADS, unroll=1):
                entry = lists.read_entry(p.lists, own_list, slot, view.slots)
                position = lists.position_of(p.lists, entry, slot, view.end)
                _write_word(p, size + slot, _row(p, view.request, position), None, query)
            size += _padded(view.slots)
        return size


def _token(p: IndexUnion, query: Int32) -> Int32:
    return ptx.block_index() * p.unions.queries + query


def _list() -> Int32:
    return ptx.block_index(1)


def _union(p: IndexUnion) -> Int64:
    return Int64(ptx.block_index() * p.unions.lists + _list())


def _view(query: Int32) -> View:
    return View(*memory.load_vector(shared(VIEWS) + query * 16, "rrrr")[:3])


def _padded(count: Int32) -> Int32:
    return (count + (UNION_TILE - 1)) & -UNION_TILE


def _row(p: IndexUnion, request: Int32, position: Int32) -> Int32:
    return lists.row_of(p.lists, lists.page_of(p.lists, request, position), position)


def _mask_at(p: IndexUnion, rank: Int32, query: Int32) -> Int32:
    """The odd pitch spreads one query's words over the banks."""
    return shared(POSITIONS) + (p.pass_rows + (rank >> 5) * (p.unions.queries | 1) + query) * 4


def _read_chunk(p: IndexUnion, query: Int32, view: View, chunk: Int32) -> list[Int32]:
    """Lanes are four slots apart, so that fewer of them meet in one word of a mask."""
    own_list = lists.list_of(p.lists, _token(p, query), _list())
    first = chunk * CHUNK + ptx.lane() * 4
    slots = [first + (part + i) for part in range(0, CHUNK, 128) for i in range(4)]
    entries = [lists.read_entry(p.lists, own_list, slot, view.slots) for slot in slots]
    return [lists.position_of(p.lists, e, s, view.end) for e, s in zip(entries, slots, strict=True)]


def _bits(positions: list[Int32], start: Int32) -> Iterator[tuple[Boolean, Int32, Int32]]:
    """Whether each position is in the stretch, and its word and bit there."""
    for position in positions:
        offset = position - start
        word = shared(offset >> 3 & (UNION_STRETCH // 8 - 4))
        yield offset & -UNION_STRETCH == 0, word, Int32(1) << (offset & 31)


def _set_bits(p: IndexUnion, query: Int32, positions: list[Int32], start: Int32) -> Int32:
    for inside, word, bit in _bits(positions, start):
        memory.atomic("or.b32", word + BITMAP, bit, when=inside)
    return Int32(NOWHERE)


def _mark(p: IndexUnion, query: Int32, positions: list[Int32], start: Int32) -> Int32:
    """Returns the lowest position that is left for a later pass, or REPEATED."""
    ranks = []
    for inside, word, bit in _bits(positions, start):
        below = ptx.count_bits(memory.load(word + BITMAP) & (bit - 1))
        ranks.append(ptx.choose(inside, memory.load(word + RANKS) + below, NOWHERE))
    following, repeated = Int32(NOWHERE), Int32(0)
    for position, rank in zip(positions, ranks, strict=True):
        taken, bit = rank < p.pass_rows, Int32(1) << (rank & 31)
        memory.store(shared(POSITIONS) + rank * 4, position, when=taken)
        repeated |= bit & memory.atomic("or.b32", _mask_at(p, rank, query), bit, when=taken)
        following = ptx.imin(following, ptx.choose(taken | (position < start), NOWHERE, position))
    return ptx.choose(repeated != 0, REPEATED, following)


@cute.jit
def _write_word(
    p: IndexUnion, rank: Int32, row: Int32, masks: Int32 | None, owner: Int32 | None
) -> None:
    """A warp writes 32 rows, which the queries see by their `masks`, or else `owner` alone does."""
    unions, exists = p.unions, ptx.ballot(row >= 0)
    place = _union(p) * Int64(unions.capacity) + Int64(rank)
    memory.store(unions.rows + place * 4, row)
    for query in cutlass.range(ptx.lane(), unions.queries, 32, unroll=1):
        if cutlass.const_expr(masks is None):
            word = ptx.choose(query == owner, exists, 0)
        else:
            word = memory.load(masks + query * 4) & exists
        memory.store(unions.masks + ((place >> 5) * Int64(unions.queries) + Int64(query)) * 4, word)

"""What the prefill and backward kernels share: a block's queries, and the tiles of their union.

A block has 128 rows of (query, head) pairs, all of one KV head. In shared memory, a tile's keys are
ordered so that the columns which one thread holds of the scores are adjacent bits of a mask.

Zero times infinity is NaN, so one non-finite row would spoil every query that shares its tile. A
block that sees this happen takes its queries again one at a time, with the rows that only others
name replaced by zeros. `only` is that query, or SHARED. Either way a query's bits are the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.gqa.sm90 import lists
from dsa_kernels.gqa.sm90.parameters import QUERY_ROWS, Attend, Unions
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES
from dsa_kernels.sm90.pipeline import PipelineState

SHARED = -1
THREADS = 384  # a producer warpgroup, then two consumers
EVERYONE = 1  # a named barrier


class Work(NamedTuple):
    token: Int32  # the first of the group
    kv_head: Int32
    first_head: Int32  # among those of the KV head
    size: Int32  # of the union
    rows: Int64
    masks: Int64


class QueryRow(NamedTuple):
    query: Int32
    token: Int64  # these two are zero unless the row is real
    head: Int64
    real: Boolean

    def flat(self, p: Attend) -> Int64:
        return self.token * Int64(p.heads) + self.head

    def counts(self, only: Int32) -> Boolean:
        return self.real & ((only == SHARED) | (only == self.query))


class Barriers(NamedTuple):
    """A full and an empty mbarrier for each stage of a pipeline."""

    first: Int32

    def initialise(self, stages: int, producers: int) -> None:
        thread = ptx.thread()
        sync.initialise(self.first + thread * 16, producers, when=thread < stages)
        sync.initialise(self.first + thread * 16 + 8, 8, when=thread < stages)

    def full(self, state: PipelineState) -> Int32:
        return self.first + state.stage * 16

    def producer_acquire(self, state: PipelineState) -> None:
        sync.wait(self.full(state) + 8, state.parity ^ 1)

    def consumer_wait(self, state: PipelineState) -> None:
        sync.wait(self.full(state), state.parity)

    def consumer_release(self, state: PipelineState) -> None:
        sync.arrive(self.full(state) + 8, when=ptx.lane() == 0)


def find_work(p: Attend, unions: Unions) -> Work:
    """The grid is (groups, KV heads x head blocks). Later groups see more keys, and go first."""
    group = ptx.grid_size() - 1 - ptx.block_index()
    unit = ptx.block_index(1)
    kv_head = unit // p.head_blocks
    union = Int64(group * unions.lists + ptx.imin(kv_head, unions.lists - 1))
    first = union * Int64(unions.capacity)
    return Work(
        group * unions.queries,
        kv_head,
        (unit - kv_head * p.head_blocks) * QUERY_ROWS,
        ptx.shuffle(memory.load(unions.sizes + union * 4), 0),
        unions.rows + first * 4,
        unions.masks + (first >> 5) * Int64(unions.queries * 4),
    )


def query_row(p: Attend, unions: Unions, work: Work, row: Int32) -> QueryRow:
    query = row // p.group_size
    token, head = work.token + query, work.first_head + row - query * p.group_size
    real = (query < unions.queries) & (token < p.tokens) & (head < p.group_size)
    head += work.kv_head * p.group_size
    token, head = (Int64(ptx.choose(real, x, 0)) for x in (token, head))
    return QueryRow(query, token, head, real)


def accumulator_rows(p: Attend, unions: Unions, work: Work, warp: Int32) -> list[QueryRow]:
    """`warp` counts among the consumers, here and below."""
    first = ptx.pinned(16 * warp + (ptx.lane() >> 2))  # cheaper to compute again than to keep
    return [query_row(p, unions, work, first + 8 * half) for half in (0, 1)]


def copied_rows(warp: Int32) -> list[Int32]:
    """The rows of its warp of which a thread copies one chunk in every line."""
    return [16 * warp + first + (ptx.lane() >> 3) for first in range(0, 16, 4)]


def copy_query_row(target: Int32, row: Int32, source: Int64, width: int, wanted: Boolean) -> None:
    """Each consumer's 64 rows are `width / 64` blocks."""
    chunk, lines = ptx.lane() & 7, width // 64
    target += (row >> 6) * (lines * BLOCK_BYTES) + memory.swizzled(row & 63, chunk)
    memory.copy_row(target, source + Int64(chunk * 16), ptx.choose(wanted, 16, 0), lines)


def store_row(target: Int64, values: Sequence[Float32], wanted: Boolean) -> None:
    target += Int64((ptx.lane() & 3) * 4)
    for first in range(0, len(values), 2):
        memory.store(target + 8 * first, ptx.pack_bf16(*values[first : first + 2]), when=wanted)


def union_rows(unions: Unions, work: Work, rank: Int32, count: int, only: Int32) -> list[Int32]:
    """`count` rows from `rank`, or -1 for those that this pass must not touch."""
    rows = memory.load_vector(work.rows + Int64(rank * 4), "r" * count)
    mask_at = work.masks + Int64(((rank >> 5) * unions.queries + only) * 4)
    named = memory.load(mask_at, when=only != SHARED, otherwise=-1) >> (rank & 31)
    return [ptx.choose(named & 1 << i != 0, row, -1) for i, row in enumerate(rows)]


def produced_rows(unions: Unions, work: Work, first: Int32, keys: int, only: Int32) -> list[Int32]:
    """Eight producer threads share `keys / 16` adjacent rows of the tile that starts at `first`."""
    return union_rows(unions, work, first + (ptx.thread() >> 3) * (keys // 16), keys // 16, only)


def produced_chunks(tile: Int32, keys: int, lines: int, transposed: bool) -> list[list[Int32]]:
    """Where the thread's chunks go, by row and line. A transposed operand is in blocks of 64."""
    thread = ptx.thread()
    first = (thread >> 3 & 3) * (keys // 4) + (thread >> 5) * 2
    line_bytes = BLOCK_BYTES if transposed else keys * ROW_BYTES
    if transposed:
        tile, first = tile + (first >> 6) * (lines * BLOCK_BYTES), first & 63
    pair = [tile + memory.swizzled(first + odd, thread & 7) for odd in (0, 1)]
    return [
        [pair[i % 2] + (i // 2 * 8 * ROW_BYTES + line * line_bytes) for line in range(lines)]
        for i in range(keys // 16)
    ]


def row_sources(p: Attend, work: Work, base: Int64, rows: list[Int32], size: int) -> list[Int64]:
    """The thread's first `size` bytes in each row."""
    first = base + Int64(work.kv_head) * p.cache.head_stride + Int64((ptx.thread() & 7) * size)
    return [first + lists.offset_of(p, row) for row in rows]


def gather(
    p: Attend, work: Work, base: Int64, rows: list[Int32], chunks: list[list[Int32]]
) -> None:
    for row, source, targets in zip(
        rows, row_sources(p, work, base, rows, 16), chunks, strict=True
    ):
        size = ptx.choose(row >= 0, 16, 0)
        for line, target in enumerate(targets):
            memory.copy_or_clear_chunk(target, source + line * ROW_BYTES, size)


def mask_columns(rows: list[QueryRow], wanted: list[Boolean]) -> list[Int32]:
    """For `read_masks`."""
    return [ptx.choose(w, row.query, -1) for row, w in zip(rows, wanted, strict=True)]


def read_masks(
    unions: Unions, work: Work, columns: list[Int32], first: Int32, keys: int
) -> list[Int32]:
    """Starts loading the words of the thread's two rows. Past the union's end they are zero."""
    word = ((first + (ptx.lane() & 3) * (keys // 4)) >> 5) * unions.queries
    return [
        memory.load(
            work.masks + Int64((word + column) * 4), when=(column >= 0) & (first < work.size)
        )
        for column in columns
    ]


def masked(scores: Sequence[Float32], masks: list[Int32]) -> list[Float32]:
    if len(scores) < 64:  # two lanes share a word
        masks = [word >> (ptx.lane() & 1) * 16 for word in masks]
    bits = [masks[i >> 1 & 1] & (Int32(1) << i // 4 * 2 + i % 2) for i in range(len(scores))]
    return [ptx.choose(b != 0, s, -ptx.INF) for b, s in zip(bits, scores, strict=True)]


def start_row_product(
    total: Sequence[Float32], a: Sequence[Int32], tile: Int32, width: int
) -> list[Float32]:
    """Start adding `a`, in registers, times the transposed rows of a tile."""

    def step(i: int) -> wgmma.Step:
        offset = i // 4 * (width // 64) * BLOCK_BYTES + i % 4 * 16 * ROW_BYTES
        return a[4 * i :][:4], _descriptor(tile, offset, width)

    return wgmma.start(total, map(step, range(len(a) // 4)), transpose_b=True)


def start_scores(queries: Int32, tile: Int32, keys: int, width: int) -> list[Float32]:
    def step(i: int) -> wgmma.Step:
        offset = i // 4 * keys * ROW_BYTES + i % 4 * wgmma.STEP_BYTES
        return _descriptor(queries, wgmma.step_offset(i), width), _descriptor(tile, offset, width)

    return wgmma.chain(keys, map(step, range(width // 16)))


def _descriptor(address: Int32, offset: int, width: int) -> Int64:
    """Offsetting the address makes prefill 4% faster with 128 channels, and 6% slower with 256."""
    return wgmma.descriptor(address + offset) if width <= 128 else wgmma.descriptor(address, offset)


def flag_unless_finite(flag: Int32, values: Sequence[Float32]) -> None:
    probe = Float32(0)
    for value in values:
        probe = ptx.fma(value, 0.0, probe)
    memory.store(flag, 1, when=ptx.bits(probe) << 1 != 0)


def is_flagged(flag: Int32) -> Boolean:
    """Called by every thread of the block."""
    sync.named_barrier_sync(EVERYONE, THREADS)
    return ptx.shuffle(memory.load(flag), 0) != 0

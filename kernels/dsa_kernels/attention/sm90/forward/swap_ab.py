"""Swap-AB attention over FP8 rows for 8 or 16 heads.

On an H200 a multiprocessor's share of the memory bandwidth brings a tile in 1.3 us, and padding the
heads to 64 and dequantising into shared memory takes 1.9. So here the operands are swapped: keys,
and then channels, are the rows of the products and heads their columns. The cache rows stay as they
arrived, one bulk copy each, and are dequantised in registers, at four instructions a pair. A tile
then takes 1.5 us, even from the L2 cache. `cp.async`, prefetching or a third consumer do not help.

A producer warpgroup keeps the pipeline's stages filled. The consumers take tiles in turn, each with
a softmax of its own, and the epilogue combines their results.

With several `queries`, a request's speculative tokens fill up to 32 columns and share the rows of
`block_union.py`. A value is finite whatever its row holds, so P = 0 hides it from the other tokens.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.forward import block_union, epilogue, transposed
from dsa_kernels.attention.sm90.forward.transposed import BOOST, FACTOR_BYTES, REMAINDER, column_of
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.rows import Row
from dsa_kernels.attention.sm90.tile_scheduler import (
    Query,
    WorkTile,
    decode_work,
    latent_of,
    rope_of,
    settled,
    with_split_length,
)
from dsa_kernels.formats import FP8_LATENT_BYTES, FP8_ROPE_OFFSET, FP8_SCALES_OFFSET
from dsa_kernels.sm90 import e4m3, memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES

STAGES, CONSUMERS = 4, 2  # a stage always goes to the same consumer
UNITED, BOTH = 14, 15  # named barriers; each consumer has one too
PITCH = FP8_LATENT_BYTES  # an odd number of chunks, so eight rows never share a bank
TILE_BYTES = TILE * PITCH
RESCALE_MARGIN = 16.0  # a stale maximum is kept while probabilities stay below 2**16


class Tile(NamedTuple):
    rows: Int32
    present: Int32  # a bit for each of the warp's 16 rows; the others hold stale bytes
    entries: Int32  # of the union
    empty: Int32  # the barrier that returns it to the producer


class State(NamedTuple):
    """For the columns that a thread holds. Sums cover its own keys alone."""

    maxima: list[Float32]
    sums: list[Float32]
    total: list[Float32]


class Kernel:
    Parameters = Attend
    threads = 128 * (CONSUMERS + 1)
    resident_blocks = 1

    def __init__(self, rope: bool, heads: int, queries: int) -> None:
        self.rope, self.heads, self.queries = rope, heads, queries
        self.columns = columns = heads * queries
        self.row_bytes = PITCH if rope else FP8_ROPE_OFFSET
        self.block_bytes = columns * ROW_BYTES  # the queries are nine such blocks
        self.p_at = (LATENT_BLOCKS + 1) * self.block_bytes
        self.p_bytes = max(columns, 16) * ROW_BYTES
        self.tiles_at = self.p_at + CONSUMERS * self.p_bytes
        self.factors_at = self.tiles_at + STAGES * TILE_BYTES
        self.maxima_at = self.factors_at + CONSUMERS * 4 * FACTOR_BYTES  # [warpgroup, column, warp]
        self.sums_at = self.factors_at  # laid out alike, in the epilogue
        self.present_at = self.maxima_at + CONSUMERS * columns * 16  # [stage, warp]
        self.full_at = self.present_at + STAGES * 16
        self.empty_at = self.full_at + STAGES * 8
        self.union_at = self.empty_at + STAGES * 8
        self.shared_bytes = self.union_at + block_union.SHARED_BYTES * (queries > 1)

    @cute.kernel
    def run(self, p: Attend) -> None:
        shared, warp, thread = memory.shared_base(), ptx.warp(), ptx.thread()
        sync.initialise(shared + self.full_at + thread * 8, 4, when=thread < 2 * STAGES)
        work, count = decode_work(p, self.queries)
        transposed.prefetch_lookups(p, work)
        sync.block()
        sync.griddepcontrol_wait()
        if warp >= 4 * CONSUMERS:
            sync.set_registers(40, grow=False)
            self.produce(p, with_split_length(p, work), shared, warp & 3)
        else:
            sync.set_registers(232, grow=True)
            self.consume(p, with_split_length(p, work), count, shared, warp)

    @cute.jit
    def produce(self, p: Attend, work: WorkTile, shared: Int32, warp: Int32) -> None:
        """Indices run ahead of pages, and pages of copies, so no lookup is waited for."""
        request, lane = rows.table_row(p, work.token), ptx.lane()
        indices = [_read_index(p, work, pair) for pair in range(3)]
        located = [_locate(p, work, request, indices[pair], pair) for pair in range(2)]
        row, upcoming, index = located[0], located[1], indices[2]
        work = settled(work)
        for pair in cutlass.range((work.tiles + 1) >> 1, unroll=1):
            source, exists = rows.address_of(p.cache, row), rows.exists(p.cache, row)
            row, upcoming = upcoming, _locate(p, work, request, index, pair + 2)
            index = _read_index(p, work, pair + 3)
            for tile in cutlass.range(2 * pair, ptx.imin(2 * pair + 2, work.tiles), unroll=1):
                self.fill(p, shared, warp, tile, source, exists & (lane >> 4 == tile & 1))
        if const_expr(self.queries > 1):
            sync.named_barrier_sync(UNITED, self.threads)
            size = ptx.shuffle(block_union.size(shared + self.union_at), 0)
            for tile in cutlass.range(work.tiles, (size + (TILE - 1)) >> 6, 1, unroll=1):
                slot = tile * TILE + 16 * warp + lane
                entry = memory.load(
                    shared + self.union_at + slot * 4, when=(lane < 16) & (slot < size)
                )
                added = rows.address_of(p.cache, block_union.row_of(p, entry))
                self.fill(p, shared, warp, tile, added, entry != 0)

    def fill(
        self, p: Attend, shared: Int32, warp: Int32, tile: Int32, source: Int64, own: Boolean
    ) -> None:
        """Start copying the warp's 16 rows of a tile, which either half of its lanes may `own`."""
        lane, stage, owners = ptx.lane(), tile & (STAGES - 1), ptx.ballot(own)
        full, present = shared + self.full_at + stage * 8, (owners | owners >> 16) & 0xFFFF
        sync.wait(shared + self.empty_at + stage * 8, ~tile >> 2 & 1)
        memory.store(shared + self.present_at + stage * 16 + warp * 4, present, when=lane == 0)
        sync.arrive_expecting(full, ptx.count_bits(present) * self.row_bytes, when=lane == 0)
        sync.warp()
        target = self.tile_at(shared, stage) + (16 * warp + (lane & 15)) * PITCH
        memory.copy_bulk(target, source, self.row_bytes, full, policy=p.kv_policy, when=own)

    @cute.jit
    def consume(self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32) -> None:
        tiles, consumer = self.start_up(p, work, count, shared, warp), warp >> 2
        held = self.columns // 4
        zeros = [Float32(0)] * (LATENT_BLOCKS * 2 * held)
        state = State([Float32(ptx.NO_MAXIMUM)] * held, zeros[:held], zeros)
        for index in cutlass.range(consumer, tiles, CONSUMERS, unroll=1):
            stage = index & (STAGES - 1)
            sync.wait(shared + self.full_at + stage * 8, index >> 2 & 1)
            present = memory.load(shared + self.present_at + stage * 16 + (warp & 3) * 4)
            entries, empty = shared + self.union_at + index * (TILE * 4), shared + self.empty_at
            tile = Tile(self.tile_at(shared, stage), present, entries, empty + stage * 8)
            scores = self.qk(shared, warp, tile)
            # This barrier also shows that every warp has finished with the last P.
            if sync.named_barrier_any(1 + consumer, 128, _rises(p, scores, state.maxima)):
                state = self.rescaled(p, shared, warp, scores, state)
            sums = self.write_p(p, shared, warp, tile, scores, state)
            state = State(state.maxima, sums, self.pv(shared, warp, tile, state.total))
        total = self.normalised(p, work, count, shared, warp, state)
        for block in range_constexpr(LATENT_BLOCKS):
            if consumer != block % CONSUMERS:
                self.send(shared, consumer, block, total)
        sync.named_barrier_sync(BOTH, 128 * CONSUMERS)
        first = 2 * (ptx.lane() & 3)
        columns = [self.query_in(p, work, count, first + at) for at in range(0, self.columns, 8)]
        if p.partial_out == 0:
            self.write_outputs(p, columns, work, shared, warp, total, True)
        else:
            self.write_outputs(p, columns, work, shared, warp, total, False)

    def start_up(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32
    ) -> Int32:
        """Store the queries and make the union. Returns the number of tiles."""
        lists = block_union.read(p, work, count, self.queries) if self.queries > 1 else None
        columns = [warp + first for first in range(0, self.columns, 4 * CONSUMERS)]
        queries = [self.read_queries(p, self.query_in(p, work, count, at)) for at in columns]
        tiles = work.tiles
        if lists is not None:
            size = block_union.build(p, work, lists, shared + self.union_at, BOTH)
            sync.named_barrier_arrive(UNITED, self.threads)
            tiles = (size + (TILE - 1)) >> 6
        for column, words in zip(columns, queries, strict=True):
            self.store_queries(shared, column, words)
        sync.fence_proxy_async()
        sync.named_barrier_sync(BOTH, 128 * CONSUMERS)
        return ptx.shuffle(tiles, 0)

    def query_in(self, p: Attend, work: WorkTile, count: Int32, column: Int32) -> Query:
        query, head = column >> (self.heads.bit_length() - 1), column & (self.heads - 1)
        real = (query < count) & (head < p.heads)
        token = work.token + ptx.choose(real, query, 0)
        return Query(Int64(token), Int64(ptx.choose(real, head, 0)), real)

    def read_queries(self, p: Attend, query: Query) -> list[Int32]:
        """Sixteen latent channels of a head, and for eight threads of each a rotary chunk."""
        lane, (token, head, real) = ptx.lane(), query
        source = latent_of(p, token, head) + Int64(lane * 32)
        words = [w for at in (0, 16) for w in memory.load_vector(source + at, "rrrr", when=real)]
        if self.rope:
            source = rope_of(p, token, head)
            words += memory.load_vector(source + Int64(lane * 16), "rrrr", when=real & (lane < 8))
        return words

    def store_queries(self, shared: Int32, column: Int32, words: list[Int32]) -> None:
        """A lane finds four adjacent channels of a key in one word; the queries follow suit."""
        lane, boost = ptx.lane(), ptx.pack_bf16(REMAINDER, REMAINDER)
        boosted = [ptx.multiply_bf16x2(word, boost) for word in words[:8]]
        for half in range(2):
            target = shared + (lane >> 2) * self.block_bytes
            target += memory.swizzled(column, (lane & 3) * 2 + half)
            memory.store(target, *boosted[half::2], when=column < self.columns)
        if self.rope:
            target = shared + LATENT_BLOCKS * self.block_bytes + memory.swizzled(column, lane & 7)
            memory.store(target, *words[8:], when=(column < self.columns) & (lane < 8))

    def tile_at(self, shared: Int32, stage: Int32) -> Int32:
        return shared + self.tiles_at + stage * TILE_BYTES

    def qk(self, shared: Int32, warp: Int32, tile: Tile) -> list[Float32]:
        """The dot products of two keys, laid out as an accumulator; -inf where they are unseen."""
        lane = ptx.lane()
        row = tile.rows + (16 * (warp & 3) + (lane & 15)) * PITCH + (lane >> 4) * 16
        keys = [16 * (warp & 3) + 8 * half + (lane >> 2) for half in range(2)]
        scales = [memory.load_vector(_scales_of(tile, key), "ffff") for key in keys]
        factors = [[ptx.pack_bf16(s * BOOST, s * BOOST) for s in own] for own in scales]
        dots: Sequence[Float32] | int = self.columns
        upcoming = _load_words(row, row + 32)
        for block in range(LATENT_BLOCKS):
            words = upcoming
            if block + 1 < LATENT_BLOCKS:
                upcoming = _load_words(row + 64 * (block + 1), row + 64 * (block + 1) + 32)
            fragments = [
                [
                    e4m3.pair(words[first + half], byte, byte + 1, factors[half][block // 2])
                    for byte in (0, 2)
                    for half in range(2)
                ]
                for first in range(0, 8, 2)
            ]
            dots = _start_product(dots, fragments, shared, block * self.block_bytes)
        if self.rope:
            fragments = [memory.load_matrices(row + FP8_ROPE_OFFSET + 32 * i) for i in range(4)]
            dots = _start_product(dots, fragments, shared, LATENT_BLOCKS * self.block_bytes)
        seen = [tile.present >> (key & 15) & 1 for key in keys]
        if self.queries > 1:
            masks = [memory.load(tile.entries + key * 4) for key in keys]
            seen = [mask & -there for mask, there in zip(masks, seen, strict=True)]
        assert not isinstance(dots, int)
        return [
            ptx.choose(seen[i >> 1 & 1] & 1 << i // 4 * 8 // self.heads != 0, dot, -ptx.INF, "f")
            for i, dot in enumerate(wgmma.wait(dots))
        ]

    def cells(self, table: Int32, warp: Int32) -> list[Int32]:
        """In a [warpgroup, column, warp] table, the rows of the thread's columns."""
        first = table + ((warp >> 2) * self.columns + 2 * (ptx.lane() & 3)) * 16
        return [first + _offset(held) * 16 for held in range(self.columns // 4)]

    def rescaled(
        self, p: Attend, shared: Int32, warp: Int32, scores: list[Float32], state: State
    ) -> State:
        lane, cells = ptx.lane(), self.cells(shared + self.maxima_at, warp)
        for held, cell in enumerate(cells):
            top = (
                ptx.largest([s for i, s in enumerate(scores) if column_of(i) == held])
                * p.scale_log2
            )
            top = ptx.across_lanes(ptx.fmax, top, (4, 8, 16))
            memory.store(cell + (warp & 3) * 4, ptx.fmax(top, state.maxima[held]), when=lane < 4)
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        maxima = [ptx.largest(memory.load_vector(cell, "ffff")) for cell in cells]
        factors = [ptx.exp2(old - new) for old, new in zip(state.maxima, maxima, strict=True)]
        sums = [value * factor for value, factor in zip(state.sums, factors, strict=True)]
        return State(maxima, sums, transposed.columns_scaled(state.total, factors))

    def write_p(
        self, p: Attend, shared: Int32, warp: Int32, tile: Tile, scores: list[Float32], state: State
    ) -> list[Float32]:
        """Store the probabilities, and the values' factors. Returns the new sums."""
        lane, sums = ptx.lane(), list(state.sums)
        key, group = 16 * (warp & 3) + 2 * (lane >> 2), lane & 3
        scales = _scales_of(tile, key) + group * 4
        factors = [_finite(memory.load(scales + i * PITCH, "f") * BOOST) for i in range(2)]
        table = self.factors_of(shared, warp) + group * FACTOR_BYTES
        memory.store(transposed.factor_at(table, key), ptx.pack_bf16(*factors))

        weights = [ptx.exp2(logit) for logit in _logits(p, scores, state.maxima)]
        for index, weight in enumerate(weights):
            sums[column_of(index)] += weight
        pairs = [ptx.pack_bf16(*weights[i:][:2]) for i in range(0, len(weights), 2)]
        target = shared + self.p_at + (warp >> 2) * self.p_bytes
        target += memory.swizzled((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
        for first in range(0, len(pairs), 4):  # 8 columns fill half of a store
            four = (pairs + pairs)[first:][:4]
            memory.store_matrices(target + first * 4 * ROW_BYTES, four, transpose=True)
        sync.fence_proxy_async()
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        return sums

    def factors_of(self, shared: Int32, warp: Int32) -> Int32:
        """The first of four tables, one for each scale."""
        return shared + self.factors_at + (warp >> 2) * (4 * FACTOR_BYTES)

    def pv(self, shared: Int32, warp: Int32, tile: Tile, total: list[Float32]) -> list[Float32]:
        """In product b, a warp's rows r and r + 8 are channels 64b + 16 warp + 2r and + 1."""
        first = tile.rows + ptx.lane() * PITCH + (warp & 3) * 16
        table = self.factors_of(shared, warp)
        weights = shared + self.p_at + (warp >> 2) * self.p_bytes
        size, updated, total = self.columns // 2, [], wgmma.pin(total)
        upcoming = _load_words(first, first + 32 * PITCH, transpose=True)
        factors = transposed.load_factors(table)
        for block in range(LATENT_BLOCKS):
            words, chunk = upcoming, first + 64 * (block + 1)
            if block + 1 < LATENT_BLOCKS:
                upcoming = _load_words(chunk, chunk + 32 * PITCH, transpose=True)
            fragments = [
                [e4m3.pair(words[i], b, b + 2, factors[i]) for i in (j, j + 1) for b in (0, 1)]
                for j in range(0, 8, 2)
            ]
            if block in (1, 3, 5):
                factors = transposed.load_factors(table + (block + 1) // 2 * FACTOR_BYTES)
            if block + 1 == LATENT_BLOCKS:
                fragments = [wgmma.pin(fragment, "r") for fragment in fragments]
                sync.warp()
                sync.arrive(tile.empty, when=ptx.lane() == 0)
            updated += _start_product(total[block * size :][:size], fragments, weights, 0)
        return wgmma.wait(updated)

    def normalised(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32, state: State
    ) -> list[Float32]:
        """Write the LSEs, and return this consumer's term of the outputs."""
        lane, threads = ptx.lane(), 128 * CONSUMERS
        sums = [ptx.across_lanes(add, value, (4, 8, 16)) for value in state.sums]
        sync.named_barrier_sync(BOTH, threads)
        for held, cell in enumerate(self.cells(shared + (warp & 3) * 4, warp)):
            memory.store(cell + self.sums_at, sums[held])
            memory.store(cell + self.maxima_at, state.maxima[held])
        sync.named_barrier_sync(BOTH, threads)

        column = lane & (self.columns - 1)
        cells = [shared + (other * self.columns + column) * 16 for other in range(CONSUMERS)]
        maxima = [memory.load(cell + self.maxima_at, "f") for cell in cells]
        maximum = ptx.largest(maxima)
        parts = [sum(memory.load_vector(cell + self.sums_at, "ffff")) for cell in cells]
        total = sum(x * ptx.exp2(own - maximum) for x, own in zip(parts, maxima, strict=True))
        query, writes = self.query_in(p, work, count, column), ptx.thread() < self.columns
        share = epilogue.finish_row(p, work, query, maximum, total, writes)
        own = memory.load(cells[0] + (warp >> 2) * (self.columns * 16) + self.maxima_at, "f")
        factor = ptx.exp2(own - maximum) * REMAINDER * share
        sources = [2 * (lane & 3) + _offset(held) for held in range(len(sums))]
        return transposed.columns_scaled(
            state.total, [ptx.shuffle(factor, at, "f") for at in sources]
        )

    def parcels(self, shared: Int32, consumer: Int32, block: int) -> list[Int32]:
        """Where a consumer leaves its term of 64 channels, over the tiles: four values in each."""
        groups = self.columns // 8
        first = shared + self.tiles_at + (ptx.thread() & 127) * 16
        first += (consumer * LATENT_BLOCKS + block) * (groups * 2048)
        return [first + group * 2048 for group in range(groups)]

    def send(self, shared: Int32, consumer: Int32, block: int, total: list[Float32]) -> None:
        for group, parcel in enumerate(self.parcels(shared, consumer, block)):
            memory.store(parcel, *total[block * self.columns // 2 + 4 * group :][:4])

    @cute.jit
    def write_outputs(
        self,
        p: Attend,
        columns: list[Query],
        work: WorkTile,
        shared: Int32,
        warp: Int32,
        total: list[Float32],
        whole: Constexpr,
    ) -> None:
        """`columns` has the first of the thread's two in each group of eight."""
        targets = [transposed.target_of(p, work, query, warp & 3, whole) for query in columns]
        for block in range_constexpr(LATENT_BLOCKS):
            if warp >> 2 == block % CONSUMERS:
                values = self.received(shared, block, total)
                for group in range_constexpr(len(columns)):
                    own = values[4 * group :][:4]
                    transposed.store_chunk(p, columns[group], targets[group], 4 * block, own, whole)

    def received(self, shared: Int32, block: int, total: list[Float32]) -> list[Float32]:
        """The sum of every consumer's term, in the consumer that writes the block."""
        values = total[block * self.columns // 2 :][: self.columns // 2]
        for other in range(CONSUMERS):
            if other != block % CONSUMERS:
                parcels = self.parcels(shared, other, block)
                terms = [x for parcel in parcels for x in memory.load_vector(parcel, "ffff")]
                values = [a + b for a, b in zip(values, terms, strict=True)]
        return values


def _start_product(
    total: Sequence[Float32] | int, fragments: list[list[Int32]], b: Int32, offset: int
) -> list[Float32]:
    """Add the products of `fragments` with the steps that follow `b + offset`.

    Waits for the product before, whose fragments' registers the next call will take.
    """
    fragments = [wgmma.pin(fragment, "r") for fragment in fragments]
    wgmma.begin()
    for step, fragment in enumerate(fragments):
        total = wgmma.multiply(
            total, fragment, wgmma.descriptor(b, offset + step * wgmma.STEP_BYTES)
        )
    wgmma.commit()
    wgmma.wait_for_groups(1)
    assert not isinstance(total, int)
    return list(total)


def _load_words(*addresses: Int32, transpose: bool = False) -> list[Int32]:
    return [word for at in addresses for word in memory.load_matrices(at, transpose=transpose)]


def _scales_of(tile: Tile, key: Int32) -> Int32:
    return tile.rows + key * PITCH + FP8_SCALES_OFFSET


def _finite(factor: Float32) -> Float32:
    """A row with such a scale has already spoiled the scores of the queries that see it."""
    return ptx.fmax(ptx.fmin(factor, 2.0**127), -(2.0**127))


def _logits(p: Attend, scores: list[Float32], maxima: list[Float32]) -> list[Float32]:
    return [ptx.fma(s, p.scale_log2, -maxima[column_of(i)]) for i, s in enumerate(scores)]


def _rises(p: Attend, scores: list[Float32], maxima: list[Float32]) -> Boolean:
    return ptx.largest(_logits(p, scores, maxima)) > RESCALE_MARGIN


def _slot(work: WorkTile, pair: Int32) -> Int32:
    """A producer warp looks up its 16 rows of two tiles at once."""
    tile = work.first_tile + 2 * pair + (ptx.lane() >> 4)
    return tile * TILE + (ptx.thread() >> 5 & 3) * 16 + (ptx.lane() & 15)


def _read_index(p: Attend, work: WorkTile, pair: Int32) -> Int32:
    slot = _slot(work, pair)
    address = p.indices + Int64(work.list) * p.indices_stride + Int64(slot * 4)
    return memory.load(address, when=slot < p.slots, otherwise=-1)


def _locate(p: Attend, work: WorkTile, request: Int32, index: Int32, pair: Int32) -> Row:
    return rows.locate(p.cache, request, ptx.choose(_slot(work, pair) < work.length, index, -1))


def _offset(held: int) -> int:
    """How far that column lies after the thread's first."""
    return held // 2 * 8 + held % 2

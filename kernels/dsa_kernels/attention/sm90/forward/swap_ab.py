"""Swap-AB attention over FP8 rows for 8 or 16 heads.

On an H200 a multiprocessor's share of the memory bandwidth brings a tile in 1.3 us, and padding the
heads to 64 and dequantising into shared memory takes 1.9. So here the operands are swapped: keys,
and then channels, are the rows of the products and heads their columns. The cache rows stay as they
arrived, one bulk copy each, and are dequantised in registers, at four instructions a pair. A tile
then takes 1.5 us, even from the L2 cache. `cp.async`, prefetching or a third consumer do not help.

A producer warpgroup keeps the pipeline's stages filled. Two warpgroups take tiles in turn for QK and
the softmax, and two more each run PV for half of every tile's channels.

With several `queries`, a request's speculative tokens fill up to 32 columns and share the rows of
`block_union.py`. A value is finite whatever its row holds, so P = 0 hides it from the other tokens.
"""

from collections.abc import Sequence
from operator import add, mul
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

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
from dsa_kernels.formats import (
    FP8_LATENT_BYTES,
    FP8_ROPE_OFFSET,
    FP8_SCALES_OFFSET,
    GROUP_SIZE,
    LATENT_DIM,
)
from dsa_kernels.sm90 import e4m3, memory, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES

STAGES = 4
PV_WARPS, PV_BLOCKS = 8, LATENT_BLOCKS // 2
QK, PV, FINISHED = 3, 4, 5  # named barriers; each QK warpgroup has one too
PITCH = FP8_LATENT_BYTES  # an odd number of chunks, so eight rows never share a bank
TILE_BYTES = TILE * PITCH
RESCALE_MARGIN = 16.0  # a stale maximum is kept while probabilities stay below 2**16


class Softmax(NamedTuple):
    """For the columns that a thread holds. Sums cover its own keys alone."""

    maxima: list[Float32]
    sums: list[Float32]


class Kernel:
    Parameters = Attend
    resident_blocks = 1

    def __init__(
        self,
        rope: bool,
        heads: int,
        queries: int,
        cluster: int = 1,
        groups: int = 2,
        steps: int = 2,
        a: int = 0,
        b: int = 0,
        c: int = 40,
    ) -> None:
        self.groups, self.steps, self.threads = groups, steps, 128 * (3 + groups)
        self.regs = (a, b, c) if a else (120, 96, 40) if groups == 2 else (152, 168, 40)
        self.rope, self.heads, self.queries, self.cluster = rope, heads, queries, cluster
        self.columns = columns = heads * queries
        self.row_bytes = PITCH if rope else FP8_ROPE_OFFSET
        self.block_bytes = columns * ROW_BYTES  # the queries are nine such blocks
        self.p_at = (LATENT_BLOCKS + 1) * self.block_bytes
        self.p_bytes = max(columns, 16) * ROW_BYTES
        self.tiles_at = self.p_at + 2 * self.p_bytes
        # Each of these has a part for either P.
        self.factors_at = self.tiles_at + STAGES * TILE_BYTES  # [scale, key]
        self.cells_at = self.factors_at + 2 * 4 * FACTOR_BYTES  # [column, warp]
        self.shrink_at = self.cells_at + 2 * columns * 16  # [column]: what a rise does to sums
        self.rose_at = self.shrink_at + 2 * columns * 4
        self.maxima_at = self.rose_at + 16
        self.other_lses_at = self.maxima_at + columns * 4
        self.totals_at = (
            self.other_lses_at + columns * 4
        )  # [column]: the last maxima, and then its share
        self.present_at = self.totals_at + columns * 8  # [stage, warp]: a bit for each of 16 rows
        self.full_at = self.present_at + STAGES * 16
        self.p_ready_at = self.full_at + STAGES * 8
        self.empty_at = self.p_ready_at + STAGES * 8
        self.masked_at = self.empty_at + STAGES * 8  # the union's first list is final
        self.united_at = self.masked_at + 8
        self.got_lses_at = self.united_at + 8
        self.got_terms_at = self.got_lses_at + 8
        self.union_at = self.got_terms_at + 8
        self.shared_bytes = self.union_at + block_union.SHARED_BYTES * (queries > 1)

    @cute.kernel
    def run(self, p: Attend) -> None:
        shared, warp, thread = memory.shared_base(), ptx.warp(), ptx.thread()
        sync.initialise(shared + self.full_at + thread * 8, 4, when=thread < 2 * STAGES)
        sync.initialise(shared + self.empty_at + thread * 8, PV_WARPS, when=thread < STAGES + 2)
        if const_expr(self.cluster > 1):
            sync.initialise(shared + self.got_lses_at + thread * 8, 1, when=thread < 2)
            sync.warp()
            sync.cluster_arrive(release=True)
        work, count = decode_work(p, self.queries, self.cluster)
        transposed.prefetch_lookups(p, work)
        sync.block()
        sync.griddepcontrol_wait()
        if warp < PV_WARPS:
            sync.set_registers(self.regs[0], grow=True)
            self.accumulate(p, with_split_length(p, work), count, shared, warp)
        elif warp < PV_WARPS + 4 * self.groups:
            sync.set_registers(self.regs[1], grow=self.regs[1] >= 96)
            self.score(p, with_split_length(p, work), count, shared, warp - PV_WARPS)
        else:
            sync.set_registers(self.regs[2], grow=False)
            self.produce(p, with_split_length(p, work), shared, warp & 3)
            self.wait_for_cluster()

    def wait_for_cluster(self) -> None:
        """Until the other block has set up its barriers."""
        if self.cluster > 1:
            sync.warp()
            sync.cluster_wait()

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
            sync.wait(shared + self.united_at, 0)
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
        _wait_for(shared + self.empty_at, tile - STAGES)
        memory.store(shared + self.present_at + stage * 16 + warp * 4, present, when=lane == 0)
        sync.arrive_expecting(full, ptx.count_bits(present) * self.row_bytes, when=lane == 0)
        sync.warp()
        target = self.tile_at(shared, tile) + (16 * warp + (lane & 15)) * PITCH
        memory.copy_bulk(target, source, self.row_bytes, full, policy=p.kv_policy, when=own)

    @cute.jit
    def score(self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32) -> None:
        """The warpgroups share the running maxima, so their softmaxes go in the tiles' order."""
        self.copy_queries(p, work, count, shared, warp)
        held, tile = self.columns // 4, warp >> 2
        state = Softmax([Float32(ptx.NO_MAXIMUM)] * held, [Float32(0)] * held)
        tiles = self.tiles_known(work, shared, tile)
        while tile < tiles:
            _wait_for(shared + self.full_at, tile)
            scores = self.masked(shared, warp, tile, self.qk(shared, warp, tile))
            if const_expr(self.groups == 2):
                _wait_for(shared + self.p_ready_at, tile - 1)
                if self.rose(shared, tile - 1):
                    state = self.followed(shared, tile - 1, state)
            _wait_for(shared + self.empty_at, tile - 2)
            rises = sync.named_barrier_any(1 + (warp >> 2), 128, _rises(p, scores, state.maxima))
            if rises:
                state = self.raised(p, shared, warp, tile, scores, state)
            memory.store(shared + self.rose_at + (tile & 1) * 4, Int32(rises))
            state = self.write_p(p, shared, warp, tile, scores, state)
            tile += self.groups
            tiles = self.tiles_known(work, shared, tile)
        self.write_shares(p, work, count, shared, warp, state)

    @cute.jit
    def tiles_known(self, work: WorkTile, shared: Int32, tile: Int32) -> Int32:
        """Waits for the union only if `tile` lies after its first list."""
        tiles = work.tiles
        if const_expr(self.queries > 1):
            if tile >= tiles:
                sync.wait(shared + self.united_at, 0)
                tiles = (block_union.size(shared + self.union_at) + (TILE - 1)) >> 6
        return ptx.shuffle(tiles, 0)

    def copy_queries(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32
    ) -> None:
        columns = [warp + first for first in range(0, self.columns, 4 * self.groups)]
        queries = [self.read_queries(p, self.query_in(p, work, count, at)) for at in columns]
        for column, words in zip(columns, queries, strict=True):
            self.store_queries(shared, column, words)
        sync.fence_proxy_async()
        sync.named_barrier_sync(QK, 128 * self.groups)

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
            memory.store(target, *boosted[half::2])
        if self.rope:
            target = shared + LATENT_BLOCKS * self.block_bytes + memory.swizzled(column, lane & 7)
            memory.store(target, *words[8:], when=lane < 8)

    def tile_at(self, shared: Int32, tile: Int32) -> Int32:
        return shared + self.tiles_at + (tile & (STAGES - 1)) * TILE_BYTES

    def qk(self, shared: Int32, warp: Int32, tile: Int32) -> list[Float32]:
        """The dot products of the thread's two keys, laid out as an accumulator."""
        lane, first = ptx.lane(), self.tile_at(shared, tile)
        row = first + (16 * (warp & 3) + (lane & 15)) * PITCH + (lane >> 4) * 16
        scales = [memory.load_vector(_scales_of(first, key), "ffff") for key in _keys(warp)]
        factors = [[ptx.pack_bf16(s * BOOST, s * BOOST) for s in own] for own in scales]
        dots: Sequence[Float32] | int = self.columns
        width = 16 * self.steps
        upcoming = _load_words(row, width, 32)
        for at in range(0, LATENT_DIM, width):
            words = upcoming
            if at + width < LATENT_DIM:
                upcoming = _load_words(row + (at + width), width, 32)
            fragments = [
                [
                    e4m3.pair(words[i + half], byte, byte + 1, factors[half][at // GROUP_SIZE])
                    for byte in (0, 2)
                    for half in range(2)
                ]
                for i in range(0, len(words), 2)
            ]
            offset = at // 64 * self.block_bytes + at % 64 * 2
            dots = _start_product(dots, fragments, shared, offset)
        for at in range(0, 64 * self.rope, width):
            steps = range(FP8_ROPE_OFFSET + 2 * at, FP8_ROPE_OFFSET + 2 * (at + width), 32)
            fragments = [memory.load_matrices(row + step) for step in steps]
            offset = LATENT_BLOCKS * self.block_bytes + 2 * at
            dots = _start_product(dots, fragments, shared, offset)
        assert not isinstance(dots, int)
        return list(dots)

    def masked(self, shared: Int32, warp: Int32, tile: Int32, dots: list[Float32]) -> list[Float32]:
        """-inf for unseen keys. Rows that are not present hold stale bytes."""
        present = memory.load(
            shared + self.present_at + (tile & (STAGES - 1)) * 16 + (warp & 3) * 4
        )
        seen = [present >> (key & 15) & 1 for key in _keys(warp)]
        if self.queries > 1:
            sync.wait(shared + self.masked_at, 0)
            entries = shared + self.union_at + tile * (TILE * 4)
            masks = [memory.load(entries + key * 4) for key in _keys(warp)]
            seen = [mask & -there for mask, there in zip(masks, seen, strict=True)]
        return [
            ptx.choose(seen[i >> 1 & 1] & 1 << i // 4 * 8 // self.heads != 0, dot, -ptx.INF, "f")
            for i, dot in enumerate(wgmma.wait(dots))
        ]

    def cells(self, table: Int32, part: Int32, size: int) -> list[Int32]:
        """In a part of a table with `size` bytes a column, those of the thread's columns."""
        first = table + ((part & 1) * self.columns + 2 * (ptx.lane() & 3)) * size
        return [first + _offset(held) * size for held in range(self.columns // 4)]

    def rose(self, shared: Int32, tile: Int32) -> Boolean:
        """Whether the tile raised the maxima."""
        flag = memory.load(shared + self.rose_at + (tile & 1) * 4, when=tile >= 0)
        return ptx.shuffle(flag, 0) != 0

    def read_columns(self, table: Int32, part: Int32) -> list[Float32]:
        return [x for at in self.cells(table, part, 4)[::2] for x in memory.load_vector(at, "ff")]

    def followed(self, shared: Int32, tile: Int32, state: Softmax) -> Softmax:
        sums = map(mul, state.sums, self.read_columns(shared + self.shrink_at, tile))
        return Softmax(self.read_columns(shared + self.maxima_at, 0), list(sums))

    def raised(
        self,
        p: Attend,
        shared: Int32,
        warp: Int32,
        tile: Int32,
        scores: list[Float32],
        state: Softmax,
    ) -> Softmax:
        cells = self.cells(shared + self.cells_at, warp >> 2, 16)
        for held, cell in enumerate(cells):
            top = ptx.largest([s for i, s in enumerate(scores) if column_of(i) == held])
            top = ptx.across_lanes(ptx.fmax, top * p.scale_log2, (4, 8, 16))
            memory.store(cell + (warp & 3) * 4, ptx.fmax(top, state.maxima[held]))
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        maxima = [ptx.largest(memory.load_vector(cell, "ffff")) for cell in cells]
        factors = [ptx.exp2(old - new) for old, new in zip(state.maxima, maxima, strict=True)]
        for table, part, values in (self.shrink_at, tile, factors), (self.maxima_at, 0, maxima):
            for cell, value in zip(self.cells(shared + table, part, 4), values, strict=True):
                memory.store(cell, value, when=ptx.thread() & 127 < 4)
        return Softmax(maxima, list(map(mul, state.sums, factors)))

    def write_p(
        self,
        p: Attend,
        shared: Int32,
        warp: Int32,
        tile: Int32,
        scores: list[Float32],
        state: Softmax,
    ) -> Softmax:
        """Store the probabilities, and the values' factors."""
        lane, sums = ptx.lane(), list(state.sums)
        key, group = 16 * (warp & 3) + 2 * (lane >> 2), lane & 3
        scales = _scales_of(self.tile_at(shared, tile), key) + group * 4
        factors = [_finite(memory.load(scales + i * PITCH, "f") * BOOST) for i in range(2)]
        table = self.factors_of(shared, tile, group)
        memory.store(transposed.factor_at(table, key), ptx.pack_bf16(*factors))

        weights = [ptx.exp2(logit) for logit in _logits(p, scores, state.maxima)]
        for index, weight in enumerate(weights):
            sums[column_of(index)] += weight
        pairs = [ptx.pack_bf16(*weights[i:][:2]) for i in range(0, len(weights), 2)]
        target = shared + self.p_at + (tile & 1) * self.p_bytes
        target += memory.swizzled((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
        for first in range(0, len(pairs), 4):  # 8 columns fill half of a store
            four = (pairs + pairs)[first:][:4]
            memory.store_matrices(target + first * 4 * ROW_BYTES, four, transpose=True)
        sync.fence_proxy_async()
        _arrive_at(shared + self.p_ready_at + (tile & (STAGES - 1)) * 8)
        return Softmax(state.maxima, sums)

    def factors_of(self, shared: Int32, tile: Int32, scale: Int32) -> Int32:
        return shared + self.factors_at + ((tile & 1) * 4 + scale) * FACTOR_BYTES

    @cute.jit
    def write_shares(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32, state: Softmax
    ) -> None:
        """Write the LSEs, and leave each column's normalising factor, while the last PV runs."""
        group, column = warp >> 2, ptx.lane() & (self.columns - 1)
        sums = [ptx.across_lanes(add, value, (4, 8, 16)) for value in state.sums]
        sync.named_barrier_sync(1 + group, 128)
        cells = self.cells(shared + self.cells_at, group, 16)
        totals = self.cells(shared + self.totals_at, 0, 8)
        for held in range_constexpr(len(sums)):
            memory.store(cells[held] + (warp & 3) * 4, sums[held])
            memory.store(totals[held] + group * 4, state.maxima[held])
        sync.named_barrier_sync(QK, 128 * self.groups)
        self.wait_for_cluster()
        if warp == 0:
            self.finish_rows(p, work, count, shared, column)
            sync.named_barrier_arrive(FINISHED, 32 * (PV_WARPS + 1))

    def finish_rows(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, column: Int32
    ) -> None:
        maximum, total = self.combined(shared, column)
        writes, weight = ptx.lane() < self.columns, Float32(1)
        if self.cluster > 1:
            at, barrier = shared + self.other_lses_at + column * 4, shared + self.got_lses_at
            lse = maximum + ptx.log2(total)
            memory.send(at, barrier, _rank() ^ 1, ptx.bits(lse), when=writes)
            _receive(barrier, 4 * self.columns, ptx.lane() == 0)
            lses, terms = [lse, memory.load(at, "f")], [[softmax.normaliser(total)], [Float32(0)]]
            maximum, total, (weight,) = softmax.combine(lses, terms)
            writes &= _rank() == 0
        query = self.query_in(p, work, count, column)
        share = epilogue.finish_row(p, work, query, maximum, total, writes)
        sync.warp()
        memory.store(shared + self.totals_at + column * 8, share * weight * REMAINDER)

    def combined(self, shared: Int32, column: Int32) -> tuple[Float32, Float32]:
        maxima = memory.load_vector(shared + self.totals_at + column * 8, "f" * self.groups)
        cells = [self.cells_at + (i * self.columns + column) * 16 for i in range(self.groups)]
        sums = [sum(memory.load_vector(shared + cell, "ffff")) for cell in cells]
        maximum = ptx.largest(maxima)
        return maximum, sum(
            x * ptx.exp2(own - maximum) for x, own in zip(sums, maxima, strict=True)
        )

    @cute.jit
    def accumulate(
        self, p: Attend, work: WorkTile, count: Int32, shared: Int32, warp: Int32
    ) -> None:
        tiles = work.tiles
        if const_expr(self.queries > 1):
            union = shared + self.union_at
            requests = block_union.join(p, work, count, self.queries, union, PV)
            _arrive_at(shared + self.masked_at)
            tiles = (block_union.append(p, work, requests, union, PV) + (TILE - 1)) >> 6
            _arrive_at(shared + self.united_at)
        total = [Float32(0)] * (PV_BLOCKS * self.columns // 2)
        for tile in cutlass.range(ptx.shuffle(tiles, 0), unroll=1):
            _wait_for(shared + self.p_ready_at, tile)
            if self.rose(shared, tile):
                factors = self.read_columns(shared + self.shrink_at, tile)
                total = transposed.columns_scaled(total, factors)
            total = self.pv(shared, warp, tile, total)
            _arrive_at(shared + self.empty_at + (tile & (STAGES - 1)) * 8)
        self.wait_for_cluster()
        sync.named_barrier_sync(FINISHED, 32 * (PV_WARPS + 1))
        shares = [memory.load(at, "f") for at in self.cells(shared + self.totals_at, 0, 8)]
        total, writes = transposed.columns_scaled(total, shares), Boolean(True)
        if const_expr(self.cluster > 1):
            writes = warp >> 2 == _rank()
            if ~writes:
                self.send_term(shared, total)
        if writes:
            if const_expr(self.cluster > 1):
                total = self.with_other_term(shared, total)
            if p.partial_out == 0:
                self.write_outputs(p, work, count, warp, total, True)
            else:
                self.write_outputs(p, work, count, warp, total, False)

    def send_term(self, shared: Int32, total: list[Float32]) -> None:
        """Over the other block's queries, which it finished with before it sent its LSEs."""
        for at in range(0, len(total), 4):
            words = map(ptx.bits, total[at:][:4])
            memory.send(_parcel(shared, at), shared + self.got_terms_at, _rank() ^ 1, *words)

    def with_other_term(self, shared: Int32, total: list[Float32]) -> list[Float32]:
        _receive(shared + self.got_terms_at, 512 * len(total), ptx.thread() & 127 == 0)
        parcels = [_parcel(shared, at) for at in range(0, len(total), 4)]
        return list(map(add, total, [x for at in parcels for x in memory.load_vector(at, "ffff")]))

    def pv(self, shared: Int32, warp: Int32, tile: Int32, total: list[Float32]) -> list[Float32]:
        """In product b, a warp's rows r and r + 8 are channels 64b + 16 warp + 2r and + 1."""
        half, keys, size = warp >> 2, 16 * self.steps, self.columns // 2
        first = self.tile_at(shared, tile) + ptx.lane() * PITCH + half * 256 + (warp & 3) * 16
        table = self.factors_of(shared, tile, 2 * half) + (ptx.lane() & 3) * 32
        weights, total = shared + self.p_at + (tile & 1) * self.p_bytes, wgmma.pin(total)
        blocks = [total[block * size :][:size] for block in range(PV_BLOCKS)]
        order = [
            (block, key)
            for pair in range(0, PV_BLOCKS, 2)
            for key in range(0, TILE, keys)
            for block in (pair, pair + 1)
        ]

        def words_of(block: int, key: int) -> list[Int32]:
            return _load_words(first + (64 * block + key * PITCH), keys, 32 * PITCH, transpose=True)

        def factors_of(block: int, key: int) -> list[Int32]:
            own = [block // 2 * FACTOR_BYTES + at // 2 for at in range(key, key + keys, 32)]
            return [word for at in own for word in memory.load_vector(table + at, "rrrr")]

        upcoming, factors = words_of(0, 0), factors_of(0, 0)
        for (block, key), later in zip(order, [*order[1:], None], strict=True):
            words = upcoming
            if later:
                upcoming = words_of(*later)
            fragments = [
                [e4m3.pair(words[i], b, b + 2, factors[i]) for i in (j, j + 1) for b in (0, 1)]
                for j in range(0, len(words), 2)
            ]
            if later and block % 2:
                factors = factors_of(*later)
            blocks[block] = _start_product(blocks[block], fragments, weights, 2 * key)
        return wgmma.wait([value for block in blocks for value in block])

    def write_outputs(
        self,
        p: Attend,
        work: WorkTile,
        count: Int32,
        warp: Int32,
        total: list[Float32],
        whole: bool,
    ) -> None:
        chunk = (warp >> 2) * (4 * PV_BLOCKS) + (warp & 3)
        for first in range(0, self.columns, 8):
            query = self.query_in(p, work, count, first + 2 * (ptx.lane() & 3))
            target = transposed.target_of(p, work, query, chunk, whole)
            for block in range(PV_BLOCKS):
                values = total[(block * self.columns + first) // 2 :][:4]
                transposed.store_chunk(p, query, target, 4 * block, values, whole)


def _rank() -> Int32:
    return Int32(cute.arch.block_idx()[0]) & 1


def _parcel(shared: Int32, entry: int) -> Int32:
    return shared + (ptx.thread() & 127) * 16 + entry * 512


def _receive(barrier: Int32, size: int, leader: Boolean) -> None:
    sync.warp()
    sync.arrive_expecting(barrier, size, when=leader)
    sync.wait(barrier, 0)


def _wait_for(barriers: Int32, tile: Int32) -> None:
    """At the barrier of the tile's stage. Tiles before the first count as done."""
    sync.wait(barriers + (tile & (STAGES - 1)) * 8, tile >> 2 & 1)


def _arrive_at(barrier: Int32) -> None:
    sync.warp()
    sync.arrive(barrier, when=ptx.lane() == 0)


def _keys(warp: Int32) -> list[Int32]:
    return [16 * (warp & 3) + 8 * half + (ptx.lane() >> 2) for half in range(2)]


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


def _load_words(first: Int32, depth: int, stride: int, transpose: bool = False) -> list[Int32]:
    """The codes for `depth` of a product's depth; `stride` bytes pass for every 32."""
    addresses = [first + i * stride for i in range(depth // 32)]
    return [word for at in addresses for word in memory.load_matrices(at, transpose=transpose)]


def _scales_of(tile: Int32, key: Int32) -> Int32:
    return tile + key * PITCH + FP8_SCALES_OFFSET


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

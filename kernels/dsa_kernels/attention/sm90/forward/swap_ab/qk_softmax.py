"""The two warpgroups that turn a tile's scores into P, and at the end write the LSEs."""

from operator import add, mul
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90.forward import block_union, epilogue, transposed
from dsa_kernels.attention.sm90.forward.swap_ab.layout import (
    FINISHED,
    PITCH,
    PV_WARPS,
    QK,
    QK_WARPS,
    STAGES,
    rank,
    receive,
    wait_for,
)
from dsa_kernels.attention.sm90.forward.swap_ab.qk import Qk, scales_of
from dsa_kernels.attention.sm90.forward.transposed import BOOST, REMAINDER, column_of
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile
from dsa_kernels.sm90 import memory, ptx, softmax, sync
from dsa_kernels.sm90.memory import ROW_BYTES, shared

RESCALE_MARGIN = 16.0  # a stale maximum is kept while probabilities stay below 2**16


class Softmax(NamedTuple):
    """For the columns that a thread holds. Sums cover its own keys alone."""

    maxima: list[Float32]
    sums: list[Float32]


class QkSoftmax(Qk):
    @cute.jit
    def qk_softmax(self, p: Attend, work: WorkTile, count: Int32, warp: Int32) -> None:
        """The warpgroups share the running maxima, so their softmaxes go in the tiles' order."""
        self.copy_queries(p, work, count, warp)
        held, tile = self.columns // 4, warp >> 2
        state = Softmax([Float32(ptx.NO_MAXIMUM)] * held, [Float32(0)] * held)
        tiles = self.tiles_known(work, tile)
        while tile < tiles:
            wait_for(shared(self.full_at), tile)
            scores = self.masked(warp, tile, self.qk(warp, tile))
            wait_for(shared(self.p_ready_at), tile - 1)
            if self.rose(tile - 1):
                state = self.followed(tile - 1, state)
            wait_for(shared(self.empty_at), tile - 2)
            rises = sync.named_barrier_any(1 + (warp >> 2), 128, _rises(p, scores, state.maxima))
            if rises:
                state = self.raised(p, warp, tile, scores, state)
            memory.store(shared(self.rose_at) + (tile & 1) * 4, Int32(rises))
            state = self.write_p(p, warp, tile, scores, state)
            tile += 2
            tiles = self.tiles_known(work, tile)
        self.write_shares(p, work, count, warp, state)

    @cute.jit
    def tiles_known(self, work: WorkTile, tile: Int32) -> Int32:
        """Waits for the union only if `tile` lies after its first list."""
        tiles = work.tiles
        if const_expr(self.queries > 1):
            if tile >= tiles:
                sync.wait(shared(self.united_at), 0)
                tiles = (block_union.size(shared(self.union_at)) + (TILE - 1)) >> 6
        return ptx.shuffle(tiles, 0)

    def followed(self, tile: Int32, state: Softmax) -> Softmax:
        sums = map(mul, state.sums, self.read_columns(shared(self.shrink_at), tile))
        return Softmax(self.read_columns(shared(self.maxima_at), 0), list(sums))

    def raised(
        self, p: Attend, warp: Int32, tile: Int32, scores: list[Float32], state: Softmax
    ) -> Softmax:
        cells = self.cells(shared(self.cells_at), warp >> 2, 16)
        for held, cell in enumerate(cells):
            top = ptx.largest([s for i, s in enumerate(scores) if column_of(i) == held])
            top = ptx.across_lanes(ptx.fmax, top * p.scale_log2, (4, 8, 16))
            memory.store(cell + (warp & 3) * 4, ptx.fmax(top, state.maxima[held]))
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        maxima = [ptx.largest(memory.load_vector(cell, "ffff")) for cell in cells]
        factors = [ptx.exp2(old - new) for old, new in zip(state.maxima, maxima, strict=True)]
        for table, part, values in (self.shrink_at, tile, factors), (self.maxima_at, 0, maxima):
            for cell, value in zip(self.cells(shared(table), part, 4), values, strict=True):
                memory.store(cell, value, when=ptx.thread() & 127 < 4)
        return Softmax(maxima, list(map(mul, state.sums, factors)))

    def write_p(
        self, p: Attend, warp: Int32, tile: Int32, scores: list[Float32], state: Softmax
    ) -> Softmax:
        """Store the probabilities, and the values' factors."""
        lane, sums = ptx.lane(), list(state.sums)
        key, group = 16 * (warp & 3) + 2 * (lane >> 2), lane & 3
        scales = scales_of(self.tile_at(tile), key) + group * 4
        factors = [_finite(memory.load(scales + i * PITCH, "f") * BOOST) for i in range(2)]
        table = self.factors_of(tile, group)
        memory.store(transposed.factor_at(table, key), ptx.pack_bf16(*factors))

        weights = [ptx.exp2(logit) for logit in _logits(p, scores, state.maxima)]
        for index, weight in enumerate(weights):
            sums[column_of(index)] += weight
        pairs = ptx.pack_pairs(weights)
        target = shared(self.p_at) + (tile & 1) * self.p_bytes
        target += memory.swizzled((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
        for first in range(0, len(pairs), 4):  # 8 columns fill half of a store
            four = (pairs + pairs)[first:][:4]
            memory.store_matrices(target + first * 4 * ROW_BYTES, four, transpose=True)
        sync.fence_proxy_async()
        sync.arrive_as_warp(shared(self.p_ready_at) + (tile & (STAGES - 1)) * 8)
        return Softmax(state.maxima, sums)

    @cute.jit
    def write_shares(
        self, p: Attend, work: WorkTile, count: Int32, warp: Int32, state: Softmax
    ) -> None:
        """Write the LSEs, and leave each column's normalising factor, while the last PV runs."""
        group, column = warp >> 2, ptx.lane() & (self.columns - 1)
        sums = [ptx.across_lanes(add, value, (4, 8, 16)) for value in state.sums]
        sync.named_barrier_sync(1 + group, 128)
        cells = self.cells(shared(self.cells_at), group, 16)
        totals = self.cells(shared(self.totals_at), 0, 8)
        for held in range_constexpr(len(sums)):
            memory.store(cells[held] + (warp & 3) * 4, sums[held])
            memory.store(totals[held] + group * 4, state.maxima[held])
        sync.named_barrier_sync(QK, 32 * QK_WARPS)
        self.wait_for_cluster()
        if warp == 0:
            self.finish_rows(p, work, count, column)
            sync.named_barrier_arrive(FINISHED, 32 * (PV_WARPS + 1))

    def finish_rows(self, p: Attend, work: WorkTile, count: Int32, column: Int32) -> None:
        maxima = memory.load_vector(shared(self.totals_at) + column * 8, "ff")
        cells = [shared(self.cells_at) + (i * self.columns + column) * 16 for i in range(2)]
        sums, maximum = [sum(memory.load_vector(at, "ffff")) for at in cells], ptx.fmax(*maxima)
        total = sum(x * ptx.exp2(own - maximum) for x, own in zip(sums, maxima, strict=True))
        writes, weight = ptx.lane() < self.columns, Float32(1)
        if self.cluster > 1:
            at, barrier = shared(self.other_lses_at) + column * 4, shared(self.got_lses_at)
            lse = maximum + ptx.log2(total)
            memory.send(at, barrier, rank() ^ 1, ptx.bits(lse), when=writes)
            receive(barrier, 4 * self.columns, ptx.lane() == 0)
            lses, terms = [lse, memory.load(at, "f")], [[softmax.normaliser(total)], [Float32(0)]]
            maximum, total, (weight,) = softmax.combine(lses, terms)
            writes &= rank() == 0
        query = self.query_in(p, work, count, column)
        share = epilogue.finish_row(p, work, query, maximum, total, writes)
        sync.warp()
        memory.store(shared(self.totals_at) + column * 8, share * weight * REMAINDER)


def _finite(factor: Float32) -> Float32:
    """A row with such a scale has already spoiled the scores of the queries that see it."""
    return ptx.fmax(ptx.fmin(factor, 2.0**127), -(2.0**127))


def _logits(p: Attend, scores: list[Float32], maxima: list[Float32]) -> list[Float32]:
    return [ptx.fma(s, p.scale_log2, -maxima[column_of(i)]) for i, s in enumerate(scores)]


def _rises(p: Attend, scores: list[Float32], maxima: list[Float32]) -> Boolean:
    return ptx.largest(_logits(p, scores, maxima)) > RESCALE_MARGIN

"""Neighbouring queries against the union of their lists, with a mask for each query.

Alone, a query of 8 KV heads gathers 8 MB, which costs what dense attention over 50K keys does. With
four heads to a KV head, 32 neighbours fill 128 rows and together list about three times the keys of
one, so they gather a tenth as much and the tensor cores become the limit: 2,048 cycles for a tile
of 128 keys of width 128.

The schedule is FlashAttention-3's. A producer warpgroup gathers keys and values with `cp.async`, or
dequantises them through its registers. Each of two consumers takes the softmax of one tile while
its PV product of the tile before runs, and they take turns on the tensor cores, which
is worth 8%.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.gqa.sm90 import lists, tiles
from dsa_kernels.gqa.sm90.parameters import QUERY_ROWS, Attend, Prefill, Unions
from dsa_kernels.gqa.sm90.tiles import SHARED, Barriers, Work
from dsa_kernels.sm90 import e4m3, memory, pipeline, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import shared
from dsa_kernels.sm90.pipeline import PipelineState

QUERIES_READY, TURN = 2, 4  # named barriers, one for each consumer


class Kernel:
    threads = tiles.THREADS

    def __init__(self, width: int, fp8: bool) -> None:
        self.width, self.fp8 = width, fp8
        self.keys = 64 if width == 256 else 128  # in a tile
        self.stages = {64: 4, 128: 3, 256: 2}[width]
        self.producer_registers = 56 if width == 256 else 88
        self.tile_bytes = self.keys * 2 * width
        self.tiles_at = QUERY_ROWS * 2 * width
        self.barriers_at = self.tiles_at + 2 * self.stages * self.tile_bytes
        self.flag_at = self.barriers_at + 2 * self.stages * 16
        self.shared_bytes = self.flag_at + 4

    @cute.kernel
    def run(self, parameters: Prefill) -> None:
        (p, unions), warp = parameters, ptx.warp()
        Barriers(shared(self.barriers_at)).initialise(2 * self.stages, 128)
        memory.store(shared(self.flag_at), 0, when=ptx.thread() == 0)
        sync.block()
        sync.griddepcontrol_wait()
        if warp < 4:
            sync.set_registers(self.producer_registers, grow=False)
            self.produce(p, unions)
        else:
            sync.set_registers((504 - self.producer_registers) // 2, grow=True)
            self.consume(p, unions, warp - 4)

    def barriers(self, values: bool) -> Barriers:
        return Barriers(shared(self.barriers_at) + values * self.stages * 16)

    def tile(self, state: PipelineState, values: bool) -> Int32:
        return shared(self.tiles_at) + (2 * state.stage + int(values)) * self.tile_bytes

    @cute.jit
    def produce(self, p: Attend, unions: Unions) -> None:
        work, state = tiles.find_work(p, unions), pipeline.start()
        only, stop = Int32(SHARED), Int32(0)
        while only < stop:
            for first in cutlass.range(0, work.size, self.keys, unroll=1):
                rows = tiles.produced_rows(unions, work, first, self.keys, only)
                self.load(p, work, state, rows, False)
                self.load(p, work, state, rows, True)
                state = pipeline.advance(state, self.stages)
            only, stop = only + 1, self.passes(unions)

    def passes(self, unions: Unions) -> Int32:
        return ptx.choose(tiles.is_flagged(shared(self.flag_at)), unions.queries, 0)

    def load(
        self, p: Attend, work: Work, state: PipelineState, rows: list[Int32], values: bool
    ) -> None:
        base, lines = p.cache.v if values else p.cache.k, self.width // 64
        barriers = self.barriers(values)
        chunks = tiles.produced_chunks(self.tile(state, values), self.keys, lines, values)
        if not self.fp8:
            barriers.producer_acquire(state)
            tiles.gather(p, work, base, wgmma.pin(rows), chunks)
            sync.arrive_after_copies(barriers.full(state))
            return
        rows = wgmma.pin(rows)
        codes = [
            memory.load_vector(source + 64 * line, "rr", when=row >= 0)
            for row, source in zip(rows, tiles.row_sources(p, work, base, rows, 8), strict=True)
            for line in range(lines)
        ]
        barriers.producer_acquire(state)
        for target, (low, high) in zip((t for row in chunks for t in row), codes, strict=True):
            memory.store(target, *e4m3.dequantise(low), *e4m3.dequantise(high))
        sync.fence_proxy_async()
        sync.arrive(barriers.full(state))

    @cute.jit
    def consume(self, p: Attend, unions: Unions, warp: Int32) -> None:
        work, state = tiles.find_work(p, unions), pipeline.start()
        queries = self.load_queries(p, unions, work, warp)
        sync.named_barrier_arrive(TURN, 256, when=warp >= 4)
        only, stop = Int32(SHARED), Int32(0)
        while only < stop:
            state, rows, total = self.attend(p, unions, work, warp, queries, state)
            tiles.flag_unless_finite(shared(self.flag_at), total)
            self.epilogue(p, unions, work, warp, only, rows, total)
            only, stop = only + 1, self.passes(unions)

    def load_queries(self, p: Attend, unions: Unions, work: Work, warp: Int32) -> Int32:
        for index in tiles.copied_rows(warp):
            row = tiles.query_row(p, unions, work, index)
            tiles.copy_query_row(shared(), index, p.q.at(row.token, row.head), self.width, row.real)
        memory.finish_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(QUERIES_READY + (warp >> 2), 128)
        return shared((warp >> 2) * (64 * 2 * self.width))

    @cute.jit
    def attend(
        self,
        p: Attend,
        unions: Unions,
        work: Work,
        warp: Int32,
        queries: Int32,
        state: PipelineState,
    ) -> tuple[PipelineState, softmax.State, list[Float32]]:
        own = tiles.accumulator_rows(p, unions, work, warp)
        columns = tiles.mask_columns(own, [row.real for row in own])
        masks = tiles.read_masks(unions, work, columns, Int32(0), self.keys)
        scale_log2, _ = lists.scales_of(p, work.kv_head, self.fp8)
        scores = wgmma.wait(self.start_qk(state, queries))
        self.barriers(False).consumer_release(state)
        rows, weights, _ = softmax.update(softmax.start(), tiles.masked(scores, masks), scale_log2)
        probabilities, total = ptx.pack_pairs(weights), [Float32(0)] * (self.width // 2)
        for first in cutlass.range(self.keys, work.size, self.keys, unroll=1):
            masks = tiles.read_masks(unions, work, columns, first, self.keys)
            previous, state = state, pipeline.advance(state, self.stages)
            sync.named_barrier_sync(TURN + (warp >> 2), 256)
            scores = self.start_qk(state, queries)
            total = self.start_pv(previous, total, probabilities)
            sync.named_barrier_arrive(TURN + 1 - (warp >> 2), 256)
            scores = wgmma.wait(scores, 1)
            self.barriers(False).consumer_release(state)
            rows, weights, factors = softmax.update(rows, tiles.masked(scores, masks), scale_log2)
            weights = wgmma.pin(weights)
            total = wgmma.wait(total)
            self.barriers(True).consumer_release(previous)
            probabilities = ptx.pack_pairs(wgmma.pin(weights))
            total = wgmma.rows_scaled(total, factors)
        total = wgmma.wait(self.start_pv(state, total, probabilities))
        self.barriers(True).consumer_release(state)
        return pipeline.advance(state, self.stages), rows, total

    def start_qk(self, state: PipelineState, queries: Int32) -> list[Float32]:
        self.barriers(False).consumer_wait(state)
        wgmma.begin()
        scores = tiles.start_scores(queries, self.tile(state, False), self.keys, self.width)
        wgmma.commit()
        return scores

    def start_pv(
        self, state: PipelineState, total: list[Float32], weights: list[Int32]
    ) -> list[Float32]:
        self.barriers(True).consumer_wait(state)
        total, weights = wgmma.pin(total), wgmma.pin(weights)
        return tiles.start_row_product(total, weights, self.tile(state, True), self.width)

    def epilogue(
        self,
        p: Attend,
        unions: Unions,
        work: Work,
        warp: Int32,
        only: Int32,
        rows: softmax.State,
        total: list[Float32],
    ) -> None:
        factors, lses = softmax.finish(rows)
        _, v_scale = lists.scales_of(p, work.kv_head, self.fp8)
        total = wgmma.rows_scaled(total, [factor * v_scale for factor in factors])
        for half, row in enumerate(tiles.accumulator_rows(p, unions, work, warp)):
            flat, wanted = row.flat(p), row.counts(only)
            tiles.store_row(p.out + flat * (2 * self.width), wgmma.row_of(total, half), wanted)
            leads = ptx.lane() & 3 == 0
            memory.store(p.lse + flat * Int64(4), lses[half] * ptx.LN_2, when=wanted & leads)

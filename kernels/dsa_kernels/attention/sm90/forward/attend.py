"""Sparse attention for one query's block of 64 heads, or for one split of its keys.

A key costs 34 tensor-core cycles per block of heads. With the queries in shared memory the
operand traffic would cost 37, and only two tiles would fit beside them. So the latent queries
live in the registers of one warpgroup, which cuts the traffic to 30 cycles and frees a third tile:

- the QK-softmax warpgroup computes S = QK^T and the online softmax. It writes P over the tile's
  spent RoPE block;
- two PV warpgroups each accumulate 256 output channels. They have little else to issue, so they
  are also the producer: they gather the tiles, and dequantise one while their GEMM runs.

A tile's P is released only after the next tile's QK is queued, so PV fills the tensor cores during
the softmax. BF16 prefill keeps them busy for three quarters of the time; with FP8 rows the
producer's copying and dequantising is the limit.

The variants with a `window` are DeepSeek-V4's. Their FP8 rows are planar.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90 import gather, lists, rows
from dsa_kernels.attention.sm90.forward import epilogue, online_softmax
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES, Source
from dsa_kernels.attention.sm90.lists import slot_of
from dsa_kernels.attention.sm90.parameters import HEAD_GROUP, SCORE_BYTES, TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, current_work, query_of, settled
from dsa_kernels.sm90 import memory, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared
from dsa_kernels.sm90.pipeline import PipelineState, advance

STAGES = 3
QUERY_TILE = (STAGES - 1) * TILE_BYTES  # the queries pass through the last stage
QUERY_ROPE = STAGES * TILE_BYTES
QUERY_TAIL = QUERY_ROPE + BLOCK_BYTES  # the last 16 latent channels, for want of four registers
ROW_SCALES = QUERY_TAIL + TILE * wgmma.STEP_BYTES  # a float for each row of each stage
FINAL_SCALES = QUERY_ROPE
MASKS = ROW_SCALES + STAGES * TILE * 4  # a byte for each key of each stage
TILE_READY = MASKS + STAGES * TILE
P_READY = TILE_READY + STAGES * 8
QK_SOFTMAX, PV, QUERIES_READ, FINISHED = 1, 2, 3, 4  # named barriers


class Kernel:
    threads = 384
    shared_bytes = P_READY + STAGES * 8

    def __init__(self, fp8: bool, rope: bool, queries: int, window: bool, scores: bool) -> None:
        self.fp8, self.rope, self.queries, self.window = fp8, rope, queries, window
        self.planar, self.lookup = fp8 and window, lists.Lookup(queries, window)
        self.stores_scores = scores  # for split_channels.py
        self.lead = 12 if fp8 else 20  # steps of the next product still to run at the release

    @cute.kernel
    def run(self, p: Attend) -> None:
        arrivals = 8 if const_expr(self.fp8) else 8 + 256
        sync.initialise_each(shared(TILE_READY), STAGES, arrivals=arrivals)
        sync.initialise_each(shared(P_READY), STAGES, arrivals=1)
        sync.block()
        sync.griddepcontrol_wait()
        warp = ptx.warp()
        if warp < 4:
            sync.set_registers(184, grow=True)
            self.qk_softmax(p, warp)
        else:
            sync.set_registers(160, grow=False)
            self.produce_and_pv(p, warp - 4)

    @cute.jit
    def qk_softmax(self, p: Attend, warp: Int32) -> None:
        work = current_work(p, self.queries, window=self.window)
        q = self.load_queries(p, work, warp)
        work, leader = settled(work), ptx.thread() == 0
        maxima, sums = [Float32(ptx.NO_MAXIMUM)] * 2, [Float32(0)] * 2
        stage, parity, previous = Int32(0), Int32(0), Int32(0)
        for tile in cutlass.range(work.tiles, unroll=1):
            sync.wait(shared(TILE_READY) + stage * 8, parity)
            scores = self.start_qk(q, shared(stage * TILE_BYTES))
            seen = lists.read_mask(shared(MASKS) + stage * TILE, warp, self.queries)
            complete = ptx.ballot(seen != lists.ALL_SEEN) == 0
            sync.fence_proxy_async()
            wgmma.wait_for_groups(1)
            sync.named_barrier_sync(QK_SOFTMAX, 128)  # every warp has read the RoPE block
            sync.arrive(shared(P_READY) + previous * 8, when=leader & (tile > 0))
            scores = wgmma.wait(scores)
            if const_expr(self.queries > 1):
                scores = lists.masked(scores, seen, self.queries)
            else:
                if ~complete:
                    scores = lists.masked(scores, seen, 1)
            if const_expr(self.stores_scores):
                _store_scores(p, warp, tile, scores)
            maxima, sums, row_scales = _raise_maxima(p, scores, maxima, sums)
            _store_scales(shared(ROW_SCALES) + stage * (TILE * 4), warp, row_scales)
            sums = _write_p(p, scores, maxima, sums, shared(stage * TILE_BYTES), warp)
            previous = stage
            stage, parity = advance(PipelineState(stage, parity), STAGES)
        sync.fence_proxy_async()
        sync.named_barrier_sync(QK_SOFTMAX, 128)
        sync.arrive(shared(P_READY) + previous * 8, when=leader & (work.tiles > 0))
        shares = epilogue.write_lse(p, work, self.queries, warp, maxima, sums)
        _store_scales(shared(FINAL_SCALES), warp, shares)
        sync.named_barrier_arrive(FINISHED, self.threads)
        self.prefetch_successor(p)

    def load_queries(self, p: Attend, work: WorkTile, warp: Int32) -> list[list[Int32]]:
        """The warp's 16 rows of latent queries, as matrix fragments."""
        lane = ptx.lane()
        for part in range(4):
            row = 16 * warp + 4 * part + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target = shared(memory.swizzled(row, lane & 7))
            source = p.q_latent.at(token, head)
            memory.copy_row(target + QUERY_TILE, source + column, size, LATENT_BLOCKS)
            tail = shared(QUERY_TAIL) + ((lane & 1) * TILE + row) * 16
            last = source + column + (LATENT_BLOCKS - 1) * ROW_BYTES
            memory.copy_or_clear_chunk(tail, last, size, when=lane & 7 >= 6)
            if self.rope:
                memory.copy_row(target + QUERY_ROPE, p.q_rope.at(token, head) + column, size, 1)
        memory.finish_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(QK_SOFTMAX, 128)
        first = shared(QUERY_TILE) + memory.swizzled(16 * warp + (lane & 15), lane >> 4)
        fragments = [
            memory.load_matrices((first ^ (step % 4 << 5)) + step // 4 * BLOCK_BYTES)
            for step in range(4 * LATENT_BLOCKS - 1)
        ]
        sync.named_barrier_arrive(QUERIES_READ, self.threads)
        return fragments

    def start_qk(self, q: list[list[Int32]], tile: Int32) -> list[Float32]:
        wgmma.begin()
        tail = wgmma.descriptor(tile, ROPE_BLOCK - BLOCK_BYTES + 3 * wgmma.STEP_BYTES)
        scores = wgmma.multiply(TILE, wgmma.narrow_descriptor(shared(QUERY_TAIL)), tail)
        for step in range(4 * self.rope):
            offset = step * wgmma.STEP_BYTES
            a = wgmma.descriptor(shared(), QUERY_ROPE + offset)
            scores = wgmma.multiply(scores, a, wgmma.descriptor(tile, ROPE_BLOCK + offset))
        for step, fragment in enumerate(q):
            if step == len(q) - self.lead:
                wgmma.commit()
            offset = wgmma.step_offset(step)
            scores = wgmma.multiply(scores, fragment, wgmma.descriptor(tile, offset))
        wgmma.commit()
        return scores

    def prefetch_successor(self, p: Attend) -> None:
        """Fetch into L2 the queries of a block that starts about when this one ends."""
        work = current_work(p, self.queries, ahead=p.multiprocessors)
        thread = ptx.thread()
        token, head, real = query_of(p, work, self.queries, thread >> 1)
        source = p.q_latent.at(token, head)
        for line in range(4):
            memory.prefetch(source + Int64((thread & 1) * 512) + line * 128, when=real)
        if self.rope:
            memory.prefetch(p.q_rope.at(token, head), when=real)
        listed = (work.token < p.tokens) & (thread < 32) & (thread * 32 < p.slots)
        memory.prefetch(p.indices.at(work.list) + Int64(thread * 128), when=listed)

    @cute.jit
    def produce_and_pv(self, p: Attend, warp: Int32) -> None:
        work = current_work(p, self.queries, window=self.window)
        request = rows.table_row(p, work.token, self.window)
        # Indices run two tiles ahead of the copies and pages one, so no lookup is waited for.
        slots = [slot_of(work, warp, tile) for tile in range(STAGES + 2)]
        entries = [self.lookup.entry(p, work, slot) for slot in slots]
        located = [
            self.lookup.row(p, work, slots[t], entries[t], request) for t in range(STAGES + 1)
        ]
        work = settled(work)
        for tile in range_constexpr(STAGES):
            if const_expr(tile == STAGES - 1):
                self.finish_tile(work, warp, 0, 0, 1)
                sync.named_barrier_sync(QUERIES_READ, self.threads)
            opening = self.lookup.source(p, located[tile])
            self.start_tile(p, work, warp, opening, tile, tile)
        self.finish_tile(work, warp, 1, 1, 1)

        row, entry = located[STAGES], entries[STAGES + 1]
        acc_o = [Float32(0)] * 128
        stage, parity = Int32(0), Int32(0)
        for index in cutlass.range(work.tiles, unroll=1):
            sync.wait(shared(P_READY) + stage * 8, parity)
            row_scales = _load_scales(shared(ROW_SCALES) + stage * (TILE * 4), warp)
            if ptx.ballot((row_scales[0] != 1.0) | (row_scales[1] != 1.0)) != 0:
                acc_o = wgmma.rows_scaled(acc_o, row_scales)
            acc_o = _start_pv(acc_o, shared(stage * TILE_BYTES), warp >> 2)
            before = ptx.choose(stage == 0, STAGES - 1, stage - 1)
            source = self.lookup.source(p, row)
            row = self.lookup.row(p, work, slot_of(work, warp, index + STAGES + 1), entry, request)
            entry = self.lookup.entry(p, work, slot_of(work, warp, index + STAGES + 2))
            self.finish_tile(work, warp, index + STAGES - 1, before, 0)
            acc_o = wgmma.wait(acc_o)
            sync.named_barrier_sync(PV, 256)
            self.start_tile(p, work, warp, source, index + STAGES, stage)
            stage, parity = advance(PipelineState(stage, parity), STAGES)
        sync.named_barrier_sync(FINISHED, self.threads)
        shares = _load_scales(shared(FINAL_SCALES), warp)
        epilogue.write_output(p, work, self.queries, shared(), warp, acc_o, shares)

    @cute.jit
    def start_tile(
        self, p: Attend, work: WorkTile, warp: Int32, source: Source, tile: Int32, stage: Int32
    ) -> None:
        if tile < work.tiles:
            lists.store_mask(shared(MASKS) + stage * TILE, warp, source.seen)
            target = shared(stage * TILE_BYTES)
            gather.copy_rows(
                source, target, warp, p.kv_policy, fp8=self.fp8, rope=self.rope, planar=self.planar
            )
            if const_expr(not self.fp8):
                sync.arrive_after_copies(shared(TILE_READY) + stage * 8)
                sync.arrive_as_warp(shared(TILE_READY) + stage * 8)
        if const_expr(self.fp8):
            memory.commit_copies()

    @cute.jit
    def finish_tile(
        self, work: WorkTile, warp: Int32, tile: Int32, stage: Int32, later: cutlass.Constexpr
    ) -> None:
        """Dequantise a tile, after which `later` others have been started."""
        if const_expr(self.fp8):
            if tile < work.tiles:
                memory.wait_for_copies(later)
                gather.dequantise_rows(shared(stage * TILE_BYTES), warp, self.planar)
                sync.fence_proxy_async()
                sync.arrive_as_warp(shared(TILE_READY) + stage * 8)


def _store_scores(p: Attend, warp: Int32, tile: Int32, scores: list[Float32]) -> None:
    block, split = ptx.block_index(), ptx.block_index(1)
    first = ((4 * block + warp) * ptx.grid_size(1) + split) * p.split_tiles
    target = p.scores + Int64((first + tile) * SCORE_BYTES + ptx.lane() * 16)
    for at in range(0, len(scores), 4):
        memory.store(target + at * 128, *scores[at:][:4], when=warp * HEAD_GROUP < p.heads)


@cute.jit
def _raise_maxima(
    p: Attend, scores: list[Float32], maxima: list[Float32], sums: list[Float32]
) -> tuple[list[Float32], list[Float32], list[Float32]]:
    """The new maxima and sums, and the factors by which earlier sums shrink. Mostly ones."""
    tops, row_scales = online_softmax.own_tops(scores, p.scale_log2), [Float32(1), Float32(1)]
    limits = [maximum + online_softmax.RESCALE_MARGIN for maximum in maxima]
    rises = (tops[0] > limits[0]) | (tops[1] > limits[1])
    if ptx.ballot(rises) != 0:
        new = [online_softmax.raised(maxima[h], softmax.row_top(tops[h])) for h in range(2)]
        row_scales = [ptx.exp2(maxima[half] - new[half]) for half in range(2)]
        maxima, sums = new, [ptx.multiply(sums[half], row_scales[half]) for half in range(2)]
    return maxima, sums, row_scales


def _write_p(
    p: Attend,
    scores: list[Float32],
    maxima: list[Float32],
    sums: list[Float32],
    tile: Int32,
    warp: Int32,
) -> list[Float32]:
    """Returns the new sums."""
    lane = ptx.lane()
    target = tile + memory.swizzled(16 * warp + (lane & 15), lane >> 4)

    def store(step: int, fragment: list[Int32]) -> None:
        memory.store_matrices((target ^ (step << 5)) + ROPE_BLOCK, fragment)

    added = online_softmax.probabilities(scores, p.scale_log2, maxima, store)
    return [sums[half] + added[half] for half in range(2)]


def _own_scales(table: Int32, warp: Int32) -> Int32:
    return table + (warp & 3) * 64 + (ptx.lane() >> 2) * 8


def _store_scales(table: Int32, warp: Int32, row_scales: Sequence[Float32]) -> None:
    memory.store(_own_scales(table, warp), *row_scales, when=ptx.lane() & 3 == 0)


def _load_scales(table: Int32, warp: Int32) -> list[Float32]:
    return memory.load_vector(_own_scales(table, warp), "ff")


def _start_pv(acc_o: list[Float32], tile: Int32, half: Int32) -> list[Float32]:
    """Offsetting the addresses, not the descriptors, is 0.4% faster with an index union."""
    values = tile + half * (4 * BLOCK_BYTES)
    of_p = (wgmma.descriptor(tile + (ROPE_BLOCK + 32 * i)) for i in range(4))
    of_v = (wgmma.descriptor(values + 16 * i * ROW_BYTES) for i in range(4))
    steps = zip(of_p, of_v, strict=True)
    return wgmma.start(wgmma.pin(acc_o), steps, transpose_b=True)

"""The gradients for a block of neighbouring queries, over the union of their lists.

A tile of 64 keys of width 128 costs 2,560 tensor-core cycles, and adding its 64 KiB of dK and dV to
global memory costs about twice that, which is the limit. So both consumers' 128 rows are summed on
the tensor cores before any atomic. Each consumer computes P, dS and dQ for its own 64 rows. They
then trade P and dS through shared memory, and one takes the dV product and the other dK.
"""

from operator import add

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels.gqa.sm90 import tiles
from dsa_kernels.gqa.sm90.parameters import QUERY_ROWS, Backward
from dsa_kernels.gqa.sm90.tiles import SHARED, Barriers, QueryRow, Work
from dsa_kernels.sm90 import memory, pipeline, ptx, scatter, softmax, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, shared
from dsa_kernels.sm90.pipeline import PipelineState

KEYS = 64
CONSUMERS = 2  # a named barrier


class Kernel:
    threads = tiles.THREADS

    def __init__(self, width: int, fixed: bool) -> None:
        self.width, self.fixed, self.lines = width, fixed, width // 64
        self.stages = 1 if width == 256 else 3
        self.tile_bytes = KEYS * 2 * width  # also of one consumer's queries
        # dO meets P and Q meets dS, so each consumer finds its operands at one offset.
        self.q_at = QUERY_ROWS * 2 * width
        self.p_at = 2 * self.q_at
        self.ds_at = self.p_at + 2 * BLOCK_BYTES
        self.tiles_at = self.ds_at + 2 * BLOCK_BYTES
        self.barriers_at = self.tiles_at + 2 * self.stages * self.tile_bytes
        self.flags_at = self.barriers_at + self.stages * 16  # for the inputs, then for dQ
        self.shared_bytes = self.flags_at + 8

    @cute.kernel
    def run(self, b: Backward) -> None:
        warp = ptx.warp()
        Barriers(shared(self.barriers_at)).initialise(self.stages, 128)
        memory.store(shared(self.flags_at), 0, 0, when=ptx.thread() == 0)
        sync.block()
        sync.griddepcontrol_wait()
        if warp < 4:
            sync.set_registers(40, grow=False)
            self.produce(b)
        else:
            sync.set_registers(232, grow=True)
            self.consume(b, warp - 4)

    def passes(self, b: Backward, spoilt: Boolean) -> Int32:
        flagged = tiles.is_flagged(shared(self.flags_at) + 4)
        return ptx.choose(spoilt | flagged, b.unions.queries, 0)

    def tile(self, state: PipelineState, values: bool) -> Int32:
        return shared(self.tiles_at) + (2 * state.stage + int(values)) * self.tile_bytes

    @cute.jit
    def produce(self, b: Backward) -> None:
        work, state = tiles.find_work(b.call, b.unions), pipeline.start()
        spoilt = tiles.is_flagged(shared(self.flags_at))
        only, stop = ptx.choose(spoilt, 0, SHARED), Int32(1)
        while only < stop:
            for first in cutlass.range(0, work.size, KEYS, unroll=1):
                self.load(b, work, state, first, only)
                state = pipeline.advance(state, self.stages)
            only, stop = only + 1, self.passes(b, spoilt)

    def load(
        self, b: Backward, work: Work, state: PipelineState, first: Int32, only: Int32
    ) -> None:
        rows = tiles.produced_rows(b.unions, work, first, KEYS, only)
        barriers = Barriers(shared(self.barriers_at))
        barriers.producer_acquire(state)
        for values, base in enumerate((b.call.cache.k, b.call.cache.v)):
            tile = self.tile(state, bool(values))
            tiles.gather(
                b.call, work, base, rows, tiles.produced_chunks(tile, KEYS, self.lines, False)
            )
        sync.arrive_after_copies(barriers.full(state))

    @cute.jit
    def consume(self, b: Backward, warp: Int32) -> None:
        """Atomics cannot be undone, so inputs that are not finite rule the shared pass out first.

        An infinite key with a logit of -inf still spoils its neighbours' dQ, so they redo that.
        """
        work, state = tiles.find_work(b.call, b.unions), pipeline.start()
        lses, deltas = self.preprocess(b, work, warp)
        tiles.flag_unless_finite(shared(self.flags_at), lses + deltas)
        spoilt = tiles.is_flagged(shared(self.flags_at))
        only, stop = ptx.choose(spoilt, 0, SHARED), Int32(1)
        while only < stop:
            self.load_queries(b, work, warp, only)
            own = tiles.accumulator_rows(b.call, b.unions, work, warp)
            counts = [row.counts(only) for row in own]
            columns = tiles.mask_columns(own, counts)
            terms = [[ptx.choose(counts[h], x[h], 0.0) for h in (0, 1)] for x in (lses, deltas)]
            dq = [Float32(0)] * (self.width // 2)
            for first in cutlass.range(0, work.size, KEYS, unroll=1):
                masks = tiles.read_masks(b.unions, work, columns, first, KEYS)
                dq = self.add_to_dq(b, warp, state, masks, terms, dq)
                if spoilt | (only == SHARED):
                    self.add_to_dkv(b, work, warp, first, only)
                state = pipeline.advance(state, self.stages)
            tiles.flag_unless_finite(shared(self.flags_at) + 4, dq)
            self.store_dq(b, work, warp, only, dq)
            only, stop = only + 1, self.passes(b, spoilt)

    def preprocess(
        self, b: Backward, work: Work, warp: Int32
    ) -> tuple[list[Float32], list[Float32]]:
        """Each row's base-2 LSE, and scale (dO . O - dLSE). Both are 0 for a row without keys."""
        p, lses, deltas = b.call, [], []
        for row in tiles.accumulator_rows(p, b.unions, work, warp):
            flat, lse = row.flat(p), _lse_of(b, row)
            live, delta = ~(lse == -ptx.INF), Float32(0)
            first = flat * (2 * self.width) + Int64((ptx.lane() & 3) * 16)
            for at in range(0, 2 * self.width, 64):
                outs, grads = (
                    memory.load_vector(x + first + at, "rrrr", when=live) for x in (p.out, b.dout)
                )
                delta = ptx.add_products(delta, outs, grads)
            dlse = memory.load(b.dlse + flat * 4, "f", when=live)
            lses.append(ptx.choose(live, lse * ptx.LOG2_E, 0.0))
            deltas.append((ptx.across_lanes(add, delta, ptx.QUAD) - dlse) * b.scale)
        return lses, deltas

    def load_queries(self, b: Backward, work: Work, warp: Int32, only: Int32) -> None:
        p = b.call
        for index in tiles.copied_rows(ptx.pinned(warp)):
            row = tiles.query_row(p, b.unions, work, index)
            wanted = row.counts(only) & ~(_lse_of(b, row) == -ptx.INF)
            upstream = b.dout + row.flat(p) * (2 * self.width)
            for at, source in ((0, upstream), (self.q_at, p.q.at(row.token, row.head))):
                tiles.copy_query_row(shared(at), index, source, self.width, wanted)
        memory.finish_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(CONSUMERS, 256)

    def add_to_dq(
        self,
        b: Backward,
        warp: Int32,
        state: PipelineState,
        masks: list[Int32],
        terms: list[list[Float32]],
        dq: list[Float32],
    ) -> list[Float32]:
        """Also leaves both consumers' P and dS in shared memory."""
        (lses, deltas), barriers = terms, Barriers(shared(self.barriers_at))
        own = shared((warp >> 2) * self.tile_bytes)
        keys, values = self.tile(state, False), self.tile(state, True)
        barriers.consumer_wait(state)
        wgmma.begin()
        scores = tiles.start_scores(own + self.q_at, keys, KEYS, self.width)
        wgmma.commit()
        dots = tiles.start_scores(own, values, KEYS, self.width)
        wgmma.commit()
        scores = tiles.masked(wgmma.wait(scores, 1), masks)
        weights = softmax.exponentials(scores, b.call.scale_log2, lses)
        dots = wgmma.wait(dots)
        slopes = [ptx.fma(d, b.scale, -deltas[i >> 1 & 1]) for i, d in enumerate(dots)]
        # dP may overflow at a neighbour's key, where P = 0.
        ds = [ptx.choose(w == 0.0, w, w * x) for w, x in zip(weights, slopes, strict=True)]
        blocks = {self.p_at: ptx.pack_pairs(weights), self.ds_at: ptx.pack_pairs(ds)}
        blocks = {at: wgmma.pin(words) for at, words in blocks.items()}
        sync.named_barrier_sync(CONSUMERS, 256)  # the last tile's are spent
        for at, words in blocks.items():
            wgmma.store_fragments(shared(at) + (warp >> 2) * BLOCK_BYTES, warp, words)
        dq = tiles.start_row_product(wgmma.pin(dq), blocks[self.ds_at], keys, self.width)
        sync.fence_proxy_async()
        sync.named_barrier_sync(CONSUMERS, 256)
        dq = wgmma.wait(dq)
        barriers.consumer_release(state)
        return dq

    def add_to_dkv(self, b: Backward, work: Work, warp: Int32, first: Int32, only: Int32) -> None:
        rank = first + (ptx.lane() >> 3) * 16 + (warp & 3) * 4  # of `scatter.py`'s four rows
        rows = tiles.union_rows(b.unions, work, rank, 4, only)
        running = self.start_dkv(warp, 0, KEYS, None)
        sums = ptx.choose(warp < 4, b.dv, b.dk)
        rows = [row * b.kv_heads + work.kv_head for row in rows]  # still negative for -1
        targets = scatter.targets(sums, self.width, rows, b.fixed_scales if self.fixed else None)
        for line in range(self.lines):
            finished = wgmma.wait(running)
            traded = wgmma.pin(scatter.trade(finished))
            if line + 1 < self.lines:
                running = self.start_dkv(warp, line + 1, finished, work.size < 0)
            scatter.add(targets, line, traded)

    def start_dkv(
        self, warp: Int32, line: int, spent: wgmma.Accumulator, never: Boolean | None
    ) -> list[Float32]:
        left = shared(self.p_at) + (warp >> 2) * (2 * BLOCK_BYTES)
        right = shared((warp >> 2) * self.q_at) + line * BLOCK_BYTES
        blocks = (left, right), (left + BLOCK_BYTES, right + self.tile_bytes)
        return wgmma.start_block_products(spent, blocks, transpose_a=True, keep=never)

    def store_dq(
        self, b: Backward, work: Work, warp: Int32, only: Int32, dq: list[Float32]
    ) -> None:
        for half, row in enumerate(tiles.accumulator_rows(b.call, b.unions, work, warp)):
            target = b.dq + row.flat(b.call) * (2 * self.width)
            tiles.store_row(target, wgmma.row_of(dq, half), row.counts(only))


def _lse_of(b: Backward, row: QueryRow) -> Float32:
    address = b.call.lse + row.flat(b.call) * 4
    return memory.load(address, "f", when=row.real, otherwise=-ptx.INF)

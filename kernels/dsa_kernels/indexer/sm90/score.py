"""Index scores and their group maxima, for contiguous or paged keys.

With 64 FP8 heads a query-key pair costs 2 tensor-core cycles and 1 issue cycle of ReLU and
weighted sum. The two compete for the register file, which holds prefill to about two thirds of the
tensor cores' cycles, so nothing else should need issuing. Hence:

- keys are the rows of the product and (query, head) pairs its columns, ordered so that in prefill
  a thread holds every head of one query and needs no shuffle;
- keys are permuted as they are loaded, so a thread ends a span with 8 adjacent scores: one
  memory sector, whose maximum costs 7 instructions;
- two accumulators alternate, and one is summed while the other is multiplied.

With 8 heads a thread takes two queries, which halves the traffic in keys; writing the scores then
costs as much as multiplying.

Decode is limited by reading 132 bytes a key. It spreads a query over 2 or 4 lanes to keep the
product narrow, and all of a request's speculative tokens share one read. Every variant adds the
heads in the same four chains, so a score has the same bits in prefill and in decode.
"""

from operator import add

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.indexer.sm90 import schedule
from dsa_kernels.indexer.sm90.parameters import DEPTH, GROUP, SPAN, Score
from dsa_kernels.indexer.sm90.rows import View, store_group, view_of
from dsa_kernels.indexer.sm90.schedule import Run, Share
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared
from dsa_kernels.sm90.pipeline import PipelineState, advance, start

CHAINS = 4
STAGE_BYTES = 4 * BLOCK_BYTES  # a span of FP8 keys, or half a span of BF16 keys
PRODUCER_KEYS = 16  # adjacent keys that eight lanes load; the smallest page
REGISTERS = {2: (232, 40), 3: (160, 32)}  # warpgroups: (theirs, the producer's)


class Kernel:
    def __init__(self, fp8: bool, heads: int, queries: int, warpgroups: int) -> None:
        """Each warpgroup takes 1, 2, 4 or 8 `queries` of up to `heads` heads."""
        self.fp8, self.heads, self.queries, self.warpgroups = fp8, heads, queries, warpgroups
        self.decode, self.threads = warpgroups == 1, 128 * (warpgroups + 1)
        self.lanes = max(4 // queries, 1)  # that share a query
        self.own_queries = max(queries // 4, 1)  # of a thread
        self.chain_length = max(heads, 16) // CHAINS  # 8 heads decode as 16, and must add alike
        self.columns = queries * heads
        self.unit = min(64 if warpgroups > 2 else 128, self.columns)  # columns of one accumulator
        # Half the registers, and few stages, let the selector start beside a decode variant.
        self.resident_blocks = 2 if self.decode and self.columns <= 64 else 1
        self.lines = 1 if fp8 else 2  # 128-byte lines in a key, and stages in a span
        self.scale_bytes = 4 * (SPAN if fp8 else SPAN // PRODUCER_KEYS)

        self.query_bytes = self.lines * self.columns * ROW_BYTES
        self.keys_at = warpgroups * self.query_bytes
        fitting = (224 * 1024 - self.keys_at) // (STAGE_BYTES + 1024 * fp8)
        self.stages = min(fitting, 3 if self.decode else 5)
        self.scales_at = self.keys_at + self.stages * STAGE_BYTES
        self.full_at = self.scales_at + self.stages * self.scale_bytes
        self.empty_at = self.full_at + self.stages * 8
        self.plan_at = self.empty_at + self.stages * 8
        self.shared_bytes = self.plan_at + schedule.shared_bytes(self.threads)

    @cute.kernel
    def run(self, p: Score) -> None:
        thread = ptx.thread()
        sync.initialise_each(shared(self.full_at), self.stages, arrivals=2 * 128)
        sync.initialise_each(shared(self.empty_at), self.stages, arrivals=4 * self.warpgroups)
        if const_expr(self.decode):
            if (thread >= self.threads - 32) & (p.block_table != 0):
                self.prefetch_keys(p)
        sync.griddepcontrol_wait()
        share = schedule.plan(p, shared(self.plan_at), self.threads)
        warp = ptx.warp()
        if warp < 4:
            if const_expr(not self.decode):
                sync.set_registers(REGISTERS[self.warpgroups][1], grow=False)
            self.visit_runs(p, share, warp, self.produce_run)
        else:
            if const_expr(not self.decode):
                sync.set_registers(REGISTERS[self.warpgroups][0], grow=True)
            self.visit_runs(p, share, warp - 4, self.consume_run)

    def prefetch_keys(self, p: Score) -> None:
        """Fetch each request's first pages into L2 while the kernel before this one still runs.

        That kernel may yet change what is read here, which could only waste the fetch. Tile i is
        guessed to be request i, so that one round of loads is enough.
        """
        block, blocks = ptx.block_index(), ptx.grid_size()
        tiles, lane = (p.count + p.tile_rows - 1) // p.tile_rows, ptx.lane()
        tile, page_bytes = block % tiles, Int32(self.lines * DEPTH + 4 * self.fp8) << p.page_shift
        column = block // tiles + lane * ((blocks - tile + tiles - 1) // tiles)
        wanted = (tile < p.rows.table_rows) & (column < p.rows.keys >> p.page_shift)
        entry = p.block_table + Int64(tile) * p.table_stride + Int64(column * 4)
        wanted &= lane < self.stages * STAGE_BYTES // page_bytes
        row = Int64(tile * p.tile_rows * 4)
        page, request, end = (
            memory.peek(at, when=wanted) for at in (entry, p.rows.requests + row, p.rows.ends + row)
        )
        wanted = (request == tile) & (column << p.page_shift < end)
        wanted &= (page >= 0) & (page < p.pages)
        source = p.keys + Int64(page) * p.page_stride
        memory.prefetch_bulk(source, page_bytes, policy=p.key_policy, when=wanted)

    @cute.jit
    def visit_runs(self, p: Score, share: Share, warp: Int32, visit: Constexpr) -> None:
        state, tile = start(), share.first_tile
        row = tile * p.tile_rows
        while schedule.cost_before(shared(self.plan_at), tile) < share.end:
            stop = ptx.imin((tile + 1) * p.tile_rows, p.count)
            run = schedule.run_at(p, shared(self.plan_at), share, tile, row, stop)
            if run.first_span < run.end_span:
                state = visit(p, warp, run, state)
            row += run.count
            tile += Int32(row == stop)

    @cute.jit
    def produce_run(self, p: Score, warp: Int32, run: Run, state: PipelineState) -> PipelineState:
        offset = (ptx.thread() >> 3) * PRODUCER_KEYS
        upcoming = _page_of(p, run, run.first_span * SPAN + offset)
        for span in cutlass.range(run.first_span, run.end_span, unroll=1):
            key, page = span * SPAN + offset, upcoming
            upcoming = _page_of(p, run, key + SPAN)
            for part in range_constexpr(self.lines):
                sync.wait(shared(self.empty_at) + state.stage * 8, state.parity ^ 1)
                self.copy_keys(p, state.stage, warp, key, page, part)
                sync.arrive_after_copies(shared(self.full_at) + state.stage * 8)
                sync.arrive(shared(self.full_at) + state.stage * 8)
                state = advance(state, self.stages)
        return state

    def copy_keys(
        self, p: Score, stage: Int32, warp: Int32, key: Int32, page: Int32, part: int
    ) -> None:
        """Key 64w + 8r + 2b + e of a span goes to row 16w + 8e + r of product b.

        Keys that do not exist are not copied; a scale of NaN hides what is there instead.
        """
        lane, paged = ptx.lane(), p.block_table != 0
        chunk = lane & 7
        present = ptx.choose((page >= 0) & (page < p.pages), p.rows.keys - key, 0)
        within = Int64(ptx.choose(paged, key & ((Int32(1) << p.page_shift) - 1), key))
        page_at = Int64(page) * p.page_stride
        source = p.keys + page_at + within * (self.lines * DEPTH) + Int64(chunk * 16)
        first_row = shared(self.keys_at) + stage * STAGE_BYTES + warp * (16 * ROW_BYTES)
        products = 4 // self.lines
        for index in range(PRODUCER_KEYS):
            product = index % 8 // 2 - part * products
            if 0 <= product < products:
                target = memory.chunk_address(first_row, 2 * (lane >> 3) + index // 8, chunk)
                target += index % 2 * 8 * ROW_BYTES
                for line in range(self.lines):
                    memory.copy_chunk(
                        target + (product * self.lines + line) * BLOCK_BYTES,
                        source + (index * self.lines + line) * ROW_BYTES,
                        policy=p.key_policy if self.decode else None,
                        when=index < present,
                    )
        scales = shared(self.scales_at) + stage * self.scale_bytes
        stand_in = ptx.choose(present > 0, 1.0, ptx.NAN)
        if not self.fp8:
            memory.store(scales + (ptx.thread() >> 3) * 4, stand_in, when=chunk == 0)
            return
        for index in (chunk, chunk + 8):
            target = scales + ((ptx.thread() >> 3) * PRODUCER_KEYS + index) * 4
            stored = (p.key_scales != 0) & (index < present)
            scale_at = p.key_scales + page_at + (within + Int64(index)) * 4
            memory.copy_word(target, scale_at, when=stored)
            memory.store(target, stand_in, when=~stored)

    @cute.jit
    def consume_run(self, p: Score, warp: Int32, run: Run, state: PipelineState) -> PipelineState:
        queries = shared((warp >> 2) * self.query_bytes)
        sync.named_barrier_sync(1 + (warp >> 2), 128)  # the last run's queries have been read
        self.copy_queries(p, queries, warp, run)
        weights = self.read_weights(p, warp, run)
        destinations = [self.destination(p, warp, run, i) for i in self.first_slots()]
        memory.wait_for_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        offset = (warp & 3) * 64 + (ptx.lane() >> 2) * GROUP
        for span in cutlass.range(run.first_span, run.end_span, unroll=1):
            scores, state = self.score_span(p, queries, weights, offset, state)
            for i in range_constexpr(self.own_queries):
                self.write(p, *destinations[i], span, offset, scores[i])
        return state

    def first_slots(self) -> range:
        """Where each of a thread's queries starts among its columns."""
        return range(0, self.own_queries * self.heads, self.heads)

    def column_owner(self, warp: Int32, quad_lane: Int32, slot: Int32) -> tuple[Int32, Int32]:
        """The query of the run, and the head, in a thread's `slot`-th column."""
        per_lane = self.heads // self.lanes
        query = (warp >> 2) * self.queries + slot // per_lane * 4
        return query + quad_lane // self.lanes, quad_lane % self.lanes * per_lane + slot % per_lane

    def copy_queries(self, p: Score, queries: Int32, warp: Int32, run: Run) -> None:
        thread = ptx.thread() & 127
        for first in range(0, self.columns, 16):
            column = first + (thread >> 3)
            slot = first // 4 + (thread >> 6) * 2 + (thread >> 3 & 1)
            query, head = self.column_owner(warp, thread >> 4 & 3, slot)
            real = (query < run.count) & (head < p.heads)
            source = p.q.address + Int64(run.row + ptx.choose(real, query, 0)) * p.q.token_stride
            source += Int64(ptx.choose(real, head, 0)) * p.q.head_stride + Int64((thread & 7) * 16)
            for line in range(self.lines):
                target = queries + line * self.columns * ROW_BYTES
                target += memory.swizzled(column, thread & 7)
                size = ptx.choose(real, 16, 0)
                memory.copy_or_clear_chunk(target, source + line * ROW_BYTES, size)
        memory.commit_copies()

    def read_weights(self, p: Score, warp: Int32, run: Run) -> list[Float32]:
        weights = []
        for slot in range(self.columns // 4):
            query, head = self.column_owner(warp, ptx.lane() & 3, slot)
            address = p.weights.at(run.row + query)
            real = (query < run.count) & (head < p.heads)
            weights.append(memory.load(address + Int64(head) * 4, "f", when=real))
        return weights

    def destination(self, p: Score, warp: Int32, run: Run, slot: int) -> tuple[View, Int64]:
        """Of lanes that share a query, all but the first see nothing."""
        query, head = self.column_owner(warp, ptx.lane() & 3, slot)
        view = view_of(p.rows, run.row + query, (query < run.count) & (head == 0))
        return view, p.rows.pyramids.at(run.row + query)

    def score_span(
        self, p: Score, queries: Int32, weights: list[Float32], offset: Int32, state: PipelineState
    ) -> tuple[list[list[Float32]], PipelineState]:
        """Each of the thread's queries against its 8 keys."""
        chains: dict[tuple[int, int], Float32] = {}  # by key and chain
        products, chain_length = 4 // self.lines, self.chain_length
        units = [(b, c) for b in range(products) for c in range(0, self.columns, self.unit)]
        spent: list[list[Float32] | None] = [None, None]
        for part in range(self.lines):
            sync.wait(shared(self.full_at) + state.stage * 8, state.parity)
            keys = shared(self.keys_at) + state.stage * STAGE_BYTES
            running = [self.start_unit(p, keys, queries, units[0], spent.pop(0))]
            for index, (product, column) in enumerate(units):
                if index + 1 < len(units):
                    following = units[index + 1]
                    running.append(self.start_unit(p, keys, queries, following, spent.pop(0)))
                dots = wgmma.wait(running.pop(0), len(running))
                if index == len(units) - 1:
                    scales = self.read_scales(state.stage, offset)
                    sync.arrive_as_warp(shared(self.empty_at) + state.stage * 8)
                spent.append(dots)
                touched = set()
                for entry, dot in enumerate(dots):
                    slot = column // 4 + entry // 4 * 2 + entry % 2
                    name = (2 * (part * products + product) + entry // 2 % 2, slot // chain_length)
                    if name in chains:
                        chains[name] = ptx.fma(ptx.relu(dot), weights[slot], chains[name])
                    else:
                        chains[name] = ptx.multiply(ptx.relu(dot), weights[slot])
                    touched.add(name)
                names = sorted(touched)  # finish these sums before the accumulator is reused
                chains.update(zip(names, wgmma.pin([chains[name] for name in names]), strict=True))
            state = advance(state, self.stages)
        scores = [
            [ptx.multiply(self.add_chains(chains, key, slot), scales[key]) for key in range(GROUP)]
            for slot in self.first_slots()
        ]
        return scores, state

    def start_unit(
        self,
        p: Score,
        keys: Int32,
        queries: Int32,
        unit: tuple[int, int],
        spent: list[Float32] | None,
    ) -> list[Float32]:
        """Overwrites `spent`; left alone, the assembler spills for a third accumulator."""
        product, column = unit
        keep = p.count < 0 if spent else None  # false, but the assembler cannot tell
        steps = (
            (
                wgmma.descriptor(keys, (product * self.lines + line) * BLOCK_BYTES + step),
                wgmma.descriptor(queries, (line * self.columns + column) * ROW_BYTES + step),
            )
            for line in range(self.lines)
            for step in range(0, ROW_BYTES, wgmma.STEP_BYTES)
        )
        return wgmma.start(spent or self.unit, steps, fp8=self.fp8, keep=keep)

    def read_scales(self, stage: Int32, offset: Int32) -> list[Float32]:
        scales = shared(self.scales_at) + stage * self.scale_bytes
        if not self.fp8:
            return [memory.load(scales + (offset >> 4) * 4, "f")] * GROUP
        return memory.load_vector(scales + offset * 4, "f" * 8)

    def add_chains(self, chains: dict[tuple[int, int], Float32], key: int, slot: int) -> Float32:
        """(c0 + c1) + (c2 + c3), wherever the chains are."""
        slots = range(slot, slot + self.heads // self.lanes, self.chain_length)
        sums = [chains[key, first // self.chain_length] for first in slots]
        while len(sums) > 1:
            sums = [a + b for a, b in zip(sums[::2], sums[1::2], strict=True)]
        return ptx.across_lanes(add, sums[0], (1, 2)[: self.lanes // 2])

    @cute.jit
    def write(
        self,
        p: Score,
        view: View,
        pyramid: Int64,
        span: Int32,
        offset: Int32,
        scores: list[Float32],
    ) -> None:
        key = span * SPAN + offset
        wanted = (span >= view.first_span) & (span < view.end_span)
        if wanted & ((key < view.start) | (key + GROUP > view.end)):
            scores = _hidden_outside(view, key, scores)
        store_group(p.rows, pyramid, key - view.origin, scores, wanted)


def _page_of(p: Score, run: Run, key: Int32) -> Int32:
    """Contiguous keys are one page."""
    entry = p.block_table + Int64(run.request) * p.table_stride + Int64(key >> p.page_shift) * 4
    return memory.load(entry, when=(p.block_table != 0) & (key < p.rows.keys))


def _hidden_outside(view: View, first: Int32, scores: list[Float32]) -> list[Float32]:
    return [
        ptx.choose((first + i >= view.start) & (first + i < view.end), score, ptx.NAN)
        for i, score in enumerate(scores)
    ]

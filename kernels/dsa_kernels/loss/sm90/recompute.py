"""Recompute attention's LSE, its probabilities summed over heads, or the indexer's scores.

All three multiply heads by keys and keep nothing else, so a key costs 18 tensor-core cycles for
each 64 attention heads, and gathering it about 29. With 128 heads the products are the limit, and
with fewer the gather. The queries stay in registers, which leaves room for three tiles of keys.

Each warp takes 16 heads. With ranges, queries of few heads share a block and so its keys. Two
warpgroups take turns at the tensor cores. Their warps never meet: each leaves its sums beside the
tile, and the producer adds them up when it refills that stage.
"""

from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.loss.sm90 import columns
from dsa_kernels.loss.sm90.columns import Reach
from dsa_kernels.loss.sm90.parameters import TILE, Recompute
from dsa_kernels.sm90 import memory, pipeline, ptx, scan, softmax, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, shared

STAGES = 3
TURNS = 1  # two named barriers
LATENT_BLOCKS = 8


class Work(NamedTuple):
    token: Int32  # the first of the block's queries
    queries: Int32
    first_tile: Int32
    tiles: Int32


class Kernel:
    def __init__(self, result: str, width: int, warpgroups: int) -> None:
        """`result` is "lse", "attention" or "index"."""
        self.result, self.blocks, self.warps = result, width // 64, 4 * warpgroups
        self.threads = 128 * (warpgroups + 1)
        self.resident_blocks = 2 if result == "index" and warpgroups == 1 else 1
        self.trades_registers = result != "index" and warpgroups == 2
        self.tile_bytes = self.blocks * BLOCK_BYTES
        self.sums_at = STAGES * self.tile_bytes  # [stage, warp, column]
        self.full_at = self.sums_at + STAGES * self.warps * TILE * 4
        self.empty_at = self.full_at + STAGES * 8
        self.scratch_at = self.empty_at + STAGES * 8
        self.shared_bytes = self.scratch_at + scan.SHARED_BYTES

    @cute.kernel
    def run(self, p: Recompute) -> None:
        warp = ptx.warp()
        sync.initialise_each(shared(self.full_at), STAGES, arrivals=128)
        sync.initialise_each(shared(self.empty_at), STAGES, arrivals=self.warps)
        sync.block()
        sync.griddepcontrol_wait()
        queries = self.warps >> p.warps_shift
        token = ptx.block_index() * queries
        if warp < self.warps:
            self.copy_queries(p, warp, token)
        scratch = shared(self.scratch_at)
        reach = columns.reach_of_block(p.columns, token, queries, scratch, self.threads)
        work = Work(token, queries, *columns.tiles_of_split(reach))
        if warp < self.warps:
            if const_expr(self.trades_registers):
                sync.set_registers(224, grow=True)
            self.consume(p, work, warp)
        else:
            if const_expr(self.trades_registers):
                sync.set_registers(56, grow=False)
            self.produce(p, work, reach)

    def queries_at(self, warp: Int32) -> Int32:
        """The queries pass through the last stages."""
        return shared((STAGES - 1 - (warp >> 2)) * self.tile_bytes)

    def copy_queries(self, p: Recompute, warp: Int32, first: Int32) -> None:
        lane = ptx.lane()
        for part in range(4):
            row = 4 * part + (lane >> 3)
            token, head, real = _query_of(p, first, warp, row)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target = self.queries_at(warp)
            target += memory.swizzled(16 * (warp & 3) + row, lane & 7)
            blocks = min(self.blocks, LATENT_BLOCKS)
            memory.copy_row(target, p.q.at(token, head) + column, size, blocks)
            rope = p.q_rope.at(token, head) + column
            memory.copy_row(target + blocks * BLOCK_BYTES, rope, size, self.blocks - blocks)
        memory.commit_copies()

    def take_queries(self, warp: Int32) -> list[list[Int32]]:
        """Read the warp's rows as matrix fragments, and hand every stage to the producer."""
        lane, staged = ptx.lane(), self.queries_at(warp)
        sync.arrive(shared(self.empty_at), when=lane == 0)
        memory.wait_for_copies()
        sync.warp()
        fragments = wgmma.load_fragments(staged, warp, 4 * self.blocks)
        sync.warp()
        sync.arrive(shared(self.empty_at) + lane * 8, when=(lane > 0) & (lane < STAGES))
        return fragments

    @cute.jit
    def produce(self, p: Recompute, work: Work, reach: Reach) -> None:
        state, keys = pipeline.start(), columns.keys_to_copy(p.columns, reach, work.first_tile)
        for index in cutlass.range(work.tiles + STAGES, unroll=1):
            tile = work.first_tile + index
            upcoming = columns.keys_to_copy(p.columns, reach, tile + 1)
            sync.wait(shared(self.empty_at) + state.stage * 8, state.parity)
            if index < work.tiles:
                target = shared(state.stage * self.tile_bytes)
                columns.copy_keys(p.columns, keys, p.keys, target, self.blocks)
            if const_expr(self.result != "lse"):
                if index >= STAGES:
                    self.write_scores(p, work, self.sums_of(state.stage), tile - STAGES)
            if index < work.tiles:
                sync.arrive_after_copies(shared(self.full_at) + state.stage * 8)
            state, keys = pipeline.advance(state, STAGES), upcoming

    def sums_of(self, stage: Int32) -> Int32:
        return shared(self.sums_at) + stage * (self.warps * TILE * 4)

    @cute.jit
    def write_scores(self, p: Recompute, work: Work, sums: Int32, tile: Int32) -> None:
        c, within = p.columns, ptx.thread() & (TILE - 1)
        column, warps = tile * TILE + within, Int32(1) << p.warps_shift
        for query in cutlass.range(ptx.thread() >> 6 & 1, work.queries, 2, unroll=1):
            token, total = work.token + query, Float32(0)
            first = sums + (query * warps * TILE + within) * 4
            for part in cutlass.range_constexpr(self.warps):
                total += memory.load(first + part * TILE * 4, "f", when=part < warps)
            address = p.out + (Int64(token) * Int64(c.count) + Int64(column)) * 4
            memory.store(address, total, when=(token < c.tokens) & (column < c.count))

    @cute.jit
    def consume(self, p: Recompute, work: Work, warp: Int32) -> None:
        c, lane, group = p.columns, ptx.lane(), warp >> 2
        reach = columns.reach_of(c, work.token + (warp >> p.warps_shift))
        terms = self.read_terms(p, work, warp)
        q = self.take_queries(warp)
        maxima, sums, state = [Float32(ptx.NO_MAXIMUM)] * 2, [Float32(0)] * 2, pipeline.start()
        for index in cutlass.range(work.tiles, unroll=1):
            column = (work.first_tile + index) * TILE + 2 * lane
            keys = [columns.key_at(c, reach, column + odd) for odd in range(2)]
            sync.wait(shared(self.full_at) + state.stage * 8, state.parity)
            if const_expr(self.warps == 8):
                sync.named_barrier_sync(TURNS + group, 256, when=index + group > 0)
            dots = wgmma.start_dot_products(q, shared(state.stage * self.tile_bytes))
            if const_expr(self.warps == 8):
                sync.named_barrier_arrive(TURNS + 1 - group, 256, when=index + group < work.tiles)
            dots = wgmma.wait(dots)
            counts = [columns.exists(c, key) for key in keys]
            if const_expr(self.result == "lse"):
                maxima, sums = _add_exponentials(p, _masked(dots, counts), maxima, sums)
            else:
                own = self.sums_of(state.stage) + (warp * TILE + 2 * lane) * 4
                memory.store(own, *self.sum_heads(p, dots, terms, counts))
            sync.arrive_as_warp(shared(self.empty_at) + state.stage * 8)
            state = pipeline.advance(state, STAGES)
        if const_expr(self.result == "lse"):
            _write_lse(p, work, warp, maxima, sums)

    def read_terms(self, p: Recompute, work: Work, warp: Int32) -> list[Float32]:
        """The weights of the thread's two heads, or their base-2 LSEs. Padding adds nothing."""
        if self.result == "lse":
            return []
        padding, factor = (0.0, 1.0) if self.result == "index" else (ptx.INF, ptx.LOG2_E)
        terms = []
        for half in range(2):
            token, head, real = _query_of(p, work.token, warp, 8 * half + (ptx.lane() >> 2))
            address = p.terms + (token * Int64(p.heads) + head) * 4
            terms.append(memory.load(address, "f", when=real, otherwise=padding) * factor)
        return terms

    def sum_heads(
        self, p: Recompute, dots: list[Float32], terms: list[Float32], counts: list[Boolean]
    ) -> list[Float32]:
        """The warp's part of columns 2 * lane and 2 * lane + 1."""
        if self.result == "index":
            values = [ptx.relu(dot) * terms[i >> 1 & 1] for i, dot in enumerate(dots)]
        else:
            values = softmax.exponentials(dots, p.scale_log2, terms)
        sums = [values[i] + values[i + 2] for i in range(len(values)) if not i & 2]
        for distance in (16, 8, 4):
            sums = ptx.halved_sums(sums, distance)
        hidden = -ptx.INF if self.result == "index" else 0.0
        return [ptx.choose(counts[odd], sums[odd], hidden) for odd in range(2)]


def _query_of(p: Recompute, first: Int32, warp: Int32, row: Int32) -> tuple[Int64, Int64, Boolean]:
    """The token and head in one of the warp's 16 rows, and whether they exist; zeros if not."""
    query = warp >> p.warps_shift
    token, head = first + query, (warp - (query << p.warps_shift)) * 16 + row
    real = (token < p.columns.tokens) & (head < p.heads)
    return Int64(ptx.choose(real, token, 0)), Int64(ptx.choose(real, head, 0)), real


def _masked(dots: list[Float32], counts: list[Boolean]) -> list[Float32]:
    bits = [ptx.ballot(count) >> (ptx.lane() & 3) for count in counts]
    return [
        ptx.choose(bits[i & 1] & 1 << (i & ~3) != 0, dot, -ptx.INF) for i, dot in enumerate(dots)
    ]


def _add_exponentials(
    p: Recompute, dots: list[Float32], maxima: list[Float32], sums: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    """Each thread follows its own columns, so no lanes meet until the end."""
    new_maxima, new_sums = [], []
    for half in range(2):
        row = wgmma.row_of(dots, half)
        top = ptx.fmax(maxima[half], ptx.largest(row) * p.scale_log2)
        added = sum(ptx.exp2(ptx.fma(dot, p.scale_log2, -top)) for dot in row)
        new_maxima.append(top)
        new_sums.append(ptx.fma(sums[half], ptx.exp2(maxima[half] - top), added))
    return new_maxima, new_sums


def _write_lse(
    p: Recompute, work: Work, warp: Int32, maxima: list[Float32], sums: list[Float32]
) -> None:
    lane, before = ptx.lane(), Int64(ptx.block_index(1)) * Int64(p.columns.tokens)
    for half in range(2):
        top = softmax.row_top(maxima[half])
        total = ptx.across_lanes(add, sums[half] * ptx.exp2(maxima[half] - top), ptx.QUAD)
        token, head, real = _query_of(p, work.token, warp, 8 * half + (lane >> 2))
        address = p.out + ((before + token) * Int64(p.heads) + head) * 4
        memory.store(address, (top + ptx.log2(total)) * ptx.LN_2, when=real & (lane & 3 == 0))

"""One or two matrices times a few tokens, with the weights on the M axis and the tokens on N.

A multiprocessor's share of any one matrix of a rank is about 130 KB: 4 us of memory bandwidth, and
0.6 us of products. So a block starts copying its weights before `griddepcontrol.wait`, and after it
needs only the activations. Warpgroups take the stages of a row in turn, each with a ring of its
own, which hides the wait that ends every block of scales.

Loads queue in order, so a burst of weights holds up the kernel that is still running by as long as
it takes to arrive. Hence the pacing. Tiles of 128 rows, and prefetching whole matrices into the L2
cache, were both slower.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels.projection.sm90.parameters import STAGE_BYTES, TILE, Gemm, Matrix
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared

SUM_BYTES = 4 * (TILE + 4)  # of a token, padded against bank conflicts


class WorkTile(NamedTuple):
    """A warpgroup's steps through a tile of rows."""

    matrix: Matrix
    is_fp8: Boolean
    split: Int32
    first_row: Int32
    first_token: Int32
    first_stage: Int32
    steps: Int32
    warpgroup: Int32
    thread: Int32  # within the warpgroup
    ring: Int32
    scales: Int32


class Kernel:
    """The grid is (tiles of rows x splits of both matrices, tiles of tokens)."""

    def __init__(self, tokens: int, warpgroups: int, depth: int) -> None:
        self.tokens, self.warpgroups, self.depth = tokens, warpgroups, depth
        self.threads = warpgroups * 128
        self.stage_bytes = BLOCK_BYTES + tokens * ROW_BYTES
        self.ring_bytes = depth * self.stage_bytes
        self.scale_bytes = 4 * tokens + 8  # of a stage: each token's, then the weights'
        self.shared_bytes = warpgroups * (self.ring_bytes + depth * self.scale_bytes)
        self.resident_blocks = 2 if self.shared_bytes <= 113 * 1024 else 1

    @cute.kernel
    def run(self, p: Gemm) -> None:
        work = self.work_tile(p)
        for slot in cutlass.range_constexpr(self.depth):
            memory.wait_for_copies(when=p.is_paced != 0)
            self.copy_weights(p, work, slot, slot)
            memory.commit_copies()
        sync.griddepcontrol_wait()
        for slot in cutlass.range_constexpr(self.depth):
            self.copy_tokens(p, work, slot, slot)
        total = [Float32(0)] * (self.tokens // 2)
        if work.is_fp8:
            total = self.main_loop(p, work, total, True)
        else:
            total = self.main_loop(p, work, total, False)
        self.epilogue(p, work, total)

    @cute.jit
    def main_loop(
        self, p: Gemm, work: WorkTile, total: list[Float32], fp8: cutlass.Constexpr[bool]
    ) -> list[Float32]:
        slot = Int32(0)
        for step in cutlass.range(work.steps, unroll=1):
            memory.wait_for_copies(self.depth - 1)
            self.sync_warpgroup(work)
            total = self.add_stage(work, total, slot, fp8)
            if step + self.depth < work.steps:
                self.sync_warpgroup(work)
                self.copy_weights(p, work, step + self.depth, slot)
                self.copy_tokens(p, work, step + self.depth, slot)
            else:
                memory.commit_copies()
            slot = ptx.choose(slot == self.depth - 1, 0, slot + 1)
        return total

    def work_tile(self, p: Gemm) -> WorkTile:
        block, token_tile = ptx.block_index(), ptx.block_index(1)
        is_first, warp = block < p.first_blocks, ptx.warp()
        matrix = Matrix(*ptx.choose_each(is_first, p.first, p.second))
        block = ptx.choose(is_first, block, block - p.first_blocks)
        row_tile, warpgroup = block // matrix.splits, warp >> 2
        split = block - row_tile * matrix.splits
        first_stage = split * matrix.split_stages + warpgroup
        end = ptx.imin((split + 1) * matrix.split_stages, matrix.stages)
        scales = shared(self.warpgroups * self.ring_bytes)
        return WorkTile(
            matrix,
            is_fp8=matrix.scales != 0,
            split=split,
            first_row=row_tile * TILE,
            first_token=token_tile * self.tokens,
            first_stage=first_stage,
            steps=(end - first_stage + self.warpgroups - 1) // self.warpgroups,
            warpgroup=warpgroup,
            thread=ptx.thread() % 128,
            ring=shared(warpgroup * self.ring_bytes),
            scales=scales + warpgroup * (self.depth * self.scale_bytes),
        )

    def sync_warpgroup(self, work: WorkTile) -> None:
        sync.named_barrier_sync(work.warpgroup + 1, 128)

    def copy_weights(self, p: Gemm, work: WorkTile, step: Int32, slot: Int32) -> None:
        m, wanted = work.matrix, step < work.steps
        stage = work.first_stage + step * self.warpgroups
        target = work.ring + slot * self.stage_bytes
        rows = TILE, work.first_row, ptx.choose(wanted, m.rows, 0)
        self.copy_rows(work, target, m.weight, stage, *rows, policy=p.policy)
        source = m.scales + Int64((work.first_row >> 7) * m.stages + stage) * 4
        target = work.scales + slot * self.scale_bytes + 4 * self.tokens
        memory.copy_word(target, source, when=wanted & work.is_fp8 & (work.thread == 0))

    def copy_tokens(self, p: Gemm, work: WorkTile, step: Int32, slot: Int32) -> None:
        """Ends a group of copies, even an empty one."""
        m = work.matrix
        stage = work.first_stage + step * self.warpgroups
        target = work.ring + slot * self.stage_bytes + BLOCK_BYTES
        end = ptx.choose(step < work.steps, p.tokens, 0)
        self.copy_rows(work, target, m.x, stage, self.tokens, work.first_token, end)
        token = work.first_token + work.thread
        source = m.x_scales + Int64(stage * p.tokens + token) * 4
        wanted = work.is_fp8 & (work.thread < self.tokens) & (token < end)
        target = work.scales + slot * self.scale_bytes + 4 * work.thread
        memory.copy_word(target, source, when=wanted)
        memory.commit_copies()

    def copy_rows(
        self,
        work: WorkTile,
        block: Int32,
        start: Int64,
        stage: Int32,
        count: int,
        first: Int32,
        end: Int32,
        policy: Int64 | None = None,
    ) -> None:
        """Rows from `end` on are left as they are: they reach only results that are not stored."""
        row, chunk, stages = work.thread >> 3, work.thread & 7, Int64(work.matrix.stages)
        source = start + (Int64(first + row) * stages + Int64(stage)) * STAGE_BYTES
        target, left = memory.chunk_address(block, row, chunk), ptx.imin(end - first, count)
        for skipped in range(0, count, 16):
            at = source + Int64(chunk * 16) + stages * (skipped * STAGE_BYTES)
            wanted = row + skipped < left
            memory.copy_chunk(target + skipped * ROW_BYTES, at, policy=policy, when=wanted)

    def add_stage(
        self, work: WorkTile, total: list[Float32], slot: Int32, fp8: bool
    ) -> list[Float32]:
        weights = work.ring + slot * self.stage_bytes
        tokens = weights + BLOCK_BYTES
        offsets = range(0, STAGE_BYTES, wgmma.STEP_BYTES)
        steps = ((wgmma.descriptor(weights, at), wgmma.descriptor(tokens, at)) for at in offsets)
        product = wgmma.start(self.tokens, steps, fp8=fp8)
        if not fp8:
            return [a + b for a, b in zip(total, wgmma.wait(product), strict=True)]
        scales = work.scales + slot * self.scale_bytes
        common, own = memory.load(scales + 4 * self.tokens, "f"), scales + (ptx.lane() & 3) * 8
        pairs = [memory.load_vector(own + 4 * first, "ff") for first in range(0, self.tokens, 8)]
        factors = [[common * scale for scale in pair] for pair in pairs]
        product = wgmma.wait(product)
        return [ptx.fma(x, factors[i // 4][i % 2], total[i]) for i, x in enumerate(product)]

    def epilogue(self, p: Gemm, work: WorkTile, total: list[Float32]) -> None:
        """Each warpgroup leaves its sums over its own ring. Add them, and store them by token."""
        lane = ptx.lane()
        self.sync_warpgroup(work)
        row = 16 * (work.thread >> 5) + (lane >> 2)
        own = work.ring + 2 * (lane & 3) * SUM_BYTES + 4 * row
        for i, value in enumerate(total):
            memory.store(own + (i // 4 * 8 + i % 2) * SUM_BYTES + 32 * (i >> 1 & 1), value)
        sync.block()

        per_token = TILE // 4
        row = ptx.thread() % per_token * 4
        for skipped in range(0, self.tokens, self.threads // per_token):
            within = skipped + ptx.thread() // per_token
            token = work.first_token + within
            source = shared(within * SUM_BYTES) + 4 * row
            real = (within < self.tokens) & (token < p.tokens)
            real &= work.first_row + row < work.matrix.rows
            parts = [
                memory.load_vector(source + warpgroup * self.ring_bytes, "ffff", when=real)
                for warpgroup in range(self.warpgroups)
            ]
            sums = [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
            at = Int64(work.split * p.tokens + token) * Int64(p.columns)
            at += Int64(work.matrix.column + work.first_row + row)
            memory.store(p.out + at * 4, *sums, when=real & (p.is_partial != 0))
            memory.store(p.out + at * 2, *ptx.pack_pairs(sums), when=real & (p.is_partial == 0))

"""The second of the two steps: the dQ and dKV GEMMs, for one slice of one unit's channels.

The limit is the L2 cache's inputs, which carry the atomics and, for every slice, P and dS.
A unit's slices run side by side, so that P and dS come from memory once.

- One warpgroup gathers the keys' slice, accumulates dQ, and fetches P and dS.
- Two take the tiles in turn for dKV, so that one adds while the other multiplies.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute, range_constexpr

from dsa_kernels.attention.sm90.backward.dkv_epilogue import DkvEpilogue, first_slot
from dsa_kernels.attention.sm90.backward.sweep import Sweep
from dsa_kernels.attention.sm90.backward.units import Units
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import (
    HEAD_BLOCKS,
    P_DS_BYTES,
    TILE,
    Backward,
    channel_slices,
)
from dsa_kernels.attention.sm90.tile_scheduler import query_of
from dsa_kernels.formats import LATENT_DIM, ROPE_DIM
from dsa_kernels.sm90 import loads, memory, ptx, scatter, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared
from dsa_kernels.sm90.policies import READ_AGAIN

STAGES = 2  # one for each warpgroup of dKV
STAGE_BYTES = HEAD_BLOCKS * P_DS_BYTES
TARGET_BYTES = TILE * 4
OF_DQ, OF_DKV = 1, 2  # named barriers


class Share(NamedTuple):
    unit: Int32
    first_block: Int32  # of channels
    ends: list[Int32]  # of the runs of tiles; see `Units`

    @property
    def tiles(self) -> Int32:
        return self.ends[-1]

    def settled(self) -> "Share":
        return self._replace(ends=[ptx.shuffle(end, 0) for end in self.ends])


class Gemms:
    def __init__(self, rope: bool, deterministic: bool, units: Units) -> None:
        self.units = units
        self.width, self.slices = LATENT_DIM + ROPE_DIM * rope, channel_slices(rope)
        self.blocks = self.width // (64 * self.slices)
        self.epilogue = DkvEpilogue(self.width, deterministic)
        self.slice_bytes = self.blocks * BLOCK_BYTES
        # Each block of heads' Q and dO come first, in the order of its dS and P.
        self.p_ds_at = 2 * HEAD_BLOCKS * self.slice_bytes
        self.keys_at = self.p_ds_at + STAGES * STAGE_BYTES
        # A stage's own targets, then those of the tile that takes it next.
        self.targets_at = self.keys_at + STAGES * self.slice_bytes
        self.full_at = self.targets_at + STAGES * 2 * TARGET_BYTES
        self.gathered_at = self.full_at + STAGES * 8
        self.empty_at = self.gathered_at + STAGES * 8
        self.start_at = self.empty_at + STAGES * 8  # of the sweep
        self.shared_bytes = self.start_at + 16

    @cute.jit
    def run(self, chunk: Backward, unit: Int32, part: Int32) -> None:
        warp = ptx.warp()
        sync.initialise_each(shared(self.full_at), STAGES, arrivals=1)
        sync.initialise_each(shared(self.empty_at), STAGES, arrivals=4)
        sync.initialise_each(shared(self.gathered_at), STAGES, arrivals=128)
        sync.fence_proxy_async()
        sync.block()
        share = Share(unit, part * self.blocks, self.units.ends(chunk, unit))
        if warp < 8:
            sync.set_registers(136, grow=False)
            self.compute_dkv(chunk, share, warp)
        else:
            sync.set_registers(232, grow=True)
            self.compute_dq(chunk, share, warp - 8)

    @cute.jit
    def compute_dkv(self, chunk: Backward, share: Share, warp: Int32) -> None:
        self.copy_operands(chunk, share, warp)
        share, runs = share.settled(), self.units.runs()
        bounds = [Int32(0), *share.ends]
        for run in range_constexpr(len(runs)):
            start, end = bounds[run], bounds[run + 1]
            self.dkv_of_run(chunk, share, warp, start, end, runs[run])

    @cute.jit
    def dkv_of_run(
        self,
        chunk: Backward,
        share: Share,
        warp: Int32,
        start: Int32,
        end: Int32,
        head_blocks: Constexpr,
    ) -> None:
        for tile in cutlass.range(start + (start + (warp >> 2) & 1), end, 2, unroll=1):
            stage = tile & (STAGES - 1)
            sync.wait(shared(self.full_at) + stage * 8, tile >> 1 & 1)
            running = self.start_dkv(stage, head_blocks)
            rows = scatter.own_rows(shared(self.targets_at) + stage * (2 * TARGET_BYTES), warp)
            total = wgmma.wait(running)
            sync.warp()
            frees = (ptx.lane() == 0) & loads.returned(rows[::2], after=total[0])
            sync.arrive(shared(self.empty_at) + stage * 8, when=frees)
            slot = first_slot(chunk, share.unit, tile)
            targets = self.epilogue.targets(chunk, slot, share.first_block, rows, warp)
            for block in range_constexpr(self.blocks):
                self.epilogue.send(targets, block, wgmma.pin(total[32 * block :][:32]))

    def copy_operands(self, chunk: Backward, share: Share, warp: Int32) -> None:
        p, lane = chunk.call, ptx.lane()
        column = Int64(share.first_block * ROW_BYTES + (lane & 7) * 16)
        for head_block in range(HEAD_BLOCKS):
            work = self.units.work(p, share.unit, Int32(head_block))
            for half in range(2):
                row = 8 * warp + 4 * half + (lane >> 3)
                token, head, real = query_of(p, work, 1, row)
                latent = p.q_latent.at(token, head)
                dout = chunk.dout + p.dense_row(token, head) * (2 * LATENT_DIM)
                rope = p.q_rope.at(token, head)
                first = shared(2 * head_block * self.slice_bytes) + memory.swizzled(row, lane & 7)
                for block in range(self.blocks):
                    target, offset = first + block * BLOCK_BYTES, column + block * ROW_BYTES
                    is_latent = share.first_block + block < LATENT_BLOCKS
                    q = ptx.choose(is_latent, latent, rope - 2 * LATENT_DIM) + offset
                    memory.copy_or_clear_chunk(target, q, ptx.choose(real, 16, 0))
                    memory.copy_or_clear_chunk(
                        target + self.slice_bytes,
                        dout + ptx.choose(is_latent, offset, 0),
                        ptx.choose(real & is_latent, 16, 0),
                    )
        memory.finish_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(OF_DKV, 256)

    def start_dkv(self, stage: Int32, head_blocks: tuple[int, ...]) -> list[Float32]:
        p_ds = shared(self.p_ds_at) + stage * STAGE_BYTES
        indices = range(2 * head_blocks[0], 2 * head_blocks[-1] + 2)
        blocks = ((p_ds + i * BLOCK_BYTES, shared(i * self.slice_bytes)) for i in indices)
        return wgmma.start_block_products(64 * self.blocks, blocks, transpose_a=True)

    @cute.jit
    def compute_dq(self, chunk: Backward, share: Share, warp: Int32) -> None:
        share = share.settled()
        sweep = Sweep.join(chunk.cursor, share.tiles, shared(self.start_at), OF_DQ, 128)
        opening = [_read_targets(chunk, share, sweep.tile(Int32(tile))) for tile in range(STAGES)]
        for tile in range_constexpr(STAGES):
            self.fetch_p_ds(chunk, share, sweep, Int32(tile))
        for tile in range_constexpr(STAGES):
            self.gather_keys(chunk, share, Int32(tile), opening[tile])

        totals = [[Float32(0)] * (32 * self.blocks) for _ in range(HEAD_BLOCKS)]
        for run in range_constexpr(len(share.ends)):
            totals = self.dq_of_run(chunk, share, sweep, warp, run, totals)
        for head_block in range_constexpr(HEAD_BLOCKS):
            self.write_dq(chunk, share, warp, head_block, totals[head_block])

    @cute.jit
    def dq_of_run(
        self,
        chunk: Backward,
        share: Share,
        sweep: Sweep,
        warp: Int32,
        run: Constexpr,
        totals: list[list[Float32]],
    ) -> list[list[Float32]]:
        """The loop has no fence and no global load, which would both wait for the additions."""
        start, end = [Int32(0), *share.ends][run], share.ends[run]
        for index in cutlass.range(start, end, unroll=1):
            stage, parity = index & (STAGES - 1), index >> 1 & 1
            sync.wait(shared(self.full_at) + stage * 8, parity)
            sync.wait(shared(self.gathered_at) + stage * 8, parity)
            totals = self.start_dq(totals, stage, self.units.runs()[run])
            following = shared(self.targets_at) + (2 * stage + 1) * TARGET_BYTES
            rows = memory.load_vector(following + _own_keys(), "rrrr")
            wgmma.wait_for_groups(0)
            totals = [wgmma.pin(total) for total in totals]
            last = totals[self.units.runs()[run][-1]][0]
            sync.named_barrier_sync(OF_DQ, 128, when=loads.returned(rows[:1], after=last))
            self.gather_keys(chunk, share, index + STAGES, rows)
            if warp == 0:
                sync.wait(shared(self.empty_at) + stage * 8, parity)
                self.fetch_p_ds(chunk, share, sweep, index + STAGES)
                sweep.report(chunk.cursor, index, ptx.lane() == 0)
        return totals

    def fetch_p_ds(self, chunk: Backward, share: Share, sweep: Sweep, tile: Int32) -> None:
        stage, wanted = tile & (STAGES - 1), (ptx.thread() == 256) & (tile < share.tiles)
        barrier = shared(self.full_at) + stage * 8
        slots = [first_slot(chunk, share.unit, sweep.tile(x)) for x in (tile, tile + STAGES)]
        size, used = Int32(STAGE_BYTES), [wanted, wanted]
        if self.units.pairs:
            is_common, is_first = tile < share.ends[0], tile < share.ends[1]
            size = ptx.choose(is_common, size, P_DS_BYTES)
            used = [wanted & is_first, wanted & (is_common | ~is_first)]
        sync.arrive_expecting(barrier, size + 2 * TARGET_BYTES, when=wanted)
        for half, (slot, when) in enumerate(zip(slots, used, strict=True)):
            target = shared(self.p_ds_at) + stage * STAGE_BYTES + half * P_DS_BYTES
            source = chunk.p_ds + slots[0] * (STAGE_BYTES // TILE) + half * P_DS_BYTES
            memory.copy_bulk(target, source, P_DS_BYTES, barrier, policy=READ_AGAIN, when=when)
            target = shared(self.targets_at) + (2 * stage + half) * TARGET_BYTES
            memory.copy_bulk(target, chunk.targets + slot * 4, TARGET_BYTES, barrier, when=wanted)

    @cute.jit
    def gather_keys(self, chunk: Backward, share: Share, tile: Int32, rows: list[Int32]) -> None:
        if tile < share.tiles:
            cache, thread = chunk.call.cache, ptx.thread() & 127
            stage = tile & (STAGES - 1)
            keys = shared(self.keys_at) + stage * self.slice_bytes
            first = cache.rows + Int64(share.first_block * ROW_BYTES + (thread & 7) * 16)
            for index in range_constexpr(4):
                source = first + Int64(ptx.imax(rows[index], 0)) * cache.page_stride
                target = keys + memory.swizzled((thread >> 3) * 4 + index, thread & 7)
                memory.copy_row(target, source, ptx.choose(rows[index] >= 0, 16, 0), self.blocks)
            sync.arrive_after_copies(shared(self.gathered_at) + stage * 8)

    def start_dq(
        self, totals: list[list[Float32]], stage: Int32, head_blocks: tuple[int, ...]
    ) -> list[list[Float32]]:
        p_ds = shared(self.p_ds_at) + stage * STAGE_BYTES
        keys = shared(self.keys_at) + stage * self.slice_bytes
        totals = [wgmma.pin(total) for total in totals]
        wgmma.begin()
        for index in head_blocks:
            steps = wgmma.block_steps(p_ds + index * P_DS_BYTES, keys)
            totals[index] = wgmma.chain(totals[index], steps, transpose_b=True)
        wgmma.commit()
        return totals

    def write_dq(
        self, chunk: Backward, share: Share, warp: Int32, head_block: int, total: list[Float32]
    ) -> None:
        """Passes through a spent stage of keys, so that each store covers whole cache lines."""
        p, lane = chunk.call, ptx.lane()
        staging = shared(self.keys_at) + head_block * self.slice_bytes
        wgmma.store_fragments(staging, warp, ptx.pack_pairs(total))
        sync.warp()
        work = self.units.work(p, share.unit, Int32(head_block))
        for part in range(4):
            row = 16 * warp + 4 * part + (lane >> 3)
            token, head, real = query_of(p, work, 1, row)
            address = chunk.dq + p.dense_row(token, head) * (2 * self.width)
            address += Int64(share.first_block * ROW_BYTES + (lane & 7) * 16)
            for block in range(self.blocks):
                source = staging + block * BLOCK_BYTES + memory.swizzled(row, lane & 7)
                words = memory.load_vector(source, "rrrr")
                memory.store(address + block * ROW_BYTES, *words, when=real, streaming=True)


def _own_keys() -> Int32:
    """Their offset among a tile's targets. Eight threads copy four keys."""
    return (ptx.thread() >> 3 & 15) * 16


def _read_targets(chunk: Backward, share: Share, tile: Int32) -> list[Int32]:
    address = chunk.targets + first_slot(chunk, share.unit, tile) * 4 + Int64(_own_keys())
    return memory.load_vector(address, "rrrr", when=tile < share.tiles)

"""The second of the two steps: the dQ and dKV GEMMs, for one slice of one unit's channels.

The limit is the L2 cache's inputs, which carry the atomics and, for every slice, P and dS.
Blocks take the slices one after another, so that the part being added to stays in the cache.

- One warpgroup gathers the keys' slice, accumulates dQ, and fetches P and dS.
- Two take the tiles in turn for dKV, so that one adds while the other multiplies.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90.backward.dkv_epilogue import DkvEpilogue, first_slot
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import (
    HEAD_BLOCKS,
    P_DS_BYTES,
    TILE,
    Backward,
    channel_slices,
)
from dsa_kernels.attention.sm90.tile_scheduler import (
    dense_row,
    latent_of,
    query_of,
    rope_of,
    with_length,
    work_of_unit,
)
from dsa_kernels.formats import LATENT_DIM, ROPE_DIM
from dsa_kernels.sm90 import memory, ptx, scatter, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES
from dsa_kernels.sm90.policies import READ_AGAIN, READ_ONCE

STAGES = 2
STAGE_BYTES = HEAD_BLOCKS * P_DS_BYTES
TARGET_BYTES = TILE * 4
OF_DQ, OF_DKV = 1, 2  # named barriers


class Share(NamedTuple):
    unit: Int32
    first_block: Int32  # of channels
    tiles: Int32


class Gemms:
    def __init__(self, rope: bool, deterministic: bool) -> None:
        self.width, self.slices = LATENT_DIM + ROPE_DIM * rope, channel_slices(rope)
        self.blocks, self.epilogue = (
            self.width // (64 * self.slices),
            DkvEpilogue(self.width, deterministic),
        )
        self.slice_bytes = self.blocks * BLOCK_BYTES
        # Each block of heads' Q and dO come first, in the order of its dS and P.
        self.p_ds_at = 2 * HEAD_BLOCKS * self.slice_bytes
        self.keys_at = self.p_ds_at + STAGES * STAGE_BYTES
        # A stage's own targets, then those of the tile that takes it next.
        self.targets_at = self.keys_at + STAGES * self.slice_bytes
        self.full_at = self.targets_at + STAGES * 2 * TARGET_BYTES
        self.gathered_at = self.full_at + STAGES * 8
        self.empty_at = self.gathered_at + STAGES * 8
        self.shared_bytes = self.empty_at + STAGES * 8

    @cute.jit
    def run(self, chunk: Backward, index: Int32) -> None:
        shared, thread, warp = memory.shared_base(), ptx.thread(), ptx.warp()
        unit, part = index % chunk.units, index // chunk.units
        if const_expr(self.epilogue.deterministic):  # partials leave L2 anyway, so share P and dS
            unit, part = index // self.slices, index % self.slices
        sync.initialise(shared + self.full_at + thread * 8, 1, when=thread < STAGES)
        sync.initialise(shared + self.empty_at + thread * 8, 4, when=thread < STAGES)
        sync.initialise(shared + self.gathered_at + thread * 8, 128, when=thread < STAGES)
        sync.fence_proxy_async()
        sync.block()
        work = with_length(chunk.call, work_of_unit(chunk.call, unit, Int32(0)))
        share = Share(unit, part * self.blocks, work.tiles)
        if warp < 8:
            sync.set_registers(136, grow=False)
            self.compute_dkv(chunk, share, shared, warp)
        else:
            sync.set_registers(232, grow=True)
            self.compute_dq(chunk, share, shared, warp - 8)

    @cute.jit
    def compute_dkv(self, chunk: Backward, share: Share, shared: Int32, warp: Int32) -> None:
        self.copy_operands(chunk, share, shared, warp)
        for tile in cutlass.range(warp >> 2, ptx.shuffle(share.tiles, 0), 2, unroll=1):
            stage = tile & (STAGES - 1)
            sync.wait(shared + self.full_at + stage * 8, tile // STAGES & 1)
            rows = scatter.own_rows(shared + self.targets_at + stage * (2 * TARGET_BYTES), warp)
            total = self.dkv_gemm(shared, stage)
            rows = wgmma.pin(rows, "r")
            sync.warp()
            sync.arrive(shared + self.empty_at + stage * 8, when=ptx.lane() == 0)
            slot = first_slot(chunk, share.unit, tile)
            targets = self.epilogue.targets(chunk, slot, share.first_block, rows, warp)
            for block in range_constexpr(self.blocks):
                traded = scatter.trade(wgmma.pin(total[32 * block : 32 * block + 32]))
                self.epilogue.send(targets, block, traded)

    def copy_operands(self, chunk: Backward, share: Share, shared: Int32, warp: Int32) -> None:
        p, lane = chunk.call, ptx.lane()
        column = Int64(share.first_block * ROW_BYTES + (lane & 7) * 16)
        for head_block in range(HEAD_BLOCKS):
            work = work_of_unit(p, share.unit, Int32(head_block))
            for half in range(2):
                row = 8 * warp + 4 * half + (lane >> 3)
                token, head, real = query_of(p, work, 1, row)
                latent = latent_of(p, token, head)
                dout = chunk.dout + dense_row(p, token, head) * (2 * LATENT_DIM)
                rope = rope_of(p, token, head)
                first = shared + 2 * head_block * self.slice_bytes + memory.swizzled(row, lane & 7)
                for block in range(self.blocks):
                    target, offset = first + block * BLOCK_BYTES, column + block * ROW_BYTES
                    is_latent = share.first_block + block < LATENT_BLOCKS
                    q = ptx.choose(is_latent, latent, rope - 2 * LATENT_DIM, "l") + offset
                    memory.copy_or_clear_chunk(target, q, ptx.choose(real, 16, 0))
                    memory.copy_or_clear_chunk(
                        target + self.slice_bytes,
                        dout + ptx.choose(is_latent, offset, 0, "l"),
                        ptx.choose(real & is_latent, 16, 0),
                    )
        memory.commit_copies()
        memory.wait_for_copies()
        sync.fence_proxy_async()
        sync.named_barrier_sync(OF_DKV, 256)

    def dkv_gemm(self, shared: Int32, stage: Int32) -> list[Float32]:
        p_ds = shared + self.p_ds_at + stage * STAGE_BYTES
        total: list[Float32] | int = 64 * self.blocks
        wgmma.begin()
        for index in range(2 * HEAD_BLOCKS):
            left, right = p_ds + index * BLOCK_BYTES, shared + index * self.slice_bytes
            total = wgmma.add_block_product(total, left, right, transpose_a=True)
        wgmma.commit()
        assert isinstance(total, list)
        return wgmma.wait(total)

    @cute.jit
    def compute_dq(self, chunk: Backward, share: Share, shared: Int32, warp: Int32) -> None:
        """The loop has no fence and no global load, which would both wait for the additions."""
        own = (ptx.thread() >> 3 & 15) * 16  # eight threads copy four keys
        opening = [_read_targets(chunk, share, Int32(tile), own) for tile in range(STAGES)]
        share = share._replace(tiles=ptx.shuffle(share.tiles, 0))
        for tile in range_constexpr(STAGES):
            self.fetch_p_ds(chunk, share, shared, Int32(tile))
        for tile in range_constexpr(STAGES):
            self.gather_keys(chunk, share, shared, Int32(tile), opening[tile])

        totals = [[Float32(0)] * (32 * self.blocks) for _ in range(HEAD_BLOCKS)]
        for index in cutlass.range(share.tiles, unroll=1):
            stage, parity = index & (STAGES - 1), index // STAGES & 1
            sync.wait(shared + self.full_at + stage * 8, parity)
            following = shared + self.targets_at + (2 * stage + 1) * TARGET_BYTES
            rows = memory.load_vector(following + own, "rrrr")
            sync.wait(shared + self.gathered_at + stage * 8, parity)
            totals = self.add_to_dq(totals, shared, stage)
            sync.named_barrier_sync(OF_DQ, 128)
            self.gather_keys(chunk, share, shared, index + STAGES, rows)
            if warp == 0:
                sync.wait(shared + self.empty_at + stage * 8, parity)
                self.fetch_p_ds(chunk, share, shared, index + STAGES)
        for head_block in range_constexpr(HEAD_BLOCKS):
            self.write_dq(chunk, share, shared, warp, head_block, totals[head_block])

    def fetch_p_ds(self, chunk: Backward, share: Share, shared: Int32, tile: Int32) -> None:
        stage, wanted = tile & (STAGES - 1), (ptx.thread() == 256) & (tile < share.tiles)
        barrier = shared + self.full_at + stage * 8
        target = shared + self.p_ds_at + stage * STAGE_BYTES
        sync.arrive_expecting(barrier, STAGE_BYTES + 2 * TARGET_BYTES, when=wanted)
        source = chunk.p_ds + first_slot(chunk, share.unit, tile) * (STAGE_BYTES // TILE)
        policy = READ_AGAIN if self.epilogue.deterministic else READ_ONCE
        memory.copy_bulk(target, source, STAGE_BYTES, barrier, policy=policy, when=wanted)
        for half, listed in enumerate((tile, ptx.imin(tile + STAGES, share.tiles - 1))):
            target = shared + self.targets_at + (2 * stage + half) * TARGET_BYTES
            rows = chunk.targets + first_slot(chunk, share.unit, listed) * 4
            memory.copy_bulk(target, rows, TARGET_BYTES, barrier, when=wanted)

    @cute.jit
    def gather_keys(
        self, chunk: Backward, share: Share, shared: Int32, tile: Int32, rows: list[Int32]
    ) -> None:
        if tile < share.tiles:
            cache, thread = chunk.call.cache, ptx.thread() & 127
            stage = tile & (STAGES - 1)
            keys = shared + self.keys_at + stage * self.slice_bytes
            first = cache.rows + Int64(share.first_block * ROW_BYTES + (thread & 7) * 16)
            for index in range_constexpr(4):
                source = first + Int64(ptx.imax(rows[index], 0)) * cache.page_stride
                target = keys + memory.swizzled((thread >> 3) * 4 + index, thread & 7)
                size = ptx.choose(rows[index] >= 0, 16, 0)
                for block in range_constexpr(self.blocks):
                    at = target + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(at, source + block * ROW_BYTES, size)
            sync.arrive_after_copies(shared + self.gathered_at + stage * 8)

    def add_to_dq(
        self, totals: list[list[Float32]], shared: Int32, stage: Int32
    ) -> list[list[Float32]]:
        p_ds = shared + self.p_ds_at + stage * STAGE_BYTES
        keys = shared + self.keys_at + stage * self.slice_bytes
        totals = [wgmma.pin(total) for total in totals]
        wgmma.begin()
        totals = [
            wgmma.add_block_product(total, p_ds + index * P_DS_BYTES, keys, transpose_a=False)
            for index, total in enumerate(totals)
        ]
        wgmma.commit()
        wgmma.wait_for_groups(0)
        return [wgmma.pin(total) for total in totals]

    def write_dq(
        self,
        chunk: Backward,
        share: Share,
        shared: Int32,
        warp: Int32,
        head_block: int,
        total: list[Float32],
    ) -> None:
        """Passes through a spent stage of keys, so that each store covers whole cache lines."""
        p, lane = chunk.call, ptx.lane()
        staging = shared + self.keys_at + head_block * self.slice_bytes
        for step in range(4 * self.blocks):
            pairs = [ptx.pack_bf16(*total[8 * step + i :][:2]) for i in range(0, 8, 2)]
            memory.store_matrices(wgmma.fragment_address(staging, warp, step), pairs)
        sync.warp()
        work = work_of_unit(p, share.unit, Int32(head_block))
        for part in range(4):
            row = 16 * warp + 4 * part + (lane >> 3)
            token, head, real = query_of(p, work, 1, row)
            address = chunk.dq + dense_row(p, token, head) * (2 * self.width)
            address += Int64(share.first_block * ROW_BYTES + (lane & 7) * 16)
            for block in range(self.blocks):
                source = staging + block * BLOCK_BYTES + memory.swizzled(row, lane & 7)
                words = memory.load_vector(source, "rrrr")
                memory.store(address + block * ROW_BYTES, *words, when=real, streaming=True)


def _read_targets(chunk: Backward, share: Share, tile: Int32, offset: Int32) -> list[Int32]:
    """Does not wait for the list's length, so it may read tiles that are not in use."""
    address = chunk.targets + first_slot(chunk, share.unit, tile) * 4 + Int64(offset)
    return memory.load_vector(address, "rrrr", when=tile < chunk.call.split_tiles)

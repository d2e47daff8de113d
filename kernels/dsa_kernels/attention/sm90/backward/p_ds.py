"""The first of the two steps: P and dS of 64 heads.

A warp keeps 8 heads in registers, their Q stacked on their dO. One GEMM then gives a thread both S
and dP of its keys, so warps exchange nothing, and shared memory is free for three tiles. Two
consumer warpgroups take turns at the tensor cores, which are the limit, at 36 cycles a key.

Keys are stored in the order that gives each thread 16 adjacent bytes.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90 import gather, lists
from dsa_kernels.attention.sm90.backward.dkv_epilogue import first_slot
from dsa_kernels.attention.sm90.backward.units import Units
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES
from dsa_kernels.attention.sm90.lists import Lookup, slot_of
from dsa_kernels.attention.sm90.parameters import HEAD_BLOCKS, P_DS_BYTES, TILE, Attend, Backward
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, query_of, settled, with_length
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.sm90 import memory, pipeline, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared

STAGES = 3
MASKS = STAGES * TILE_BYTES
FULL = MASKS + STAGES * TILE
EMPTY = FULL + STAGES * 8
TURNS = 1  # two named barriers


class PdS:
    shared_bytes = EMPTY + STAGES * 8

    def __init__(self, rope: bool, units: Units) -> None:
        self.rope, self.units = rope, units

    def gap(self, chunk: Backward, unit: Int32, head_block: Int32) -> list[Int32]:
        """From which of its tiles the second query of a pair skips how many of the unit's."""
        if not self.units.pairs:
            return []
        common, first, _ = self.units.ends(chunk, unit)
        return [ptx.shuffle(common, 0), ptx.shuffle((first - common) * head_block, 0)]

    @cute.jit
    def run(self, chunk: Backward, index: Int32) -> None:
        warp = ptx.warp()
        sync.initialise_each(shared(FULL), STAGES, arrivals=128 + 4)
        sync.initialise_each(shared(EMPTY), STAGES, arrivals=8)
        sync.block()
        unit, head_block = index // HEAD_BLOCKS, index % HEAD_BLOCKS
        work = with_length(chunk.call, self.units.work(chunk.call, unit, head_block))
        if warp < 8:
            sync.set_registers(224, grow=True)
            block = first_slot(chunk, unit, Int32(0)) // TILE * HEAD_BLOCKS + Int64(head_block)
            out = chunk.p_ds + block * P_DS_BYTES
            self.consume(chunk, work, warp, out, unit, head_block)
        else:
            sync.set_registers(56, grow=False)
            self.produce(chunk, settled(work), warp - 8, unit, head_block)

    @cute.jit
    def produce(
        self, chunk: Backward, work: WorkTile, warp: Int32, unit: Int32, head_block: Int32
    ) -> None:
        targets, state = chunk.targets + first_slot(chunk, unit, Int32(0)) * 4, pipeline.start()
        entries = self.read_entries(chunk.call, work, warp, Int32(0))
        gap = self.gap(chunk, unit, head_block)
        for tile in cutlass.range(work.tiles, unroll=1):
            upcoming = self.read_entries(chunk.call, work, warp, tile + 1)
            sync.wait(shared(EMPTY) + state.stage * 8, state.parity)
            found = self.start_tile(chunk.call, work, warp, entries, tile, state.stage)
            sync.arrive_after_copies(shared(FULL) + state.stage * 8)
            sync.arrive_as_warp(shared(FULL) + state.stage * 8)
            slot = _of_unit(tile, gap) * TILE + _stored_place(16 * warp + ptx.lane())
            owns = head_block == 0
            if cutlass.const_expr(self.units.pairs):
                owns |= tile >= gap[0]
            memory.store(targets + Int64(slot * 4), found, when=(ptx.lane() < 16) & owns)
            state, entries = pipeline.advance(state, STAGES), upcoming
        memory.finish_copies()

    def read_entries(
        self, p: Attend, work: WorkTile, warp: Int32, tile: Int32
    ) -> list[list[Int32]]:
        """Each of the four warps does the work of two of those in `lists.py`."""
        return [Lookup().entry(p, work, slot_of(work, 2 * warp + i, tile)) for i in (0, 1)]

    def start_tile(
        self,
        p: Attend,
        work: WorkTile,
        warp: Int32,
        entries: list[list[Int32]],
        tile: Int32,
        stage: Int32,
    ) -> Int32:
        """Lane i gets the row of kv behind the warp's key i, or -1."""
        keys, found = shared(stage * TILE_BYTES), []
        for half, entry in enumerate(entries):
            row = Lookup().row(p, work, slot_of(work, 2 * warp + half, tile), entry)
            source = Lookup().source(p, row)
            lists.store_mask(shared(MASKS) + stage * TILE, 2 * warp + half, source.seen)
            gather.copy_rows(source, keys, 2 * warp + half, None, fp8=False, rope=self.rope)
            found.append(ptx.choose(source.seen != 0, row.page, -1))
        return ptx.choose(ptx.lane() < 8, *found)

    @cute.jit
    def consume(
        self,
        chunk: Backward,
        work: WorkTile,
        warp: Int32,
        out: Int64,
        unit: Int32,
        head_block: Int32,
    ) -> None:
        p, lane, group = chunk.call, ptx.lane(), warp >> 2
        row = 8 * warp + (lane >> 2)
        token, head, real = query_of(p, work, 1, row)
        stats_at = chunk.stats + p.dense_row(token, head) * 16
        stats = memory.load_vector(stats_at, "ffff", when=real)
        gap = self.gap(chunk, unit, head_block)
        operands = self.take_operands(chunk, work, warp)
        tiles, state = settled(work).tiles, pipeline.start()
        offsets = [Int64(memory.swizzled(row, 4 * half + (lane & 3))) for half in range(2)]
        for tile in cutlass.range(tiles, unroll=1):
            sync.wait(shared(FULL) + state.stage * 8, state.parity)
            sync.named_barrier_sync(TURNS + group, 256, when=tile + group > 0)
            dots = wgmma.start_dot_products(operands, shared(state.stage * TILE_BYTES))
            sync.named_barrier_arrive(TURNS + 1 - group, 256, when=tile + group < tiles)
            seen = lists.read_mask(shared(MASKS) + state.stage * TILE, warp, 1)
            dots = wgmma.wait(dots)
            sync.arrive_as_warp(shared(EMPTY) + state.stage * 8)
            start = out + Int64(_of_unit(tile, gap)) * (HEAD_BLOCKS * P_DS_BYTES)
            _write_p_ds(p, dots, seen, stats, [start + at for at in offsets])
            state = pipeline.advance(state, STAGES)

    def take_operands(self, chunk: Backward, work: WorkTile, warp: Int32) -> list[list[Int32]]:
        """They pass through the last two stages, which are then handed to the producer."""
        p, lane = chunk.call, ptx.lane()
        staged, column = shared((1 + (warp >> 2)) * TILE_BYTES), Int64((lane & 7) * 16)
        sync.arrive(shared(EMPTY), when=lane == 0)
        for half in range(2):
            row = 4 * half + (lane >> 3)
            token, head, real = query_of(p, work, 1, 8 * warp + row)
            size = ptx.choose(real, 16, 0)
            upper = staged + memory.swizzled(16 * (warp & 3) + row, lane & 7)
            lower = upper + 8 * ROW_BYTES
            latent = p.q_latent.at(token, head)
            dout = chunk.dout + p.dense_row(token, head) * (2 * LATENT_DIM)
            for block in range(LATENT_BLOCKS):
                for target, source in ((upper, latent + column), (lower, dout + column)):
                    at = target + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(at, source + block * ROW_BYTES, size)
            if self.rope:
                rope = p.q_rope.at(token, head)
                memory.copy_or_clear_chunk(upper + ROPE_BLOCK, rope + column, size)
                memory.store(lower + ROPE_BLOCK, 0, 0, 0, 0)
        memory.finish_copies()
        sync.warp()
        fragments = wgmma.load_fragments(staged, warp, 4 * (LATENT_BLOCKS + self.rope))
        sync.fence_proxy_async()  # waits for the loads
        sync.warp()
        sync.arrive(shared(EMPTY) + lane * 8, when=(lane > 0) & (lane < STAGES))
        return fragments


def _of_unit(tile: Int32, gap: list[Int32]) -> Int32:
    return tile + ptx.choose(tile >= gap[0], gap[1], 0) if gap else tile


def _stored_place(key: Int32) -> Int32:
    """Within each half of a tile, key 8a + 2c + e is stored at 8c + 2a + e."""
    return key & 33 | (key & 6) << 2 | (key & 24) >> 2


def _write_p_ds(
    p: Attend, dots: list[Float32], seen: Int32, stats: list[Float32], halves: list[Int64]
) -> None:
    lse, share, slope, baseline = stats
    ds, weights = [], []
    for key, (logit, dot) in enumerate(zip(*(wgmma.row_of(dots, i) for i in (0, 1)), strict=True)):
        counts = seen & Int32(1) << key % 4 * 8 + key // 4 != 0
        probability = ptx.exp2(ptx.fma(logit, p.scale_log2, -lse))
        ds.append(ptx.choose(counts, probability * ptx.fma(dot, slope, -baseline), 0))
        weights.append(ptx.choose(counts, probability * share, 0))
    for block, values in enumerate((ds, weights)):
        pairs = ptx.pack_pairs(values)
        for half, address in enumerate(halves):
            memory.store(address + block * BLOCK_BYTES, *pairs[4 * half :][:4], streaming=True)

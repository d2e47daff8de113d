"""dQ and dKV in one kernel, for one block of 64 query rows.

A key costs 86 tensor-core cycles, but adding its 2,304 bytes of dKV to global memory costs about
190: the atomics fill the L2 cache's inputs, which are the limit. Queries with few heads therefore
share an index union, so that a shared key is added to once, and one warpgroup does nothing but
keep the atomics flowing. Q, dO and one tile of keys fill shared memory.

- The first warpgroup recomputes P, and the second dP and dS. Each then adds to its channels of dQ,
  which frees the tile, and they gather the next.
- The third computes and sends dKV, which needs no keys.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import gather, lists
from dsa_kernels.attention.sm90.backward.dkv_epilogue import DkvEpilogue, first_slot
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES
from dsa_kernels.attention.sm90.parameters import TILE, Attend, Backward
from dsa_kernels.attention.sm90.tile_scheduler import (
    WorkTile,
    current_work,
    dense_row,
    latent_of,
    query_of,
    rope_of,
    settled,
)
from dsa_kernels.formats import LATENT_DIM, ROPE_DIM
from dsa_kernels.sm90 import memory, ptx, scatter, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES

QUERIES = 0
KEYS = QUERIES + TILE_BYTES
DOUT = KEYS + TILE_BYTES
P = DOUT + LATENT_BLOCKS * BLOCK_BYTES  # the probabilities that the sink leaves
DS = P + BLOCK_BYTES
STATS = DS + BLOCK_BYTES  # four floats for each row; see `Backward`
TARGETS = STATS + TILE * 16  # each key's row of kv, or -1; for two tiles
MASKS = TARGETS + 2 * TILE * 4
# Named barriers, each between two warpgroups.
FIRST_TWO, P_READY, DS_READY, DS_SPENT = 1, 2, 3, 4


class Kernel:
    Parameters = Backward
    threads = 384
    resident_blocks = 1
    shared_bytes = MASKS + TILE

    def __init__(self, rope: bool, queries: int, deterministic: bool) -> None:
        self.rope, self.queries = rope, queries
        self.blocks, self.width = LATENT_BLOCKS + rope, LATENT_DIM + ROPE_DIM * rope
        self.epilogue = DkvEpilogue(self.width, deterministic)

    @cute.kernel
    def run(self, parameters: Backward) -> None:
        sync.griddepcontrol_wait()
        shared, warp = memory.shared_base(), ptx.warp()
        if warp < 4:
            sync.set_registers(192, grow=True)
            self.compute_dq(parameters, shared, warp, 0)
        elif warp < 8:
            sync.set_registers(224 if self.rope else 192, grow=True)
            self.compute_dq(parameters, shared, warp, 1)
        else:
            sync.set_registers(88 if self.rope else 120, grow=False)
            self.compute_dkv(parameters, shared, warp)

    @cute.jit
    def compute_dq(
        self, parameters: Backward, shared: Int32, warp: Int32, group: Constexpr
    ) -> None:
        p = parameters.call
        work = current_work(p, self.queries)
        entry = lists.read_entry(p, work, self.queries, warp, 0)
        self.copy_queries(parameters, work, shared, warp)
        work = settled(work)
        self.start_tile(parameters, work, shared, warp, entry, 0)

        dq = [Float32(0)] * (32 * (self.blocks - 4 if group else 4))
        for tile in cutlass.range(work.tiles, unroll=1):
            entry = lists.read_entry(p, work, self.queries, warp, tile + 1)
            memory.wait_for_copies()
            sync.named_barrier_sync(FIRST_TWO, 256)
            if const_expr(group == 0):
                self.write_p(p, shared, warp, tile)
            else:
                self.write_ds(shared, warp)
                if const_expr(self.rope and self.queries > 1):
                    _make_rope_finite(shared)
            sync.named_barrier_sync(FIRST_TWO, 256)
            dq = _add_to_dq(dq, shared, group)
            sync.named_barrier_sync(FIRST_TWO, 256)
            if tile + 1 < work.tiles:
                self.start_tile(parameters, work, shared, warp, entry, tile + 1)
        memory.wait_for_copies()  # of a block without keys
        sync.named_barrier_sync(FIRST_TWO, 256)
        self.write_dq(parameters, work, shared, warp, group, dq)

    def targets(
        self, parameters: Backward, shared: Int32, warp: Int32, tile: Int32
    ) -> list[scatter.Target]:
        slot = first_slot(parameters, Int32(cute.arch.block_idx()[0]), tile)
        rows = scatter.own_rows(_targets(shared, tile), warp)
        return self.epilogue.targets(parameters, slot, Int32(0), rows, warp)

    def copy_queries(
        self, parameters: Backward, work: WorkTile, shared: Int32, warp: Int32
    ) -> None:
        p, lane = parameters.call, ptx.lane()
        for half in range(2):
            row = 8 * warp + 4 * half + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            if self.queries > 1:  # a head that adds nothing may hold NaN, which a union would share
                own = parameters.stats + dense_row(p, token, head) * 16
                _, share, _, baseline = memory.load_vector(own, "ffff", when=real)
                real = (share != 0.0) | (baseline != 0.0)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target, flat = shared + memory.swizzled(row, lane & 7), dense_row(p, token, head)
            latent = latent_of(p, token, head)
            dout = parameters.dout + flat * (2 * LATENT_DIM)
            for block in range(LATENT_BLOCKS):
                for at, source in ((QUERIES, latent), (DOUT, dout)):
                    chunk = target + at + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(chunk, source + column + block * ROW_BYTES, size)
            if self.rope:
                rope = rope_of(p, token, head)
                memory.copy_or_clear_chunk(target + QUERIES + ROPE_BLOCK, rope + column, size)
            stats = parameters.stats + flat * 16
            memory.copy_or_clear_chunk(shared + STATS + row * 16, stats, size, when=lane & 7 == 0)

    def start_tile(
        self,
        parameters: Backward,
        work: WorkTile,
        shared: Int32,
        warp: Int32,
        entry: list[Int32],
        tile: Int32,
    ) -> None:
        p, key, owns = parameters.call, 8 * warp + ptx.lane(), ptx.lane() < 8
        row = lists.locate(p, work, self.queries, warp, Int32(-1), entry, tile)
        source = lists.source_of(p, self.queries, row)
        lists.store_mask(shared + MASKS, warp, source.seen)
        target = ptx.choose(source.seen != 0, row.page, -1)
        memory.store(_targets(shared, tile) + key * 4, target, when=owns)
        if self.epilogue.deterministic:
            slot = first_slot(parameters, work.list, tile) + Int64(key)
            memory.store(parameters.targets + slot * 4, target, when=owns)
        gather.copy_rows(source, shared + KEYS, warp, None, fp8=False, rope=self.rope)
        memory.commit_copies()

    def write_p(self, p: Attend, shared: Int32, warp: Int32, tile: Int32) -> None:
        """The second warpgroup finds P where dS will go."""
        scores = wgmma.dot_products(shared + QUERIES, shared + KEYS, self.blocks)
        seen = lists.read_mask(shared + MASKS, warp, self.queries)
        scores, stats = lists.masked(scores, seen, self.queries), _stats(shared, warp, 0)
        plain, weighted = [], []
        for first in range(0, len(scores), 2):
            lse, share = stats[first >> 1 & 1]
            pair = [ptx.exp2(ptx.fma(s, p.scale_log2, -lse)) for s in scores[first:][:2]]
            plain.append(ptx.pack_bf16(*pair))
            weighted.append(ptx.pack_bf16(*(value * share for value in pair)))
        blocks = {DS: wgmma.pin(plain, "r"), P: wgmma.pin(weighted, "r")}
        sync.named_barrier_sync(DS_SPENT, 256, when=tile > 0)
        for at, words in blocks.items():
            for step in range(4):
                address = wgmma.fragment_address(shared + at, warp, step)
                memory.store_matrices(address, words[4 * step :][:4])
        sync.fence_proxy_async()
        sync.named_barrier_arrive(P_READY, 256)

    def write_ds(self, shared: Int32, warp: Int32) -> None:
        dp = wgmma.dot_products(shared + DOUT, shared + KEYS, LATENT_BLOCKS)
        if self.queries > 1:  # dP may overflow at a neighbour's key, where P = 0
            seen = lists.read_mask(shared + MASKS, warp & 3, self.queries)
            dp = lists.masked(dp, seen, self.queries, 0.0)
        stats = _stats(shared, warp, 8)
        slopes = wgmma.pin(
            [ptx.fma(d, stats[i >> 1 & 1][0], -stats[i >> 1 & 1][1]) for i, d in enumerate(dp)]
        )
        sync.named_barrier_sync(P_READY, 256)
        for step in range(4):
            address, pairs = wgmma.fragment_address(shared + DS, warp, step), []
            for index, word in enumerate(memory.load_matrices(address)):
                (low, high), first = ptx.unpack_bf16(word), 8 * step + 2 * index
                pairs.append(ptx.pack_bf16(low * slopes[first], high * slopes[first + 1]))
            memory.store_matrices(address, pairs)
        sync.fence_proxy_async()
        sync.named_barrier_arrive(DS_READY, 256)

    @cute.jit
    def compute_dkv(self, parameters: Backward, shared: Int32, warp: Int32) -> None:
        tiles = settled(current_work(parameters.call, self.queries)).tiles
        for tile in cutlass.range(tiles, unroll=1):
            sync.named_barrier_sync(DS_READY, 256)
            running = _start_dkv(shared, 0, TILE, None)
            targets = self.targets(parameters, shared, warp, tile)
            for block in cutlass.range_constexpr(self.blocks):
                finished = wgmma.wait(running)
                if const_expr(block + 1 == self.blocks):
                    sync.named_barrier_arrive(DS_SPENT, 256, when=tile + 1 < tiles)
                traded = wgmma.pin(scatter.trade(finished))
                if const_expr(block + 1 < self.blocks):
                    running = _start_dkv(shared, block + 1, finished, tiles < 0)
                self.epilogue.send(targets, block, traded)

    def write_dq(
        self,
        parameters: Backward,
        work: WorkTile,
        shared: Int32,
        warp: Int32,
        group: int,
        dq: list[Float32],
    ) -> None:
        """Passes through the spent keys, so that whole lines stream past dKV in the L2 cache."""
        # The shuffles keep the compiler from holding these addresses through the main loop.
        p, lane = parameters.call, ptx.shuffle(ptx.lane(), ptx.lane())
        first_row, staging = 16 * ptx.shuffle(warp & 3, 0), shared + KEYS + 4 * group * BLOCK_BYTES
        for step in range(len(dq) // 8):
            pairs = [ptx.pack_bf16(*dq[8 * step + i :][:2]) for i in range(0, 8, 2)]
            offset = memory.swizzled(first_row + (lane & 15), 2 * (step % 4) + (lane >> 4))
            memory.store_matrices(staging + step // 4 * BLOCK_BYTES + offset, pairs)
        sync.warp()
        for part in range(4):
            row = first_row + 4 * part + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            address = parameters.dq + dense_row(p, token, head) * (2 * self.width)
            address += Int64(group * LATENT_DIM + (lane & 7) * 16)
            for block in range(len(dq) // 32):
                source = staging + block * BLOCK_BYTES + memory.swizzled(row, lane & 7)
                words = memory.load_vector(source, "rrrr")
                memory.store(address + block * ROW_BYTES, *words, when=real, streaming=True)


def _targets(shared: Int32, tile: Int32) -> Int32:
    return shared + TARGETS + (tile & 1) * (TILE * 4)


def _stats(shared: Int32, warp: Int32, offset: int) -> list[list[Float32]]:
    """Two of the four stats of each of the thread's rows."""
    first = shared + STATS + (16 * (warp & 3) + (ptx.lane() >> 2)) * 16 + offset
    return [memory.load_vector(first + half * 128, "ff") for half in range(2)]


def _make_rope_finite(shared: Int32) -> None:
    """An infinity here can give logits of -inf, which the preprocess cannot notice.

    The scores are done, and dQ would turn 0 x infinity into NaN. Only an exponent of all ones
    carries into the sign, and that carry clears its last bit.
    """
    own = shared + KEYS + ROPE_BLOCK + (ptx.thread() & 127) * 16
    for at in range(0, BLOCK_BYTES, 128 * 16):
        pairs = memory.load_vector(own + at, "rrrr")
        finite = [x ^ ((x & 0x7F807F80) + 0x00800080 >> 8 & 0x00800080) for x in pairs]
        memory.store(own + at, *finite)
    sync.fence_proxy_async()


def _add_to_dq(total: list[Float32], shared: Int32, group: int) -> list[Float32]:
    """A product has at most 256 columns, so the rotary channels take one of their own."""
    total, updated = wgmma.pin(total), []
    wgmma.begin()
    for first in range(0, len(total), 128):
        keys = shared + KEYS + (4 * group + first // 32) * BLOCK_BYTES
        part = total[first:][:128]
        updated += wgmma.add_block_product(part, shared + DS, keys, transpose_a=False)
    wgmma.commit()
    return wgmma.wait(updated)


def _start_dkv(
    shared: Int32, block: int, spent: list[Float32] | int, never: Boolean | None
) -> list[Float32]:
    """Overwrites `spent`; left alone, the assembler spills for a second accumulator."""
    channels = shared + block * BLOCK_BYTES
    wgmma.begin()
    total = wgmma.add_block_product(
        spent, shared + DS, channels + QUERIES, transpose_a=True, keep=never
    )
    if block < LATENT_BLOCKS:
        dout = channels + DOUT
        total = wgmma.add_block_product(total, shared + P, dout, transpose_a=True)
    wgmma.commit()
    return total

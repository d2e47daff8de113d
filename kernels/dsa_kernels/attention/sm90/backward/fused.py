"""dQ and dKV in one kernel, for one block of 64 query rows.

A key costs 86 tensor-core cycles, but adding its 2,304 bytes of dKV to global memory costs about
190: the atomics fill the L2 cache's inputs, which are the limit. Queries with few heads therefore
share an index union, so that a shared key is added to once, and one warpgroup does nothing but
keep the atomics flowing. Q, dO and one tile of keys fill shared memory.

- The first warpgroup recomputes P, and the second dP and dS. Each then adds to its channels of dQ,
  and gathers those channels of the next tile.
- The third computes and sends dKV, which needs no keys. It holds P and dS in registers, so that the
  others can work a tile ahead and the atomics never pause. That leaves it narrow products, which
  are slower, so it does not do so for the deterministic mode's plain stores.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import gather, lists
from dsa_kernels.attention.sm90.backward.dkv_epilogue import DkvEpilogue, first_slot
from dsa_kernels.attention.sm90.backward.sweep import Sweep
from dsa_kernels.attention.sm90.backward.units import common_tiles
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES
from dsa_kernels.attention.sm90.parameters import TILE, Attend, Backward
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, query_of, settled, with_length
from dsa_kernels.formats import LATENT_DIM, ROPE_DIM
from dsa_kernels.sm90 import memory, ptx, scatter, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared

QUERIES = 0
KEYS = QUERIES + TILE_BYTES
DOUT = KEYS + TILE_BYTES
P = DOUT + LATENT_BLOCKS * BLOCK_BYTES  # the probabilities that the sink leaves
DS = P + BLOCK_BYTES
STATS = DS + BLOCK_BYTES  # four floats for each row; see `Backward`
TARGETS = STATS + TILE * 16  # each key's row of kv, or -1; for two tiles
MASKS = TARGETS + 2 * TILE * 4
START = MASKS + TILE  # of the sweep
# Named barriers. There is an OWN for each of the first two warpgroups.
FIRST_TWO, P_READY, DS_READY, DS_SPENT, OWN = 1, 2, 3, 4, 5


class Kernel:
    threads = 384
    shared_bytes = START + 4

    def __init__(self, rope: bool, queries: int, deterministic: bool) -> None:
        self.rope, self.queries, self.lookup = rope, queries, lists.Lookup(queries)
        self.blocks, self.width = LATENT_BLOCKS + rope, LATENT_DIM + ROPE_DIM * rope
        self.epilogue = DkvEpilogue(self.width, deterministic)

    @cute.kernel
    def run(self, parameters: Backward) -> None:
        sync.griddepcontrol_wait()
        unit = ptx.block_index()
        if ptx.shuffle(common_tiles(parameters, unit >> 1), 0) == 0:  # else `two_step.py` takes it
            self.compute(parameters, unit)

    @cute.jit
    def compute(self, parameters: Backward, unit: Int32) -> None:
        warp = ptx.warp()
        work = with_length(parameters.call, WorkTile(unit, unit * self.queries))
        if warp < 4:
            sync.set_registers(192, grow=True)
            self.compute_dq(parameters, work, warp, 0)
        elif warp < 8:
            sync.set_registers(224 if self.rope else 192, grow=True)
            self.compute_dq(parameters, work, warp, 1)
        else:
            sync.set_registers(88 if self.rope else 120, grow=False)
            self.compute_dkv(parameters, settled(work), warp)

    @cute.jit
    def compute_dq(
        self, parameters: Backward, work: WorkTile, warp: Int32, group: Constexpr
    ) -> None:
        p = parameters.call
        self.copy_queries(parameters, work, warp)
        work = settled(work)
        sweep = Sweep.join(parameters.cursor, work.tiles, shared(START), FIRST_TWO, 256)
        listed = sweep.tile(Int32(0))
        entry = self.lookup.entry(p, work, lists.slot_of(work, warp, listed))
        source = self.look_up(parameters, work, warp, entry, listed, Int32(0))
        lists.store_mask(shared(MASKS), warp, source.seen)
        gather.copy_rows(source, shared(KEYS), warp, None, fp8=False, rope=self.rope)
        memory.commit_copies()

        dq = [Float32(0)] * (32 * (self.blocks - 4 if group else 4))
        for tile in cutlass.range(work.tiles, unroll=1):
            listed = ptx.choose(listed + 1 < work.tiles, listed + 1, 0)
            entry = self.lookup.entry(p, work, lists.slot_of(work, warp, listed))
            memory.wait_for_copies()
            sync.named_barrier_sync(FIRST_TWO, 256)
            if const_expr(group == 0):
                self.write_p(p, warp, tile)
                sweep.report(parameters.cursor, tile, ptx.thread() == 0)
            else:
                self.write_ds(warp)
                if const_expr(self.rope and self.queries > 1):
                    _make_rope_finite()
            seen = self.look_up(parameters, work, warp, entry, listed, tile + 1).seen
            sync.named_barrier_sync(FIRST_TWO, 256)
            running = _start_dq(dq, group)
            lists.store_mask(shared(MASKS), warp, seen)
            rows = _every_sixteenth(_targets(tile + 1) + (ptx.thread() >> 3 & 15) * 4)
            dq = wgmma.wait(running)
            sync.named_barrier_sync(OWN + group, 128)
            if tile + 1 < work.tiles:
                self.gather_own_channels(p, group, rows)
        memory.wait_for_copies()  # of a block without keys
        sync.named_barrier_sync(FIRST_TWO, 256)
        self.write_dq(parameters, work, warp, group, dq)

    def copy_queries(self, parameters: Backward, work: WorkTile, warp: Int32) -> None:
        p, lane = parameters.call, ptx.lane()
        for half in range(2):
            row = 8 * warp + 4 * half + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            if self.queries > 1:  # a head that adds nothing may hold NaN, which a union would share
                own = parameters.stats + p.dense_row(token, head) * 16
                _, share, _, baseline = memory.load_vector(own, "ffff", when=real)
                real = (share != 0.0) | (baseline != 0.0)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target, flat = shared(memory.swizzled(row, lane & 7)), p.dense_row(token, head)
            latent = p.q_latent.at(token, head)
            dout = parameters.dout + flat * (2 * LATENT_DIM)
            for block in range(LATENT_BLOCKS):
                for at, source in ((QUERIES, latent), (DOUT, dout)):
                    chunk = target + at + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(chunk, source + column + block * ROW_BYTES, size)
            if self.rope:
                rope = p.q_rope.at(token, head) + column
                memory.copy_or_clear_chunk(target + QUERIES + ROPE_BLOCK, rope, size)
            stats = parameters.stats + flat * 16
            memory.copy_or_clear_chunk(shared(STATS) + row * 16, stats, size, when=lane & 7 == 0)

    def look_up(
        self,
        parameters: Backward,
        work: WorkTile,
        warp: Int32,
        entry: list[Int32],
        listed: Int32,
        tile: Int32,
    ) -> gather.Source:
        """Writes the targets of the block's `tile`, which is the list's tile `listed`."""
        p, key, owns = parameters.call, 8 * warp + ptx.lane(), ptx.lane() < 8
        row = self.lookup.row(p, work, lists.slot_of(work, warp, listed), entry)
        source = self.lookup.source(p, row)
        target = ptx.choose(source.seen != 0, row.page, -1)
        memory.store(_targets(tile) + key * 4, target, when=owns)
        if self.epilogue.deterministic:
            slot = first_slot(parameters, work.list, tile) + Int64(key)
            memory.store(parameters.targets + slot * 4, target, when=owns & (tile < work.tiles))
        return source

    def gather_own_channels(self, p: Attend, group: int, rows: list[Int32]) -> None:
        """Those that only this warpgroup's dQ has read. Eight threads copy four keys."""
        thread, skipped = ptx.thread() & 127, 4 * group
        first = p.cache.rows + Int64((thread & 7) * 16)
        target = shared(KEYS) + memory.swizzled(thread >> 3, thread & 7) + skipped * BLOCK_BYTES
        for index, row in enumerate(rows):
            source = first + Int64(ptx.imax(row, 0)) * p.cache.page_stride + skipped * ROW_BYTES
            size, blocks = ptx.choose(row >= 0, 16, 0), self.blocks - 4 if group else 4
            memory.copy_row(target + index * 16 * ROW_BYTES, source, size, blocks)
        memory.commit_copies()

    def write_p(self, p: Attend, warp: Int32, tile: Int32) -> None:
        """The second warpgroup finds P where dS will go."""
        scores = wgmma.dot_products(shared(QUERIES), shared(KEYS), self.blocks)
        seen = lists.read_mask(shared(MASKS), warp, self.queries)
        scores, stats = lists.masked(scores, seen, self.queries), _stats(warp, 0)
        plain, weighted = [], []
        for first in range(0, len(scores), 2):
            lse, share = stats[first >> 1 & 1]
            pair = [ptx.exp2(ptx.fma(s, p.scale_log2, -lse)) for s in scores[first:][:2]]
            plain.append(ptx.pack_bf16(*pair))
            weighted.append(ptx.pack_bf16(*(value * share for value in pair)))
        plain, weighted = wgmma.pin(plain), wgmma.pin(weighted)
        sync.named_barrier_sync(DS_SPENT, 256, when=tile > 0)
        wgmma.store_fragments(shared(DS), warp, plain)
        sync.named_barrier_arrive(P_READY, 256)
        wgmma.store_fragments(shared(P), warp, weighted)
        if self.epilogue.deterministic:
            sync.fence_proxy_async()
        sync.named_barrier_arrive(DS_READY, 384)

    def write_ds(self, warp: Int32) -> None:
        dp = wgmma.dot_products(shared(DOUT), shared(KEYS), LATENT_BLOCKS)
        if self.queries > 1:  # dP may overflow at a neighbour's key, where P = 0
            seen = lists.read_mask(shared(MASKS), warp & 3, self.queries)
            dp = lists.masked(dp, seen, self.queries, 0.0)
        stats = _stats(warp, 8)
        slopes = wgmma.pin(
            [ptx.fma(d, stats[i >> 1 & 1][0], -stats[i >> 1 & 1][1]) for i, d in enumerate(dp)]
        )
        sync.named_barrier_sync(P_READY, 256)
        addresses = [wgmma.fragment_address(shared(DS), warp, step) for step in range(4)]
        loaded = [memory.load_matrices(addresses[0])]
        for step, address in enumerate(addresses):
            loaded += map(memory.load_matrices, addresses[step + 1 :][:1])
            pairs = []
            for index, word in enumerate(loaded[step]):
                (low, high), first = ptx.unpack_bf16(word), 8 * step + 2 * index
                pairs.append(ptx.pack_bf16(low * slopes[first], high * slopes[first + 1]))
            memory.store_matrices(address, pairs)
        sync.fence_proxy_async()
        sync.named_barrier_arrive(DS_READY, 384)

    @cute.jit
    def compute_dkv(self, parameters: Backward, work: WorkTile, warp: Int32) -> None:
        for tile in cutlass.range(work.tiles, unroll=1):
            sync.named_barrier_sync(DS_READY, 384)
            if const_expr(self.epilogue.deterministic):
                self.store_dkv(parameters, work, warp, tile)
            else:
                self.add_dkv(parameters, work, warp, tile)

    def targets(
        self, parameters: Backward, work: WorkTile, warp: Int32, tile: Int32
    ) -> list[scatter.Target]:
        slot = first_slot(parameters, work.list, tile)
        rows = scatter.own_rows(_targets(tile), warp)
        return self.epilogue.targets(parameters, slot, Int32(0), rows, warp)

    def add_dkv(self, parameters: Backward, work: WorkTile, warp: Int32, tile: Int32) -> None:
        fragments = _transposed(shared(DS), warp) + _transposed(shared(P), warp)
        targets = self.targets(parameters, work, warp, tile)
        sync.named_barrier_arrive(DS_SPENT, 256, when=tile + 1 < work.tiles)
        for part in range(2 * self.blocks):
            self.epilogue.send(targets, part, _narrow_dkv(fragments, 32 * part))

    def store_dkv(self, parameters: Backward, work: WorkTile, warp: Int32, tile: Int32) -> None:
        running = _start_dkv(0, TILE, None)
        targets = self.targets(parameters, work, warp, tile)
        for block in range(self.blocks):
            finished = wgmma.wait(running)
            if block + 1 == self.blocks:
                sync.named_barrier_arrive(DS_SPENT, 256, when=tile + 1 < work.tiles)
            pairs = scatter.rounded(finished)
            if block + 1 < self.blocks:
                running = _start_dkv(block + 1, finished, work.tiles < 0)
            scatter.store(targets, block, pairs)

    def write_dq(
        self, parameters: Backward, work: WorkTile, warp: Int32, group: int, dq: list[Float32]
    ) -> None:
        """Passes through the spent keys, so that whole lines stream past dKV in the L2 cache."""
        # The shuffles keep the compiler from holding these addresses through the main loop.
        p, lane = parameters.call, ptx.shuffle(ptx.lane(), ptx.lane())
        first_row, staging = 16 * ptx.shuffle(warp & 3, 0), shared(KEYS) + 4 * group * BLOCK_BYTES
        for step in range(len(dq) // 8):
            pairs = ptx.pack_pairs(dq[8 * step :][:8])
            offset = memory.swizzled(first_row + (lane & 15), 2 * (step % 4) + (lane >> 4))
            memory.store_matrices(staging + step // 4 * BLOCK_BYTES + offset, pairs)
        sync.warp()
        for part in range(4):
            row = first_row + 4 * part + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            address = parameters.dq + p.dense_row(token, head) * (2 * self.width)
            address += Int64(group * LATENT_DIM + (lane & 7) * 16)
            for block in range(len(dq) // 32):
                source = staging + block * BLOCK_BYTES + memory.swizzled(row, lane & 7)
                words = memory.load_vector(source, "rrrr")
                memory.store(address + block * ROW_BYTES, *words, when=real, streaming=True)


def _targets(tile: Int32) -> Int32:
    return shared(TARGETS) + (tile & 1) * (TILE * 4)


def _stats(warp: Int32, offset: int) -> list[list[Float32]]:
    """Two of the four stats of each of the thread's rows."""
    first = shared(STATS) + (16 * (warp & 3) + (ptx.lane() >> 2)) * 16 + offset
    return [memory.load_vector(first + half * 128, "ff") for half in range(2)]


def _make_rope_finite() -> None:
    """An infinity here can give logits of -inf, which the preprocess cannot notice.

    The scores are done, and dQ would turn 0 x infinity into NaN. Only an exponent of all ones
    carries into the sign, and that carry clears its last bit.
    """
    own = shared(KEYS) + ROPE_BLOCK + (ptx.thread() & 127) * 16
    for at in range(0, BLOCK_BYTES, 128 * 16):
        pairs = memory.load_vector(own + at, "rrrr")
        finite = [x ^ ((x & 0x7F807F80) + 0x00800080 >> 8 & 0x00800080) for x in pairs]
        memory.store(own + at, *finite)
    sync.fence_proxy_async()


def _start_dq(total: list[Float32], group: int) -> list[Float32]:
    """A product has at most 256 columns, so the rotary channels take one of their own."""
    total, updated = wgmma.pin(total), []
    wgmma.begin()
    for first in range(0, len(total), 128):
        keys = shared(KEYS) + (4 * group + first // 32) * BLOCK_BYTES
        steps = wgmma.block_steps(shared(DS), keys)
        updated += wgmma.chain(total[first:][:128], steps, transpose_b=True)
    wgmma.commit()
    return updated


def _every_sixteenth(first: Int32) -> list[Int32]:
    return [memory.load(first + 64 * index) for index in range(4)]


def _transposed(block: Int32, warp: Int32) -> list[list[Int32]]:
    """The warp's 16 columns, as the left operands of four steps."""
    lane = ptx.lane()
    first = block + memory.swizzled((lane & 7) + (lane >> 4) * 8, 2 * (warp & 3) + (lane >> 3 & 1))
    return [memory.load_matrices(first + 16 * ROW_BYTES * s, transpose=True) for s in range(4)]


def _narrow_dkv(fragments: list[list[Int32]], column: int) -> list[Float32]:
    """32 channels, from the fragments of dS and then of P."""
    first = column // 64 * BLOCK_BYTES + column % 64 * 2
    operands = (QUERIES, DOUT) if column < LATENT_DIM else (QUERIES,)
    offsets = [at + first + 16 * step * ROW_BYTES for at in operands for step in range(4)]
    right = (wgmma.descriptor(shared(), offset) for offset in offsets)
    return wgmma.wait(wgmma.start(32, zip(fragments, right, strict=False), transpose_b=True))


def _start_dkv(block: int, spent: wgmma.Accumulator, never: Boolean | None) -> list[Float32]:
    """Overwrites `spent`; left alone, the assembler spills for a second accumulator."""
    channels = shared(block * BLOCK_BYTES)
    blocks = [(shared(DS), channels + QUERIES), (shared(P), channels + DOUT)]
    used = blocks if block < LATENT_BLOCKS else blocks[:1]
    return wgmma.start_block_products(spent, used, transpose_a=True, keep=never)

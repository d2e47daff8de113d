"""The gradients of sparse attention for one block of 64 query rows.

A key costs 86 tensor-core cycles, but adding its 2,304 bytes of gradient to global memory costs
about 190: the additions fill the L2 cache's inputs, which are the limit. Queries with few heads
therefore share united lists, so that a shared key is added to once, and one warpgroup does nothing
but keep the additions flowing. The queries, the output's gradient and one tile fill shared memory.

- The first warpgroup recomputes the probabilities, and the second their gradient. Each then adds
  to its channels of the queries' gradient, which frees the tile, and they gather the next.
- The third computes and sends the keys' gradient, which needs no keys. The first takes a few of
  those channels while the next tile arrives, and both go on as far as their registers allow.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import gather, lists
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES
from dsa_kernels.attention.sm90.key_gradients import Outlet, first_slot
from dsa_kernels.attention.sm90.parameters import TILE, Attend, Backward
from dsa_kernels.attention.sm90.work import (
    Work,
    dense_row,
    find_work,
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
OUT_GRAD = KEYS + TILE_BYTES
WEIGHTS = OUT_GRAD + LATENT_BLOCKS * BLOCK_BYTES  # the probabilities that the sink leaves
LOGIT_GRAD = WEIGHTS + BLOCK_BYTES
TERMS = LOGIT_GRAD + BLOCK_BYTES  # four floats for each row; see `Backward`
TARGETS = TERMS + TILE * 16  # each key's row of kv, or -1; for two tiles
MASKS = TARGETS + 2 * TILE * 4
HELPED_BLOCKS = 2  # of the keys' gradient, that the first warpgroup takes
# Numbered barriers, each between two warpgroups.
FIRST_TWO, PROBABILITIES_READY, GRADIENT_READY, GRADIENT_SPENT = 1, 2, 3, 4


class Kernel:
    Parameters = Backward
    threads = 384
    resident_blocks = 1
    shared_bytes = MASKS + TILE

    def __init__(self, rope: bool, queries: int, pieces: bool) -> None:
        self.rope, self.queries = rope, queries
        self.blocks, self.width = LATENT_BLOCKS + rope, LATENT_DIM + ROPE_DIM * rope
        # United lists leave the first warpgroup no registers to help with, and pieces no time.
        self.own_blocks = self.blocks - HELPED_BLOCKS * (queries == 1 and not pieces)
        self.outlet = Outlet(self.width, pieces)

    @cute.kernel
    def run(self, parameters: Backward) -> None:
        sync.griddepcontrol_wait()
        shared, warp = memory.shared_base(), ptx.warp()
        if warp < 4:
            sync.set_registers(192, grow=True)
            self.differentiate_queries(parameters, shared, warp, 0)
        elif warp < 8:
            sync.set_registers(224 if self.rope else 192, grow=True)
            self.differentiate_queries(parameters, shared, warp, 1)
        else:
            sync.set_registers(88 if self.rope else 120, grow=False)
            self.differentiate_keys(parameters, shared, warp)

    @cute.jit
    def differentiate_queries(
        self, parameters: Backward, shared: Int32, warp: Int32, group: Constexpr
    ) -> None:
        p = parameters.call
        work = find_work(p, self.queries)
        entry = lists.read_entry(p, work, self.queries, warp, 0)
        self.copy_queries(parameters, work, shared, warp)
        work = settled(work)
        self.start_tile(parameters, work, shared, warp, entry, 0)

        q_grad = [Float32(0)] * (32 * (self.blocks - 4 if group else 4))
        for tile in cutlass.range(work.tiles, unroll=1):
            entry = lists.read_entry(p, work, self.queries, warp, tile + 1)
            memory.wait_for_copies()
            sync.named_barrier_sync(FIRST_TWO, 256)
            if const_expr(group == 0):
                self.write_probabilities(p, shared, warp, tile)
            else:
                self.write_logit_gradient(shared, warp)
            sync.named_barrier_sync(FIRST_TWO, 256)
            q_grad = _add_to_query_gradient(q_grad, shared, group)
            sync.named_barrier_sync(FIRST_TWO, 256)
            if tile + 1 < work.tiles:
                self.start_tile(parameters, work, shared, warp, entry, tile + 1)
            if const_expr(group == 0):
                self.help_with_keys(parameters, shared, warp, tile)
        memory.wait_for_copies()  # of a block without keys
        self.write_query_gradient(parameters, work, warp, group, q_grad)

    def help_with_keys(self, parameters: Backward, shared: Int32, warp: Int32, tile: Int32) -> None:
        for block in range(self.own_blocks, self.blocks):
            total = wgmma.wait(_start_key_gradient(shared, block, TILE, None))
            targets = self.targets(parameters, shared, warp, tile)
            self.outlet.send(targets, block, scatter.trade(total))

    def targets(
        self, parameters: Backward, shared: Int32, warp: Int32, tile: Int32
    ) -> list[scatter.Target]:
        slot = first_slot(parameters, Int32(cute.arch.block_idx()[0]), tile)
        rows = scatter.own_rows(_targets(shared, tile), warp)
        return self.outlet.targets(parameters, slot, Int32(0), rows, warp)

    def copy_queries(self, parameters: Backward, work: Work, shared: Int32, warp: Int32) -> None:
        p, lane = parameters.call, ptx.lane()
        for half in range(2):
            row = 8 * warp + 4 * half + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target, flat = shared + memory.swizzled(row, lane & 7), dense_row(p, token, head)
            latent = latent_of(p, token, head)
            upstream = parameters.out_grad + flat * (2 * LATENT_DIM)
            for block in range(LATENT_BLOCKS):
                for at, source in ((QUERIES, latent), (OUT_GRAD, upstream)):
                    chunk = target + at + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(chunk, source + column + block * ROW_BYTES, size)
            if self.rope:
                rope = rope_of(p, token, head)
                memory.copy_or_clear_chunk(target + QUERIES + ROPE_BLOCK, rope + column, size)
            terms = parameters.terms + flat * 16
            memory.copy_or_clear_chunk(shared + TERMS + row * 16, terms, size, when=lane & 7 == 0)

    def start_tile(
        self,
        parameters: Backward,
        work: Work,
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
        if self.outlet.pieces:
            slot = first_slot(parameters, work.list, tile) + Int64(key)
            memory.store(parameters.targets + slot * 4, target, when=owns)
        gather.copy_rows(source, shared + KEYS, warp, None, fp8=False, rope=self.rope)
        memory.commit_copies()

    def write_probabilities(self, p: Attend, shared: Int32, warp: Int32, tile: Int32) -> None:
        """The second warpgroup finds them where their gradient will go."""
        scores = wgmma.dot_products(shared + QUERIES, shared + KEYS, self.blocks)
        seen = lists.read_mask(shared + MASKS, warp, self.queries)
        scores, terms = lists.masked(scores, seen, self.queries), _terms(shared, warp, 0)
        plain, weighted = [], []
        for first in range(0, len(scores), 2):
            lse, share = terms[first >> 1 & 1]
            pair = [ptx.exp2(ptx.fma(s, p.scale_log2, -lse)) for s in scores[first:][:2]]
            plain.append(ptx.pack_bf16(*pair))
            weighted.append(ptx.pack_bf16(*(value * share for value in pair)))
        blocks = {LOGIT_GRAD: wgmma.pin(plain, "r"), WEIGHTS: wgmma.pin(weighted, "r")}
        sync.named_barrier_sync(GRADIENT_SPENT, 256, when=tile > 0)
        for at, words in blocks.items():
            for step in range(4):
                address = wgmma.fragment_address(shared + at, warp, step)
                memory.store_matrices(address, words[4 * step :][:4])
        sync.fence_proxy_async()
        sync.named_barrier_arrive(PROBABILITIES_READY, 256)

    def write_logit_gradient(self, shared: Int32, warp: Int32) -> None:
        dots = wgmma.dot_products(shared + OUT_GRAD, shared + KEYS, LATENT_BLOCKS)
        terms = _terms(shared, warp, 8)
        factors = wgmma.pin(
            [ptx.fma(d, terms[i >> 1 & 1][0], -terms[i >> 1 & 1][1]) for i, d in enumerate(dots)]
        )
        sync.named_barrier_sync(PROBABILITIES_READY, 256)
        for step in range(4):
            address, pairs = wgmma.fragment_address(shared + LOGIT_GRAD, warp, step), []
            for index, word in enumerate(memory.load_matrices(address)):
                (low, high), first = ptx.unpack_bf16(word), 8 * step + 2 * index
                pairs.append(ptx.pack_bf16(low * factors[first], high * factors[first + 1]))
            memory.store_matrices(address, pairs)
        sync.fence_proxy_async()
        sync.named_barrier_arrive(GRADIENT_READY, 256)

    @cute.jit
    def differentiate_keys(self, parameters: Backward, shared: Int32, warp: Int32) -> None:
        tiles = settled(find_work(parameters.call, self.queries)).tiles
        for tile in cutlass.range(tiles, unroll=1):
            sync.named_barrier_sync(GRADIENT_READY, 256)
            running = _start_key_gradient(shared, 0, TILE, None)
            targets = self.targets(parameters, shared, warp, tile)
            for block in cutlass.range_constexpr(self.own_blocks):
                finished = wgmma.wait(running)
                if const_expr(block + 1 == self.own_blocks):
                    sync.named_barrier_arrive(GRADIENT_SPENT, 256, when=tile + 1 < tiles)
                traded = wgmma.pin(scatter.trade(finished))
                if const_expr(block + 1 < self.own_blocks):
                    running = _start_key_gradient(shared, block + 1, finished, tiles < 0)
                self.outlet.send(targets, block, traded)

    def write_query_gradient(
        self, parameters: Backward, work: Work, warp: Int32, group: int, q_grad: list[Float32]
    ) -> None:
        p, lane = parameters.call, ptx.lane()
        for half in range(2):
            row = 16 * (warp & 3) + 8 * half + (lane >> 2)
            token, head, real = query_of(p, work, self.queries, row)
            address = parameters.q_grad + dense_row(p, token, head) * (2 * self.width)
            address += Int64(group * LATENT_DIM + (lane & 3) * 4)
            for chunk in range(len(q_grad) // 4):
                pair = ptx.pack_bf16(*q_grad[4 * chunk + 2 * half :][:2])
                memory.store(address + 16 * chunk, pair, when=real)


def _targets(shared: Int32, tile: Int32) -> Int32:
    return shared + TARGETS + (tile & 1) * (TILE * 4)


def _terms(shared: Int32, warp: Int32, offset: int) -> list[list[Float32]]:
    """Two of the four terms of each of the thread's rows."""
    first = shared + TERMS + (16 * (warp & 3) + (ptx.lane() >> 2)) * 16 + offset
    return [memory.load_vector(first + half * 128, "ff") for half in range(2)]


def _add_to_query_gradient(total: list[Float32], shared: Int32, group: int) -> list[Float32]:
    """A product has at most 256 columns, so the rotary channels take one of their own."""
    total, updated = wgmma.pin(total), []
    wgmma.begin()
    for first in range(0, len(total), 128):
        keys = shared + KEYS + (4 * group + first // 32) * BLOCK_BYTES
        part = total[first:][:128]
        updated += wgmma.add_block_product(part, shared + LOGIT_GRAD, keys, transpose_a=False)
    wgmma.commit()
    return wgmma.wait(updated)


def _start_key_gradient(
    shared: Int32, block: int, spent: list[Float32] | int, never: Boolean | None
) -> list[Float32]:
    """Overwrites `spent`; left alone, the assembler spills for a second accumulator."""
    channels = shared + block * BLOCK_BYTES
    wgmma.begin()
    total = wgmma.add_block_product(
        spent, shared + LOGIT_GRAD, channels + QUERIES, transpose_a=True, keep=never
    )
    if block < LATENT_BLOCKS:
        upstream = channels + OUT_GRAD
        total = wgmma.add_block_product(total, shared + WEIGHTS, upstream, transpose_a=True)
    wgmma.commit()
    return total

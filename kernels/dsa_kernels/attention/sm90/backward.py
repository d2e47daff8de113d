"""The gradients of sparse attention for one block of 64 query rows.

A key costs 86 tensor-core cycles, but adding its 2,304 bytes of gradient to global memory costs
more, so the rate of atomic additions is the limit. They therefore cover whole cache lines, and
queries with few heads share united lists, so that a shared key is added to once.

The queries, the output's gradient and one tile fill shared memory. For each tile:

1. the first warpgroup recomputes the probabilities, and the second their gradient;
2. each of three warpgroups adds to 192 channels of the queries' gradient, which frees the tile;
3. while the next tile arrives, each computes and scatters 192 channels of the keys' gradient.

The keys' gradient is FP32, with each 16 channels in the order that `merge.py` describes.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90 import gather, lists
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, ROPE_BLOCK, TILE_BYTES
from dsa_kernels.attention.sm90.parameters import LATENT, ROPE, TILE, Attend, Backward
from dsa_kernels.attention.sm90.work import Work, find_work, query_of, settled
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES

QUERIES = 0
KEYS = QUERIES + TILE_BYTES
OUT_GRAD = KEYS + TILE_BYTES
WEIGHTS = OUT_GRAD + LATENT_BLOCKS * BLOCK_BYTES  # the probabilities that the sink leaves
LOGIT_GRAD = WEIGHTS + BLOCK_BYTES
TERMS = LOGIT_GRAD + BLOCK_BYTES  # four floats for each row; see `Backward`
TARGETS = TERMS + TILE * 16  # each key's row of kv, or -1; for two tiles
MASKS = TARGETS + 2 * TILE * 4
PROBABILITIES_READY = 1  # a numbered barrier
OWN_BLOCKS = 3


class Kernel:
    Parameters = Backward
    threads = 384
    resident_blocks = 1
    shared_bytes = MASKS + TILE

    def __init__(self, rope: bool, queries: int) -> None:
        self.rope, self.queries = rope, queries
        self.blocks, self.width = LATENT_BLOCKS + rope, LATENT + ROPE * rope

    @cute.kernel
    def run(self, parameters: Backward) -> None:
        sync.follow_previous_kernel()
        p, shared, warp = parameters.call, memory.shared_base(), ptx.warp()
        work, group = find_work(p, self.queries), warp >> 2
        entry = lists.read_entry(p, work, self.queries, warp & 7, 0)
        work = settled(work)
        if warp < 8:
            self.copy_queries(parameters, work, shared, warp)
            self.start_tile(p, work, shared, warp, entry, 0)

        q_grad = [Float32(0)] * (32 * OWN_BLOCKS)
        for tile in cutlass.range(work.tiles, unroll=1):
            entry = lists.read_entry(p, work, self.queries, warp & 7, tile + 1)
            memory.commit_copies()
            memory.wait_for_copies()
            sync.publish_to_tensor_cores()
            sync.block()
            if group == 0:
                self.write_probabilities(p, shared, warp)
            elif group == 1:
                self.write_logit_gradient(shared, warp)
            sync.publish_to_tensor_cores()
            sync.block()
            own_keys = shared + KEYS + group * (OWN_BLOCKS * BLOCK_BYTES)
            q_grad = _add_products(q_grad, shared + LOGIT_GRAD, own_keys, transpose_a=False)
            sync.block()
            if (warp < 8) & (tile + 1 < work.tiles):
                self.start_tile(p, work, shared, warp, entry, tile + 1)
            first = group * OWN_BLOCKS
            for block in cutlass.range(first, ptx.imin(first + OWN_BLOCKS, self.blocks), unroll=1):
                offset = shared + block * BLOCK_BYTES
                kv_grad = _add_products(TILE, shared + LOGIT_GRAD, offset + QUERIES)
                if block < LATENT_BLOCKS:
                    kv_grad = _add_products(kv_grad, shared + WEIGHTS, offset + OUT_GRAD)
                targets = shared + TARGETS + (tile & 1) * (TILE * 4)
                self.scatter(parameters.kv_grad + Int64(block * 256), targets, warp, kv_grad)
        memory.commit_copies()
        memory.wait_for_copies()  # of a block without keys
        self.write_query_gradient(parameters, work, warp, q_grad)

    def copy_queries(self, parameters: Backward, work: Work, shared: Int32, warp: Int32) -> None:
        p, lane = parameters.call, ptx.lane()
        for half in range(2):
            row = 8 * warp + 4 * half + (lane >> 3)
            token, head, real = query_of(p, work, self.queries, row)
            size, column = ptx.choose(real, 16, 0), Int64((lane & 7) * 16)
            target, flat = shared + memory.swizzled(row, lane & 7), token * Int64(p.heads) + head
            latent = p.q_latent + token * p.latent_token_stride + head * p.latent_head_stride
            upstream = parameters.out_grad + flat * (2 * LATENT)
            for block in range(LATENT_BLOCKS):
                for at, source in ((QUERIES, latent), (OUT_GRAD, upstream)):
                    chunk = target + at + block * BLOCK_BYTES
                    memory.copy_or_clear_chunk(chunk, source + column + block * ROW_BYTES, size)
            if self.rope:
                rope = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride
                memory.copy_or_clear_chunk(target + QUERIES + ROPE_BLOCK, rope + column, size)
            else:
                memory.store(target + KEYS + ROPE_BLOCK, 0, 0, 0, 0)
            terms = parameters.terms + flat * 16
            memory.copy_or_clear_chunk(shared + TERMS + row * 16, terms, size, when=lane & 7 == 0)

    def start_tile(
        self, p: Attend, work: Work, shared: Int32, warp: Int32, entry: list[Int32], tile: Int32
    ) -> None:
        row = lists.locate(p, work, self.queries, warp, Int32(-1), entry, tile)
        address, seen = lists.address_and_mask(p, self.queries, row)
        lists.store_mask(shared + MASKS, warp, seen)
        target = shared + TARGETS + ((tile & 1) * TILE + 8 * warp + ptx.lane()) * 4
        memory.store(target, ptx.choose(seen != 0, row.page, -1), when=ptx.lane() < 8)
        gather.copy_rows(address, seen != 0, shared + KEYS, warp, None, fp8=False, rope=self.rope)

    def write_probabilities(self, p: Attend, shared: Int32, warp: Int32) -> None:
        """The second warpgroup finds them where their gradient will go."""
        scores = _dot_products(shared + QUERIES, shared + KEYS, self.blocks)
        seen = lists.read_mask(shared + MASKS, warp, self.queries)
        scores, terms = lists.masked(scores, seen, self.queries), _terms(shared, warp)
        for step in range(4):
            plain, weighted = [], []
            for first in range(8 * step, 8 * step + 8, 2):
                lse, share = terms[first >> 1 & 1][:2]
                pair = [ptx.exp2(ptx.fma(s, p.scale_log2, -lse)) for s in scores[first:][:2]]
                plain.append(ptx.pack_bf16(*pair))
                weighted.append(ptx.pack_bf16(*(value * share for value in pair)))
            memory.store_matrices(_fragment(shared + LOGIT_GRAD, warp, step), plain)
            memory.store_matrices(_fragment(shared + WEIGHTS, warp, step), weighted)
        sync.pass_by(PROBABILITIES_READY, 256)

    def write_logit_gradient(self, shared: Int32, warp: Int32) -> None:
        dots = _dot_products(shared + OUT_GRAD, shared + KEYS, LATENT_BLOCKS)
        terms = _terms(shared, warp)
        sync.meet(PROBABILITIES_READY, 256)
        for step in range(4):
            address, pairs = _fragment(shared + LOGIT_GRAD, warp, step), []
            for index, word in enumerate(memory.load_matrices(address)):
                slope, baseline = terms[index & 1][2:]
                factors = [ptx.fma(d, slope, -baseline) for d in dots[8 * step + 2 * index :][:2]]
                low, high = ptx.unpack_bf16(word)
                pairs.append(ptx.pack_bf16(low * factors[0], high * factors[1]))
            memory.store_matrices(address, pairs)

    def scatter(self, first: Int64, targets: Int32, warp: Int32, values: list[Float32]) -> None:
        """Lanes of neighbouring rows trade halves, so that eight lanes add to one cache line."""
        lane = ptx.lane()
        odd = lane & 4 != 0
        first += Int64((lane & 7) * 16)
        for half in range(2):
            rows = memory.load_vector(
                targets + (16 * (warp & 3) + 8 * half + (lane >> 3) * 2) * 4, "rr"
            )
            for line in range(2):
                low, high = (
                    [values[16 * line + 8 * part + 2 * half + i] for i in (0, 1, 4, 5)]
                    for part in range(2)
                )
                traded = [ptx.exchange(x, 4) for x in _choose_all(odd, low, high)]
                parts = _choose_all(odd, traded, low), _choose_all(odd, high, traded)
                for row, part in zip(rows, parts, strict=True):
                    address = first + Int64(row) * (4 * self.width) + 128 * line
                    memory.add_to(address, part, when=row >= 0)

    def write_query_gradient(
        self, parameters: Backward, work: Work, warp: Int32, q_grad: list[Float32]
    ) -> None:
        p, lane, first_block = parameters.call, ptx.lane(), (warp >> 2) * OWN_BLOCKS
        for half in range(2):
            row = 16 * (warp & 3) + 8 * half + (lane >> 2)
            token, head, real = query_of(p, work, self.queries, row)
            address = parameters.q_grad + (token * Int64(p.heads) + head) * (2 * self.width)
            address += Int64(first_block * ROW_BYTES + (lane & 3) * 4)
            for chunk in range(8 * OWN_BLOCKS):
                pair = ptx.pack_bf16(*q_grad[4 * chunk + 2 * half :][:2])
                exists = real & (first_block + chunk // 8 < self.blocks)
                memory.store(address + 16 * chunk, pair, when=exists)


def _choose_all(condition: cutlass.Boolean, a: list[Float32], b: list[Float32]) -> list[Float32]:
    return [ptx.choose(condition, x, y, "f") for x, y in zip(a, b, strict=True)]


def _terms(shared: Int32, warp: Int32) -> list[list[Float32]]:
    first = shared + TERMS + (16 * (warp & 3) + (ptx.lane() >> 2)) * 16
    return [memory.load_vector(first + half * 128, "ffff") for half in range(2)]


def _fragment(block: Int32, warp: Int32, step: int) -> Int32:
    lane = ptx.lane()
    return block + memory.swizzled(16 * (warp & 3) + (lane & 15), 2 * step + (lane >> 4))


def _dot_products(rows: Int32, keys: Int32, blocks: int) -> list[Float32]:
    wgmma.begin()
    total: list[Float32] | int = TILE
    for step in range(4 * blocks):
        at = step // 4 * BLOCK_BYTES + step % 4 * wgmma.STEP_BYTES
        total = wgmma.multiply(total, wgmma.descriptor(rows, at), wgmma.descriptor(keys, at))
    wgmma.commit()
    assert isinstance(total, list)
    return wgmma.wait(total)


def _add_products(
    total: list[Float32] | int, a: Int32, b: Int32, *, transpose_a: bool = True
) -> list[Float32]:
    """Add `a`, a 64 x 64 block, or its transpose, times the 64 rows of `b`."""
    total = total if isinstance(total, int) else wgmma.pin(total)
    wgmma.begin()
    for step in range(4):
        left = wgmma.descriptor(a, step * (16 * ROW_BYTES if transpose_a else wgmma.STEP_BYTES))
        right = wgmma.descriptor(b, step * 16 * ROW_BYTES)
        total = wgmma.multiply(total, left, right, transpose_a=transpose_a, transpose_b=True)
    wgmma.commit()
    assert isinstance(total, list)
    return wgmma.wait(total)

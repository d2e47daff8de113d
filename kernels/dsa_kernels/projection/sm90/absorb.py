"""Finishes the queries: absorbs the keys' up-projection, rotates, and quantises the index queries.

A block either quantises some index queries of one token, or takes an eighth of one head: 64 latent
channels, whose weights it copies before the wait, and the RoPE of 8 tokens. The products are few,
so the tokens are simply padded to 64 rows.
"""

from cutlass import Boolean, Int32, Int64, cute

from dsa_kernels import formats
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.projection.sm90 import vectors
from dsa_kernels.projection.sm90.parameters import INDEX_ROWS, SLICES, TILE, Absorb
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared


class Kernel:
    threads = 128
    resident_blocks = 4

    def __init__(self, width: int) -> None:
        self.width, self.blocks = width, width // TILE
        self.head_columns = width + ROPE_DIM
        self.shared_bytes = 2 * self.blocks * BLOCK_BYTES

    @cute.kernel
    def run(self, p: Absorb) -> None:
        block = ptx.block_index()
        parts = ptx.imax((p.index_heads + INDEX_ROWS - 1) // INDEX_ROWS, 1)
        index = block - p.absorbing_blocks
        if index < 0:
            self.absorb(p, block // SLICES, block % SLICES)
        else:
            self.index_queries(p, index // parts, index % parts * INDEX_ROWS)

    def absorb(self, p: Absorb, unit: Int32, part: Int32) -> None:
        tile = unit // p.key.heads
        head, first_token = unit - tile * p.key.heads, tile * TILE
        weights, row, chunk = shared(), ptx.thread() >> 3, ptx.thread() & 7
        queries, own = weights + self.blocks * BLOCK_BYTES, memory.swizzled(row, chunk)
        source = (
            p.key.start + Int64(head) * p.key.head_stride + Int64(part * ROW_BYTES + chunk * 16)
        )
        for skipped in range(0, self.width, 16):
            at = source + Int64(row + skipped) * p.key.row_stride
            memory.copy_chunk(weights + own + skipped * ROW_BYTES, at)
        rope_token = first_token + 8 * part + row
        rotates = (row < 8) & (rope_token < p.tokens)
        turn = vectors.turn(p.rotary, ptx.choose(rotates, rope_token, 0), Boolean(True), rotates)
        sync.griddepcontrol_wait()
        rope_at = _at(p, rope_token, head * self.head_columns + self.width + 8 * chunk)
        rope = vectors.load_bf16(rope_at, rotates)
        for skipped in range(0, TILE, 16):
            token = first_token + row + skipped
            source = _at(p, token, head * self.head_columns + 8 * chunk)
            for block in range(self.blocks):
                target = queries + own + skipped * ROW_BYTES + block * BLOCK_BYTES
                memory.copy_chunk(target, source + block * ROW_BYTES, when=token < p.tokens)
        memory.commit_copies()
        target = p.rotated + Int64(rope_token * p.key.heads + head) * (2 * ROPE_DIM)
        memory.store(target + Int64(16 * chunk), *ptx.pack_pairs(turn(rope)), when=rotates)
        memory.wait_for_copies()
        sync.block()

        offsets = range(0, self.blocks * BLOCK_BYTES, BLOCK_BYTES)
        blocks = ((queries + at, weights + at) for at in offsets)
        total = wgmma.start_block_products(TILE, blocks, transpose_a=False)
        words, warp = ptx.pack_pairs(wgmma.wait(total)), ptx.thread() >> 5
        wgmma.store_fragments(queries, warp, words)  # over the warp's own, so rows leave whole
        sync.warp()
        for skipped in range(0, 16, 4):
            within = 16 * warp + skipped + (row & 3)
            token = first_token + within
            words = memory.load_vector(queries + memory.swizzled(within, chunk), "rrrr")
            target = p.absorbed + Int64(token * p.key.heads + head) * (2 * LATENT_DIM)
            memory.store(
                target + Int64(part * ROW_BYTES + 16 * chunk), *words, when=token < p.tokens
            )

    def index_queries(self, p: Absorb, token: Int32, first_head: Int32) -> None:
        lane = ptx.lane() & 15
        turn = vectors.turn(p.rotary, token, p.rotary.index_interleaved != 0, lane < 8)
        heads = [first_head + skipped + (ptx.thread() >> 4) for skipped in range(0, INDEX_ROWS, 8)]
        start = _at(p, token, p.key.heads * self.head_columns + 8 * lane)
        sync.griddepcontrol_wait()
        loaded = []
        for head in heads:
            row, real = Int64(token * p.index_heads + head), head < p.index_heads
            weight = memory.load(p.head_weights + row * 4, "f", when=real & (lane == 0))
            values = vectors.load_bf16(start + Int64(head * (2 * INDEX_DIM)), real)
            loaded.append((row, real, weight, values))
        for row, real, weight, values in loaded:
            codes, scale = vectors.quantised(turn(values), formats.MIN_INDEX_SCALE)
            memory.store(p.index_q + row * INDEX_DIM + Int64(8 * lane), *codes, when=real)
            weighted = weight * scale * p.head_scale
            memory.store(p.head_weights + row * 4, weighted, when=real & (lane == 0))


def _at(p: Absorb, token: Int32, column: Int32) -> Int64:
    return p.projected + (Int64(token) * Int64(p.columns) + Int64(column)) * 2

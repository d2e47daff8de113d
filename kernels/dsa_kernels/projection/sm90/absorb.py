"""Finishes the queries: absorbs the keys' up-projection, rotates, and quantises the index queries.

A block either absorbs 64 latent channels of one head, whose weights it copies before the wait, or
rotates some heads of one token. The products are few, so the tokens are simply padded to 64 rows.
"""

from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels import formats
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.projection.sm90 import vectors
from dsa_kernels.projection.sm90.parameters import INDEX_ROWS, ROPE_ROWS, SLICES, TILE, Absorb
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES


class Kernel:
    Parameters = Absorb
    threads = 128
    resident_blocks = 4

    def __init__(self, width: int) -> None:
        self.width, self.blocks = width, width // TILE
        self.head_columns = width + ROPE_DIM
        self.shared_bytes = 2 * self.blocks * BLOCK_BYTES

    @cute.kernel
    def run(self, p: Absorb) -> None:
        block = Int32(cute.arch.block_idx()[0])
        token = (block - p.absorbing_blocks) // p.blocks_per_token
        part = block - p.absorbing_blocks - token * p.blocks_per_token
        index_parts = (p.index_heads + INDEX_ROWS - 1) // INDEX_ROWS
        if block < p.absorbing_blocks:
            self.absorb(p, block // SLICES, block % SLICES)
        elif part < index_parts:
            self.index_queries(p, token, part * INDEX_ROWS)
        else:
            self.rotate(p, token, (part - index_parts) * ROPE_ROWS)

    def absorb(self, p: Absorb, unit: Int32, part: Int32) -> None:
        tile = unit // p.key.heads
        head, first_token = unit - tile * p.key.heads, tile * TILE
        weights, row, chunk = memory.shared_base(), ptx.thread() >> 3, ptx.thread() & 7
        queries, own = weights + self.blocks * BLOCK_BYTES, memory.swizzled(row, chunk)
        source = (
            p.key.start + Int64(head) * p.key.head_stride + Int64(part * ROW_BYTES + chunk * 16)
        )
        for skipped in range(0, self.width, 16):
            at = source + Int64(row + skipped) * p.key.row_stride
            memory.copy_chunk(weights + own + skipped * ROW_BYTES, at)
        sync.griddepcontrol_wait()
        for skipped in range(0, TILE, 16):
            token = first_token + row + skipped
            source = _at(p, token, head * self.head_columns + 8 * chunk)
            for block in range(self.blocks):
                target = queries + own + skipped * ROW_BYTES + block * BLOCK_BYTES
                memory.copy_chunk(target, source + block * ROW_BYTES, when=token < p.tokens)
        memory.commit_copies()
        memory.wait_for_copies()
        sync.block()

        total: list[Float32] | int = TILE
        wgmma.begin()
        for at in range(0, self.blocks * BLOCK_BYTES, BLOCK_BYTES):
            total = wgmma.add_block_product(total, queries + at, weights + at, transpose_a=False)
        wgmma.commit()
        assert isinstance(total, list)
        total, lane = wgmma.wait(total), ptx.lane()
        for half in (0, 1):
            token = first_token + 16 * (ptx.thread() >> 5) + 8 * half + (lane >> 2)
            target = p.absorbed + Int64(token * p.key.heads + head) * (2 * LATENT_DIM)
            target += Int64(part * ROW_BYTES + 4 * (lane & 3))
            for index, word in enumerate(vectors.packed(wgmma.row_of(total, half))):
                memory.store(target + 16 * index, word, when=token < p.tokens)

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

    def rotate(self, p: Absorb, token: Int32, first_head: Int32) -> None:
        lane = ptx.lane() & 7
        turn = vectors.turn(p.rotary, token, Boolean(True), Boolean(True))
        heads = [first_head + skipped + (ptx.thread() >> 3) for skipped in range(0, ROPE_ROWS, 16)]
        sync.griddepcontrol_wait()
        loaded = [
            vectors.load_bf16(
                _at(p, token, h * self.head_columns + self.width + 8 * lane), h < p.key.heads
            )
            for h in heads
        ]
        for head, values in zip(heads, loaded, strict=True):
            target = (
                p.rotated + Int64(token * p.key.heads + head) * (2 * ROPE_DIM) + Int64(16 * lane)
            )
            memory.store(target, *vectors.packed(turn(values)), when=head < p.key.heads)


def _at(p: Absorb, token: Int32, column: Int32) -> Int64:
    return p.projected + (Int64(token) * Int64(p.columns) + Int64(column)) * 2

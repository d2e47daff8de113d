"""S = KQ^T, with the keys dequantised in registers."""

from cutlass import Float32, Int32, Int64

from dsa_kernels.attention.sm90.forward.swap_ab.layout import (
    PITCH,
    QK,
    QK_WARPS,
    STAGES,
    Layout,
    start_product,
)
from dsa_kernels.attention.sm90.forward.transposed import BOOST, REMAINDER
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import Query, WorkTile
from dsa_kernels.formats import FP8_ROPE_OFFSET, FP8_SCALES_OFFSET, GROUP_SIZE, LATENT_DIM
from dsa_kernels.sm90 import e4m3, memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES, shared


class Qk(Layout):
    def copy_queries(self, p: Attend, work: WorkTile, count: Int32, warp: Int32) -> None:
        columns = [warp + first for first in range(0, self.columns, QK_WARPS)]
        queries = [self.read_queries(p, self.query_in(p, work, count, at)) for at in columns]
        for column, words in zip(columns, queries, strict=True):
            self.store_queries(column, words)
        sync.fence_proxy_async()
        sync.named_barrier_sync(QK, 32 * QK_WARPS)

    def read_queries(self, p: Attend, query: Query) -> list[Int32]:
        """Sixteen latent channels of a head, and for eight threads of each a rotary chunk."""
        lane, (token, head, real) = ptx.lane(), query
        source = p.q_latent.at(token, head) + Int64(lane * 32)
        words = memory.load_vector(source, "r" * 8, when=real)
        if self.rope:
            source = p.q_rope.at(token, head)
            words += memory.load_vector(source + Int64(lane * 16), "rrrr", when=real & (lane < 8))
        return words

    def store_queries(self, column: Int32, words: list[Int32]) -> None:
        """A lane finds four adjacent channels of a key in one word; the queries follow suit."""
        lane, boost = ptx.lane(), ptx.pack_bf16(REMAINDER, REMAINDER)
        boosted = [ptx.multiply_bf16x2(word, boost) for word in words[:8]]
        for half in range(2):
            target = shared((lane >> 2) * self.block_bytes)
            target += memory.swizzled(column, (lane & 3) * 2 + half)
            memory.store(target, *boosted[half::2])
        if self.rope:
            target = shared(LATENT_BLOCKS * self.block_bytes) + memory.swizzled(column, lane & 7)
            memory.store(target, *words[8:], when=lane < 8)

    def qk(self, warp: Int32, tile: Int32) -> list[Float32]:
        """Start the dot products of the thread's two keys."""
        lane, first = ptx.lane(), self.tile_at(tile)
        row = first + (16 * (warp & 3) + (lane & 15)) * PITCH + (lane >> 4) * 16
        scales = [memory.load_vector(scales_of(first, key), "ffff") for key in _keys(warp)]
        factors = [[ptx.pack_bf16(s * BOOST, s * BOOST) for s in own] for own in scales]
        dots: wgmma.Accumulator = self.columns
        upcoming = memory.load_matrices(row)
        for at in range(0, LATENT_DIM, 32):
            words = upcoming
            if at + 32 < LATENT_DIM:
                upcoming = memory.load_matrices(row + (at + 32))
            fragments = [
                [
                    e4m3.pair(words[i + half], byte, byte + 1, factors[half][at // GROUP_SIZE])
                    for byte in (0, 2)
                    for half in range(2)
                ]
                for i in (0, 2)
            ]
            dots = start_product(
                dots, fragments, shared(), at // 64 * self.block_bytes + at % 64 * 2
            )
        for at in range(0, ROW_BYTES * self.rope, 64):
            fragments = [memory.load_matrices(row + (FP8_ROPE_OFFSET + at + i)) for i in (0, 32)]
            dots = start_product(dots, fragments, shared(), LATENT_BLOCKS * self.block_bytes + at)
        assert not isinstance(dots, int)
        return list(dots)

    def masked(self, warp: Int32, tile: Int32, dots: list[Float32]) -> list[Float32]:
        """-inf for unseen keys. Rows that are not present hold stale bytes."""
        present = memory.load(shared(self.present_at) + (tile & (STAGES - 1)) * 16 + (warp & 3) * 4)
        seen = [present >> (key & 15) & 1 for key in _keys(warp)]
        if self.queries > 1:
            sync.wait(shared(self.masked_at), 0)
            entries = shared(self.union_at) + tile * (TILE * 4)
            masks = [memory.load(entries + key * 4) for key in _keys(warp)]
            seen = [mask & -there for mask, there in zip(masks, seen, strict=True)]
        return [
            ptx.choose(seen[i >> 1 & 1] & 1 << i // 4 * 8 // self.heads != 0, dot, -ptx.INF)
            for i, dot in enumerate(wgmma.wait(dots))
        ]


def _keys(warp: Int32) -> list[Int32]:
    return [16 * (warp & 3) + 8 * half + (ptx.lane() >> 2) for half in range(2)]


def scales_of(tile: Int32, key: Int32) -> Int32:
    return tile + key * PITCH + FP8_SCALES_OFFSET

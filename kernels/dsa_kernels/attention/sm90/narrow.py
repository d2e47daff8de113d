"""Sparse attention over FP8 rows for 8 or 16 heads, limited by reading 656 bytes a key.

That read takes 36 cycles a key on an H200; padding the heads to 64 and dequantising into shared
memory takes over 50. So here the operands are swapped: keys, and then channels, are the rows of
the products and heads their columns. The cache rows stay as they arrived, one bulk copy each, and
are widened in registers on the way to the tensor cores, at three integer instructions a pair.
The scales, being powers of two, are applied to the scores and the probabilities instead.

Each of four warpgroups takes every fourth tile with a buffer and a softmax of its own, so while
one waits for memory the others compute. Their results are merged at the end.
"""

from collections.abc import Sequence

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import gather, results
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS, Row, shifted_pair
from dsa_kernels.attention.sm90.parameters import FP8_ROPE_AT, FP8_SCALES_AT, LATENT, TILE, Attend
from dsa_kernels.attention.sm90.work import Work, find_work, query_of, settled
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES

WARPGROUPS = 4
SCALES = 4
PITCH = 656  # an odd number of chunks, so eight rows never share a bank
TILE_BYTES = TILE * PITCH
OUTPUT_PITCH = 4 * LATENT + 16
# Widened values are 2**120 too small. Queries and probabilities make up most of that, which keeps
# the products normal; they overflow only above 2**40.
BOOST = 2.0**88
REMAINDER = gather.EXPONENT_GAP / BOOST


class Kernel:
    Parameters = Attend
    threads = 128 * WARPGROUPS
    resident_blocks = 1

    def __init__(self, rope: bool, heads: int, prefetch: bool = False) -> None:
        self.rope, self.heads, self.prefetch = rope, heads, prefetch
        self.row_bytes = PITCH if rope else FP8_ROPE_AT
        self.batch = 8 if heads == 8 else 4  # products whose operands fit the registers at once
        self.block_bytes = heads * ROW_BYTES  # the queries are nine such blocks
        self.probabilities_at = (LATENT_BLOCKS + 1) * self.block_bytes  # a block for each scale
        self.tiles_at = self.probabilities_at + WARPGROUPS * SCALES * self.block_bytes
        self.maxima_at = self.tiles_at + WARPGROUPS * TILE_BYTES  # [warpgroup, head, warp]
        self.sums_at = self.maxima_at + WARPGROUPS * heads * 16
        self.ready_at = self.sums_at + WARPGROUPS * heads * 16
        self.shared_bytes = self.ready_at + WARPGROUPS * 8

    @cute.kernel
    def run(self, p: Attend) -> None:
        shared, warp, thread = memory.shared_base(), ptx.warp(), ptx.thread()
        sync.initialise(shared + self.ready_at + thread * 8, 4, when=thread < WARPGROUPS)
        sync.block()
        sync.follow_previous_kernel()
        work, group = find_work(p, 1), warp >> 2
        request = gather.table_row(p, work.token)
        indices = [_read_index(p, work, group + i * WARPGROUPS) for i in range(3)]
        queries = self.read_queries(p, work)
        rows = [_locate(p, work, request, indices[i], group + i * WARPGROUPS) for i in range(2)]
        work = settled(work)
        present = self.start_tile(p, shared, warp, rows[0], group < work.tiles)
        self.store_queries(shared, queries)
        sync.publish_to_tensor_cores()
        sync.block()

        row, index = rows[1], indices[2]
        columns = self.heads // 4  # the heads that a thread holds
        maxima, sums = [Float32(results.NO_MAXIMUM)] * columns, [Float32(0)] * columns
        total = [Float32(0)] * (LATENT_BLOCKS * 2 * columns)
        for tile in cutlass.range(group, work.tiles, WARPGROUPS, unroll=1):
            more = tile + WARPGROUPS < work.tiles
            upcoming = _locate(p, work, request, index, tile + 2 * WARPGROUPS)
            index = _read_index(p, work, tile + 3 * WARPGROUPS)
            sync.wait(shared + self.ready_at + group * 8, tile >> 2 & 1)
            if const_expr(self.prefetch):
                wanted = more & gather.exists(p, row) & (ptx.lane() < 16)
                memory.prefetch_bulk(gather.address_of(p, row), self.row_bytes, when=wanted)
            scores = self.score(p, shared, warp, present)
            maxima, sums, total = self.softmax(shared, warp, present, scores, maxima, sums, total)
            total = self.add_values(shared, warp, total)
            sync.meet(1 + group, 128)
            present, row = self.start_tile(p, shared, warp, row, more), upcoming
        self.pool(shared, warp, maxima, sums, total)
        sync.block()
        if thread < 32 * self.heads:
            self.write_results(p, work, shared)

    def read_queries(self, p: Attend, work: Work) -> list[Int32]:
        """Sixteen latent channels of a head, and for eight threads of each a rotary chunk."""
        lane = ptx.lane()
        token, head, real = query_of(p, work, 1, ptx.thread() >> 5)
        source = p.q_latent + token * p.latent_token_stride + head * p.latent_head_stride
        source += Int64(lane * 32)
        words = [w for at in (0, 16) for w in memory.load_vector(source + at, "rrrr", when=real)]
        if self.rope:
            source = p.q_rope + token * p.rope_token_stride + head * p.rope_head_stride
            words += memory.load_vector(source + Int64(lane * 16), "rrrr", when=real & (lane < 8))
        return words

    def store_queries(self, shared: Int32, words: list[Int32]) -> None:
        """A lane finds four adjacent channels of a key in one word; the queries follow suit."""
        lane, head = ptx.lane(), ptx.thread() >> 5
        boosted = [ptx.multiply_bf16x2(word, ptx.pack_bf16(BOOST, BOOST)) for word in words[:8]]
        for half in range(2):
            target = shared + (lane >> 2) * self.block_bytes
            target += memory.swizzled(head, (lane & 3) * 2 + half)
            memory.store(target, *boosted[half::2], when=head < self.heads)
        if self.rope:
            target = shared + LATENT_BLOCKS * self.block_bytes + memory.swizzled(head, lane & 7)
            memory.store(target, *words[8:], when=(head < self.heads) & (lane < 8))

    def tile_of(self, shared: Int32, warp: Int32) -> Int32:
        return shared + self.tiles_at + (warp >> 2) * TILE_BYTES

    def probabilities_of(self, shared: Int32, warp: Int32) -> Int32:
        return shared + self.probabilities_at + (warp >> 2) * (SCALES * self.block_bytes)

    def start_tile(self, p: Attend, shared: Int32, warp: Int32, row: Row, wanted: Boolean) -> Int32:
        """Copy the warp's 16 rows. Returns a bit for each that exists; the others are stale."""
        lane, ready = ptx.lane(), shared + self.ready_at + (warp >> 2) * 8
        copies = wanted & gather.exists(p, row) & (lane < 16)
        present = ptx.ballot(copies)
        sync.arrive_expecting(ready, ptx.count_bits(present) * self.row_bytes, when=lane == 0)
        sync.warp()
        target = self.tile_of(shared, warp) + (16 * (warp & 3) + lane) * PITCH
        memory.copy_bulk(target, gather.address_of(p, row), self.row_bytes, ready, when=copies)
        return present

    def read_scales(self, shared: Int32, warp: Int32, present: Int32) -> list[list[Float32]]:
        """Of the thread's two keys; zeros for a missing key."""
        first = self.tile_of(shared, warp) + (16 * (warp & 3) + (ptx.lane() >> 2)) * PITCH
        return [
            memory.load_vector(
                first + 8 * half * PITCH + FP8_SCALES_AT, "ffff", when=_has(present, half)
            )
            for half in range(2)
        ]

    def multiply(
        self, total: Sequence[Float32] | int, fragments: list[list[Int32]], b: Int32, offset: int
    ) -> list[Float32]:
        """Add the products of `fragments` with the steps that follow `b + offset`."""
        fragments = [wgmma.pin(fragment, "r") for fragment in fragments]
        wgmma.begin()
        for step, fragment in enumerate(fragments):
            at = offset + step // 4 * self.block_bytes + step % 4 * wgmma.STEP_BYTES
            total = wgmma.multiply(total, fragment, wgmma.descriptor(b, at))
        wgmma.commit()
        assert not isinstance(total, int)
        return wgmma.wait(total)

    def score(self, p: Attend, shared: Int32, warp: Int32, present: Int32) -> list[Float32]:
        """Scaled base-2 scores of two keys, laid out as an accumulator."""
        lane = ptx.lane()
        row = self.tile_of(shared, warp) + (16 * (warp & 3) + (lane & 15)) * PITCH
        row += (lane >> 4) * 16
        scores = [Float32(0)] * (self.heads // 2)
        if self.rope:
            fragments = [memory.load_matrices(row + FP8_ROPE_AT + 32 * step) for step in range(4)]
            scores = self.multiply(self.heads, fragments, shared, LATENT_BLOCKS * self.block_bytes)
        for scale in range(SCALES):
            dots: list[Float32] | int = self.heads
            for first in range(8 * scale, 8 * scale + 8, self.batch):
                steps = range(first, first + self.batch, 2)
                words = [w for step in steps for w in memory.load_matrices(row + 16 * step)]
                fragments = [
                    [shifted_pair(word, byte, byte + 1) for byte in (0, 2) for word in pair]
                    for pair in zip(words[::2], words[1::2], strict=True)
                ]
                dots = self.multiply(dots, fragments, shared, first // 4 * self.block_bytes)
            assert not isinstance(dots, int)
            factors = [s[scale] * REMAINDER for s in self.read_scales(shared, warp, present)]
            scores = [ptx.fma(d, factors[i >> 1 & 1], scores[i]) for i, d in enumerate(dots)]
        return [
            ptx.choose(_has(present, index >> 1 & 1), score * p.scale_log2, -ptx.INF, "f")
            for index, score in enumerate(scores)
        ]

    def head_cells(self, table: Int32, warp: Int32) -> list[Int32]:
        """In a [warpgroup, head, warp] table, the rows of the thread's heads."""
        first = table + ((warp >> 2) * self.heads + 2 * (ptx.lane() & 3)) * 16
        return [first + (column // 2 * 8 + column % 2) * 16 for column in range(self.heads // 4)]

    def softmax(
        self,
        shared: Int32,
        warp: Int32,
        present: Int32,
        scores: list[Float32],
        maxima: list[Float32],
        sums: list[Float32],
        total: list[Float32],
    ) -> tuple[list[Float32], list[Float32], list[Float32]]:
        lane, cells = ptx.lane(), self.head_cells(shared + self.maxima_at, warp)
        for column, cell in enumerate(cells):
            top = ptx.largest([s for i, s in enumerate(scores) if _column(i) == column])
            for distance in (4, 8, 16):
                top = ptx.fmax(top, ptx.exchange(top, distance))
            memory.store(cell + (warp & 3) * 4, ptx.fmax(top, maxima[column]), when=lane < 4)
        sync.meet(1 + (warp >> 2), 128)
        new_maxima = [ptx.largest(memory.load_vector(cell, "ffff")) for cell in cells]
        factors = [ptx.exp2(old - new) for old, new in zip(maxima, new_maxima, strict=True)]
        weights = [ptx.exp2(s - new_maxima[_column(i)]) for i, s in enumerate(scores)]
        sums = [value * factor for value, factor in zip(sums, factors, strict=True)]
        for index, weight in enumerate(weights):
            sums[_column(index)] += weight

        boosted = [weight * BOOST for weight in weights]
        scales = self.read_scales(shared, warp, present)
        pairs = [  # 8x8 matrices, by scale, group of heads and half
            ptx.pack_bf16(*(w * scales[first >> 1 & 1][scale] for w in boosted[first:][:2]))
            for scale in range(SCALES)
            for first in range(0, len(boosted), 2)
        ]
        target = self.probabilities_of(shared, warp)
        target += memory.swizzled((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
        for first in range(0, len(pairs), 4):
            memory.store_matrices(target + first * 4 * ROW_BYTES, pairs[first:][:4], transpose=True)
        sync.publish_to_tensor_cores()
        total = [value * factors[_column(i % len(scores))] for i, value in enumerate(total)]
        sync.meet(1 + (warp >> 2), 128)
        return new_maxima, sums, total

    def add_values(self, shared: Int32, warp: Int32, total: list[Float32]) -> list[Float32]:
        """In product b, a warp's rows r and r + 8 are channels 64b + 16 warp + 2r and + 1."""
        column = self.tile_of(shared, warp) + ptx.lane() * PITCH + (warp & 3) * 16
        size, updated = self.heads // 2, []
        for block in range(LATENT_BLOCKS):
            chunks = [column + 64 * block + key * PITCH for key in (0, 32)]
            words = [w for chunk in chunks for w in memory.load_matrices(chunk, transpose=True)]
            fragments = [
                [shifted_pair(word, byte, byte + 2) for word in pair for byte in (0, 1)]
                for pair in zip(words[::2], words[1::2], strict=True)
            ]
            part = wgmma.pin(total[block * size :][:size])
            weights = self.probabilities_of(shared, warp)
            updated += self.multiply(part, fragments, weights, block // 2 * self.block_bytes)
        return updated

    def pool(
        self,
        shared: Int32,
        warp: Int32,
        maxima: list[Float32],
        sums: list[Float32],
        total: list[Float32],
    ) -> None:
        """Leave the warpgroup's results in shared memory; outputs replace its tile."""
        lane = ptx.lane()
        for column, cell in enumerate(self.head_cells(shared + (warp & 3) * 4, warp)):
            value = sums[column]
            for distance in (4, 8, 16):
                value += ptx.exchange(value, distance)
            memory.store(cell + self.sums_at, value, when=lane < 4)
            memory.store(cell + self.maxima_at, maxima[column], when=lane < 4)
        first = self.tile_of(shared, warp) + 2 * (lane & 3) * OUTPUT_PITCH
        first += (warp & 3) * 64 + (lane >> 2) * 8
        for index in range(len(total)):
            if not index & 2:
                block, entry = divmod(index, self.heads // 2)
                at = (entry // 4 * 8 + entry % 2) * OUTPUT_PITCH + block * 256
                memory.store(first + at, total[index], total[index + 2])

    def write_results(self, p: Attend, work: Work, shared: Int32) -> None:
        """A thread merges 16 channels of one head."""
        thread = ptx.thread()
        row, step = (thread >> 8) * 8 + (thread & 7), thread >> 3 & 31
        cells = [shared + (group * self.heads + row) * 16 for group in range(WARPGROUPS)]
        maxima = [memory.load(cell + self.maxima_at, "f") for cell in cells]
        maximum = ptx.largest(maxima)
        weights = [ptx.exp2(own - maximum) for own in maxima]
        sums = [sum(memory.load_vector(cell + self.sums_at, "ffff")) for cell in cells]
        total = sum(value * weight for value, weight in zip(sums, weights, strict=True))
        token, head, real = query = query_of(p, work, 1, row)
        share = results.finish_row(p, work, query, maximum, total, step == 0)

        values = [Float32(0)] * 16
        for group, weight in enumerate(weights):
            source = shared + self.tiles_at + group * TILE_BYTES + row * OUTPUT_PITCH + step * 64
            part = [x for at in range(0, 64, 16) for x in memory.load_vector(source + at, "ffff")]
            values = [ptx.fma(x, weight * REMAINDER, v) for x, v in zip(part, values, strict=True)]
        values = [value * share for value in values]

        whole = p.partial_out == 0
        final = p.out + (token * Int64(p.heads) + head) * (2 * LATENT) + Int64(step * 32)
        pairs = [ptx.pack_bf16(*values[i:][:2]) for i in range(0, 16, 2)]
        for half in range(2):
            memory.store(final + 16 * half, *pairs[4 * half :][:4], when=real & whole)
        partial = p.partial_out + results.partial_row(p, work, token, head & ~7) * (4 * LATENT)
        partial += Int64((thread & 255) * 64)
        for quarter in range(4):  # in the order that merge.py reads
            four = [values[2 * quarter + i] for i in (0, 1, 8, 9)]
            memory.store(partial + 16 * quarter, *four, when=real & ~whole)


def _slot(work: Work, tile: Int32) -> Int32:
    return (work.first_tile + tile) * TILE + (ptx.thread() >> 5 & 3) * 16 + (ptx.lane() & 15)


def _read_index(p: Attend, work: Work, tile: Int32) -> Int32:
    slot = _slot(work, tile)
    address = p.indices + Int64(work.list) * p.indices_stride + Int64(slot * 4)
    return memory.load(address, when=slot < p.slots, otherwise=-1)


def _locate(p: Attend, work: Work, request: Int32, index: Int32, tile: Int32) -> Row:
    return gather.locate(p, request, ptx.choose(_slot(work, tile) < work.length, index, -1))


def _has(present: Int32, half: int) -> Boolean:
    return present >> (ptx.lane() >> 2) & 1 << 8 * half != 0


def _column(entry: int) -> int:
    """Which of the thread's heads an accumulator entry belongs to."""
    return entry // 4 * 2 + entry % 2

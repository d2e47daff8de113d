"""Swap-AB attention over FP8 rows for 8 or 16 heads, limited by reading 656 bytes a key.

That read takes 36 cycles a key on an H200; padding the heads to 64 and dequantising into shared
memory takes about 70. So here the operands are swapped: keys, and then channels, are the rows of
the products and heads their columns. The cache rows stay as they arrived, one bulk copy each, and
are converted in registers on the way to the tensor cores, at three integer instructions a pair.
The scales, being powers of two, are applied to the scores and the probabilities instead.

A producer warpgroup keeps the pipeline's stages filled. The consumers take tiles in turn, each with
a softmax of its own, and the epilogue combines their results.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.forward import epilogue
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.rows import Row
from dsa_kernels.attention.sm90.tile_scheduler import (
    WorkTile,
    current_work,
    dense_row,
    latent_of,
    query_of,
    rope_of,
    settled,
)
from dsa_kernels.formats import FP8_LATENT_BYTES, FP8_ROPE_OFFSET, FP8_SCALES_OFFSET, LATENT_DIM
from dsa_kernels.sm90 import e4m3, memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES

STAGES = 4
CONSUMERS = 15  # a named barrier; each warpgroup has one too
SCALES = 4
PITCH = FP8_LATENT_BYTES  # an odd number of chunks, so eight rows never share a bank
TILE_BYTES = TILE * PITCH
OUTPUT_PITCH = 4 * LATENT_DIM + 16
# Converted values are 2**120 too small. Q and P make up most of that, which keeps
# the products normal; they overflow only above 2**40.
BOOST = 2.0**88
REMAINDER = e4m3.EXPONENT_GAP / BOOST


class Tile(NamedTuple):
    rows: Int32
    present: Int32  # a bit for each of the warp's 16 rows; the others hold stale bytes
    empty: Int32  # the barrier that returns it to the producer


class Kernel:
    Parameters = Attend
    resident_blocks = 1

    def __init__(self, rope: bool, heads: int) -> None:
        self.rope, self.heads = rope, heads
        self.consumers = consumers = (
            3 if heads == 8 else 2
        )  # 16 heads spill with a third's registers
        self.threads = 128 * (consumers + 1)
        self.row_bytes = PITCH if rope else FP8_ROPE_OFFSET
        # A consumer only ever waits on barriers of its own, so it cannot mistake an older phase.
        self.turns = STAGES * consumers
        self.block_bytes = heads * ROW_BYTES  # the queries are nine such blocks
        self.probabilities_at = (LATENT_BLOCKS + 1) * self.block_bytes  # a block for each scale
        self.tiles_at = self.probabilities_at + consumers * SCALES * self.block_bytes
        self.maxima_at = self.tiles_at + STAGES * TILE_BYTES  # [warpgroup, head, warp]
        self.sums_at = self.maxima_at + consumers * heads * 16
        self.present_at = self.sums_at + consumers * heads * 16  # [stage, warp]
        self.full_at = self.present_at + STAGES * 16
        self.empty_at = self.full_at + self.turns * 8
        self.shared_bytes = self.empty_at + STAGES * 8

    @cute.kernel
    def run(self, p: Attend) -> None:
        shared, warp, thread = memory.shared_base(), ptx.warp(), ptx.thread()
        sync.initialise(shared + self.full_at + thread * 8, 4, when=thread < self.turns + STAGES)
        sync.block()
        sync.griddepcontrol_wait()
        if warp >= 4 * self.consumers:
            sync.set_registers(32 if self.consumers == 3 else 40, grow=False)
            self.produce(p, shared, warp & 3)
        else:
            sync.set_registers(160 if self.consumers == 3 else 232, grow=True)
            self.consume(p, shared, warp)

    @cute.jit
    def produce(self, p: Attend, shared: Int32, warp: Int32) -> None:
        """Indices run ahead of pages, and pages of copies, so no lookup is waited for."""
        work, lane = current_work(p, 1), ptx.lane()
        request = rows.table_row(p, work.token)
        indices = [_read_index(p, work, pair) for pair in range(3)]
        located = [_locate(p, work, request, indices[pair], pair) for pair in range(2)]
        row, upcoming, index = located[0], located[1], indices[2]
        work, turn = settled(work), Int32(0)
        for pair in cutlass.range((work.tiles + 1) >> 1, unroll=1):
            source, exists = rows.address_of(p.cache, row), rows.exists(p.cache, row)
            row, upcoming = upcoming, _locate(p, work, request, index, pair + 2)
            index = _read_index(p, work, pair + 3)
            for tile in cutlass.range(2 * pair, ptx.imin(2 * pair + 2, work.tiles), unroll=1):
                stage, full = tile & (STAGES - 1), shared + self.full_at + turn * 8
                present = ptx.ballot(exists) >> (tile & 1) * 16 & 0xFFFF
                sync.wait(shared + self.empty_at + stage * 8, ~tile >> 2 & 1)
                memory.store(
                    shared + self.present_at + stage * 16 + warp * 4, present, when=lane == 0
                )
                sync.arrive_expecting(
                    full, ptx.count_bits(present) * self.row_bytes, when=lane == 0
                )
                sync.warp()
                target = self.tile_at(shared, stage) + (16 * warp + (lane & 15)) * PITCH
                own = exists & (lane >> 4 == tile & 1)
                memory.copy_bulk(target, source, self.row_bytes, full, policy=p.kv_policy, when=own)
                turn = ptx.choose(turn == self.turns - 1, 0, turn + 1)

    @cute.jit
    def consume(self, p: Attend, shared: Int32, warp: Int32) -> None:
        work, consumer = current_work(p, 1), warp >> 2
        heads = [warp + first for first in range(0, self.heads, 4 * self.consumers)]
        queries = [self.read_queries(p, work, head) for head in heads]
        for i in cutlass.range_constexpr(len(heads)):
            self.store_queries(shared, heads[i], queries[i])
        sync.fence_proxy_async()
        sync.named_barrier_sync(CONSUMERS, 128 * self.consumers)

        work, columns = settled(work), self.heads // 4  # the heads that a thread holds
        maxima, sums = [Float32(ptx.NO_MAXIMUM)] * columns, [Float32(0)] * columns
        total = [Float32(0)] * (LATENT_BLOCKS * 2 * columns)
        taken = Int32(0)
        for index in cutlass.range(consumer, work.tiles, self.consumers, unroll=1):
            stage, turn = index & (STAGES - 1), (taken & (STAGES - 1)) * self.consumers + consumer
            sync.wait(shared + self.full_at + turn * 8, taken >> 2 & 1)
            present = memory.load(shared + self.present_at + stage * 16 + (warp & 3) * 4)
            tile = Tile(self.tile_at(shared, stage), present, shared + self.empty_at + stage * 8)
            scores = self.qk(p, shared, warp, tile)
            maxima, sums, total = self.softmax(shared, warp, tile, scores, maxima, sums, total)
            total = self.pv(shared, warp, tile, total)
            taken += 1
        sync.named_barrier_sync(CONSUMERS, 128 * self.consumers)
        self.pool(shared, warp, maxima, sums, total)
        sync.named_barrier_sync(CONSUMERS, 128 * self.consumers)
        for item in cutlass.range(ptx.thread(), 32 * self.heads, 128 * self.consumers, unroll=1):
            self.write_results(p, work, shared, item)

    def read_queries(self, p: Attend, work: WorkTile, row: Int32) -> list[Int32]:
        """Sixteen latent channels of a head, and for eight threads of each a rotary chunk."""
        lane = ptx.lane()
        token, head, real = query_of(p, work, 1, row)
        source = latent_of(p, token, head)
        source += Int64(lane * 32)
        words = [w for at in (0, 16) for w in memory.load_vector(source + at, "rrrr", when=real)]
        if self.rope:
            source = rope_of(p, token, head)
            words += memory.load_vector(source + Int64(lane * 16), "rrrr", when=real & (lane < 8))
        return words

    def store_queries(self, shared: Int32, head: Int32, words: list[Int32]) -> None:
        """A lane finds four adjacent channels of a key in one word; the queries follow suit."""
        lane = ptx.lane()
        boosted = [ptx.multiply_bf16x2(word, ptx.pack_bf16(BOOST, BOOST)) for word in words[:8]]
        for half in range(2):
            target = shared + (lane >> 2) * self.block_bytes
            target += memory.swizzled(head, (lane & 3) * 2 + half)
            memory.store(target, *boosted[half::2], when=head < self.heads)
        if self.rope:
            target = shared + LATENT_BLOCKS * self.block_bytes + memory.swizzled(head, lane & 7)
            memory.store(target, *words[8:], when=(head < self.heads) & (lane < 8))

    def tile_at(self, shared: Int32, stage: Int32) -> Int32:
        return shared + self.tiles_at + stage * TILE_BYTES

    def probabilities_of(self, shared: Int32, warp: Int32) -> Int32:
        return shared + self.probabilities_at + (warp >> 2) * (SCALES * self.block_bytes)

    def start_product(
        self, total: Sequence[Float32] | int, fragments: list[list[Int32]], b: Int32, offset: int
    ) -> list[Float32]:
        """Add the products of `fragments` with the steps that follow `b + offset`.

        Waits for the product before, whose fragments' registers the next call will take.
        """
        fragments = [wgmma.pin(fragment, "r") for fragment in fragments]
        wgmma.begin()
        for step, fragment in enumerate(fragments):
            total = wgmma.multiply(
                total, fragment, wgmma.descriptor(b, offset + step * wgmma.STEP_BYTES)
            )
        wgmma.commit()
        wgmma.wait_for_groups(1)
        assert not isinstance(total, int)
        return list(total)

    def qk(self, p: Attend, shared: Int32, warp: Int32, tile: Tile) -> list[Float32]:
        """Scaled base-2 scores of two keys, laid out as an accumulator."""
        lane = ptx.lane()
        row = tile.rows + (16 * (warp & 3) + (lane & 15)) * PITCH + (lane >> 4) * 16
        scores = [Float32(0)] * (self.heads // 2)
        running: list[Float32] = []
        for block in range(LATENT_BLOCKS + self.rope):
            if block < LATENT_BLOCKS:
                words = [w for at in (0, 32) for w in memory.load_matrices(row + 64 * block + at)]
                fragments = [
                    [e4m3.shifted_pair(word, byte, byte + 1) for byte in (0, 2) for word in pair]
                    for pair in zip(words[::2], words[1::2], strict=True)
                ]
            else:
                fragments = [memory.load_matrices(row + FP8_ROPE_OFFSET + 32 * i) for i in range(4)]
            dots = self.start_product(self.heads, fragments, shared, block * self.block_bytes)
            if running:
                scores = _add_scaled(scores, wgmma.pin(running), warp, tile, block - 1)
            running = dots
        scores = _add_scaled(scores, wgmma.wait(running), warp, tile, block)
        return [
            ptx.choose(_has(tile.present, index >> 1 & 1), score * p.scale_log2, -ptx.INF, "f")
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
        tile: Tile,
        scores: list[Float32],
        maxima: list[Float32],
        sums: list[Float32],
        total: list[Float32],
    ) -> tuple[list[Float32], list[Float32], list[Float32]]:
        lane, cells = ptx.lane(), self.head_cells(shared + self.maxima_at, warp)
        for column, cell in enumerate(cells):
            top = ptx.largest([s for i, s in enumerate(scores) if _column(i) == column])
            top = ptx.across_lanes(ptx.fmax, top, (4, 8, 16))
            memory.store(cell + (warp & 3) * 4, ptx.fmax(top, maxima[column]), when=lane < 4)
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        new_maxima = [ptx.largest(memory.load_vector(cell, "ffff")) for cell in cells]
        factors = [ptx.exp2(old - new) for old, new in zip(maxima, new_maxima, strict=True)]
        weights = [ptx.exp2(s - new_maxima[_column(i)]) for i, s in enumerate(scores)]
        sums = [value * factor for value, factor in zip(sums, factors, strict=True)]
        for index, weight in enumerate(weights):
            sums[_column(index)] += weight

        boosted = [weight * BOOST for weight in weights]
        scales = [  # zeros for a missing key
            memory.load_vector(_scale_at(warp, tile, half), "ffff", when=_has(tile.present, half))
            for half in range(2)
        ]
        pairs = [  # 8x8 matrices, by scale, group of heads and half
            ptx.pack_bf16(*(w * scales[first >> 1 & 1][scale] for w in boosted[first:][:2]))
            for scale in range(SCALES)
            for first in range(0, len(boosted), 2)
        ]
        target = self.probabilities_of(shared, warp)
        target += memory.swizzled((lane >> 4) * 8 + (lane & 7), 2 * (warp & 3) + (lane >> 3 & 1))
        for first in range(0, len(pairs), 4):
            memory.store_matrices(target + first * 4 * ROW_BYTES, pairs[first:][:4], transpose=True)
        sync.fence_proxy_async()
        total = [value * factors[_column(i % len(scores))] for i, value in enumerate(total)]
        sync.named_barrier_sync(1 + (warp >> 2), 128)
        return new_maxima, sums, total

    def pv(self, shared: Int32, warp: Int32, tile: Tile, total: list[Float32]) -> list[Float32]:
        """In product b, a warp's rows r and r + 8 are channels 64b + 16 warp + 2r and + 1."""
        column = tile.rows + ptx.lane() * PITCH + (warp & 3) * 16
        size, updated, total = self.heads // 2, [], wgmma.pin(total)
        for block in range(LATENT_BLOCKS):
            chunks = [column + 64 * block + key * PITCH for key in (0, 32)]
            words = [w for chunk in chunks for w in memory.load_matrices(chunk, transpose=True)]
            fragments = [
                [e4m3.shifted_pair(word, byte, byte + 2) for word in pair for byte in (0, 1)]
                for pair in zip(words[::2], words[1::2], strict=True)
            ]
            part = total[block * size :][:size]
            weights = self.probabilities_of(shared, warp)
            updated += self.start_product(part, fragments, weights, block // 2 * self.block_bytes)
        sync.warp()
        sync.arrive(tile.empty, when=ptx.lane() == 0)
        return wgmma.wait(updated)

    def pool(
        self,
        shared: Int32,
        warp: Int32,
        maxima: list[Float32],
        sums: list[Float32],
        total: list[Float32],
    ) -> None:
        """Leave the warpgroup's results in shared memory; outputs replace a tile."""
        lane = ptx.lane()
        for column, cell in enumerate(self.head_cells(shared + (warp & 3) * 4, warp)):
            value = ptx.across_lanes(add, sums[column], (4, 8, 16))
            memory.store(cell + self.sums_at, value, when=lane < 4)
            memory.store(cell + self.maxima_at, maxima[column], when=lane < 4)
        first = self.tile_at(shared, warp >> 2) + 2 * (lane & 3) * OUTPUT_PITCH
        first += (warp & 3) * 64 + (lane >> 2) * 8
        for index in range(len(total)):
            if not index & 2:
                block, entry = divmod(index, self.heads // 2)
                at = (entry // 4 * 8 + entry % 2) * OUTPUT_PITCH + block * 256
                memory.store(first + at, total[index], total[index + 2])

    def write_results(self, p: Attend, work: WorkTile, shared: Int32, item: Int32) -> None:
        """An item is 16 channels of one head."""
        row, step = (item >> 8) * 8 + (item & 7), item >> 3 & 31
        cells = [shared + (group * self.heads + row) * 16 for group in range(self.consumers)]
        maxima = [memory.load(cell + self.maxima_at, "f") for cell in cells]
        maximum = ptx.largest(maxima)
        weights = [ptx.exp2(own - maximum) for own in maxima]
        sums = [sum(memory.load_vector(cell + self.sums_at, "ffff")) for cell in cells]
        total = sum(value * weight for value, weight in zip(sums, weights, strict=True))
        token, head, real = query = query_of(p, work, 1, row)
        share = epilogue.finish_row(p, work, query, maximum, total, step == 0)

        values = [Float32(0)] * 16
        for group, weight in enumerate(weights):
            source = shared + self.tiles_at + group * TILE_BYTES + row * OUTPUT_PITCH + step * 64
            part = [x for at in range(0, 64, 16) for x in memory.load_vector(source + at, "ffff")]
            values = [ptx.fma(x, weight * REMAINDER, v) for x, v in zip(part, values, strict=True)]
        values = [value * share for value in values]

        whole = p.partial_out == 0
        final = p.out + dense_row(p, token, head) * (2 * LATENT_DIM) + Int64(step * 32)
        pairs = [ptx.pack_bf16(*values[i:][:2]) for i in range(0, 16, 2)]
        for half in range(2):
            memory.store(final + 16 * half, *pairs[4 * half :][:4], when=real & whole)
        partial = p.partial_out + epilogue.partial_row(p, work, token, head & ~7) * (4 * LATENT_DIM)
        partial += Int64((item & 255) * 64)
        for quarter in range(4):  # in the order that combine.py reads
            four = [values[2 * quarter + i] for i in (0, 1, 8, 9)]
            memory.store(partial + 16 * quarter, *four, when=real & ~whole)


def _scale_at(warp: Int32, tile: Tile, half: int) -> Int32:
    return tile.rows + (16 * (warp & 3) + 8 * half + (ptx.lane() >> 2)) * PITCH + FP8_SCALES_OFFSET


def _add_scaled(
    scores: list[Float32], dots: list[Float32], warp: Int32, tile: Tile, block: int
) -> list[Float32]:
    factors = [Float32(1)] * 2
    if block < LATENT_BLOCKS:
        scales = [memory.load(_scale_at(warp, tile, half) + block // 2 * 4, "f") for half in (0, 1)]
        factors = [scale * REMAINDER for scale in scales]
    return wgmma.pin([ptx.fma(d, factors[i >> 1 & 1], scores[i]) for i, d in enumerate(dots)])


def _slot(work: WorkTile, pair: Int32) -> Int32:
    """A producer warp looks up its 16 rows of two tiles at once."""
    tile = work.first_tile + 2 * pair + (ptx.lane() >> 4)
    return tile * TILE + (ptx.thread() >> 5 & 3) * 16 + (ptx.lane() & 15)


def _read_index(p: Attend, work: WorkTile, pair: Int32) -> Int32:
    slot = _slot(work, pair)
    address = p.indices + Int64(work.list) * p.indices_stride + Int64(slot * 4)
    return memory.load(address, when=slot < p.slots, otherwise=-1)


def _locate(p: Attend, work: WorkTile, request: Int32, index: Int32, pair: Int32) -> Row:
    return rows.locate(p.cache, request, ptx.choose(_slot(work, pair) < work.length, index, -1))


def _has(present: Int32, half: int) -> Boolean:
    return present >> (ptx.lane() >> 2) & 1 << 8 * half != 0


def _column(entry: int) -> int:
    """Which of the thread's heads an accumulator entry belongs to."""
    return entry // 4 * 2 + entry % 2

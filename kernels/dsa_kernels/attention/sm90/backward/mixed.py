"""`fused.py` for one chunk of queries, beside the segmented reduction of the chunk before.

The first blocks reduce for as long as the launch lasts, and the last ones finish what they leave.
Their warps draw rows from a counter, the spare word before the bounds. A row has one warp, so the
order of its sum is fixed. The partials pass through shared memory, since the L1 cache that it
leaves holds too few loads.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90.backward import fused
from dsa_kernels.attention.sm90.parameters import Mixed, SegmentedReduction
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import shared
from dsa_kernels.sm90.policies import READ_ONCE

ROWS = 4  # that a warp draws at a time
BATCH = 16  # partials that it has in flight


class Kernel:
    threads = fused.Kernel.threads

    def __init__(self, rope: bool, queries: int) -> None:
        self.fused = fused.Kernel(rope, queries, True)
        self.shared_bytes, self.partial_bytes = self.fused.shared_bytes, 2 * self.fused.width

    @cute.kernel
    def run(self, p: Mixed) -> None:
        sync.griddepcontrol_wait()
        unit = ptx.block_index() - p.leading
        if (unit >= 0) & (unit < p.chunk.units):
            self.fused.compute(p.chunk, unit)
        else:
            self.reduce(p.reduction, p.reduction.bounds - 4, p.chunk.call.cache.pages)

    @cute.jit
    def reduce(self, p: SegmentedReduction, counter: Int64, rows: Int32) -> None:
        warp, lane = ptx.warp(), ptx.lane()
        barrier, buffer = shared(warp * 8), shared(128) + warp * (BATCH * self.partial_bytes)
        sync.initialise(barrier, 1, when=lane == 0)
        sync.fence_proxy_async()
        sync.warp()
        first_row, parity = ptx.shuffle(_draw(counter), 0), Int32(0)
        while first_row < rows:
            following = _draw(counter)
            bounds = memory.load(
                p.bounds + Int64(ptx.imin(first_row + ptx.imin(lane, ROWS), rows)) * 4
            )
            last = ptx.shuffle(bounds, ROWS)
            place = _place(p, ptx.shuffle(bounds, 0), last)
            for index in cutlass.range(ROWS, unroll=1):
                start, end = ptx.shuffle(bounds, index), ptx.shuffle(bounds, index + 1)
                sums = [Float32(0)] * (20 if self.fused.rope else 16)
                for first in cutlass.range(start, end, BATCH, unroll=1):
                    count = ptx.imin(end - first, BATCH)
                    self.fetch(p, buffer, barrier, place, count)
                    place = _place(p, first + count, last)
                    sync.wait(barrier, parity)
                    for partial in cutlass.range(count, unroll=4):
                        sums = _plus(sums, buffer + partial * self.partial_bytes)
                    sync.warp()
                    parity ^= 1
                if start < end:
                    _add(p.dkv + Int64(first_row + index) * (4 * self.fused.width), sums)
            first_row = ptx.shuffle(following, 0)

    def fetch(
        self, p: SegmentedReduction, buffer: Int32, barrier: Int32, place: Int32, count: Int32
    ) -> None:
        lane, size = ptx.lane(), self.partial_bytes
        sync.arrive_expecting(barrier, count * size, when=lane == 0)
        sync.warp()
        target, source = buffer + lane * size, p.partial_dkv + Int64(place) * size
        memory.copy_bulk(target, source, size, barrier, policy=READ_ONCE, when=lane < count)


def _draw(counter: Int64) -> Int32:
    text = f"atom.global.add.u32 $0, [$1], {ROWS};"
    return ptx.emit(text, "r", "l", counter, when=ptx.lane() == 0, initial=[0])[0]


def _place(p: SegmentedReduction, first: Int32, end: Int32) -> Int32:
    index = first + ptx.lane()
    return memory.load(p.order + Int64(index) * 8, when=index < end)


def _plus(sums: list[Float32], partial: Int32) -> list[Float32]:
    """A lane takes 16 bytes of each half of the latent channels, and 8 of the rotary ones."""
    lane = ptx.lane()
    words = [x for at in (0, 512) for x in memory.load_vector(partial + at + lane * 16, "rrrr")]
    if len(sums) > 16:
        words += memory.load_vector(partial + 1024 + (lane & 15) * 8, "rr")
    values = ptx.unpack_bf16(*words)
    return [total + value for total, value in zip(sums, values, strict=True)]


def _add(row: Int64, sums: list[Float32]) -> None:
    """Undoes the order of `scatter.store`."""
    lane = ptx.lane()
    first = row + Int64((lane >> 3) * 256 + (lane & 7) * 16)
    for run in range(4):
        memory.add_to(first + run // 2 * 1024 + run % 2 * 128, sums[4 * run :][:4])
    if len(sums) > 16:
        address = row + Int64(2048 + (lane >> 1) * 16 + (lane & 1) * 128)
        memory.add_to(address, sums[16:], when=lane < 16)

"""Add each row's partials to its dKV, always in the same order. One thread block a row.

Reading the partials once is the limit. They take half the bytes of FP32 additions, and a quarter of
those of 64-bit fixed point.
"""

from operator import add

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90.parameters import SegmentedReduction
from dsa_kernels.sm90 import memory, ptx, sync

IN_FLIGHT = 8


class Kernel:
    threads = 96  # each takes 8 channels
    resident_blocks = 10

    @cute.kernel
    def run(self, p: SegmentedReduction) -> None:
        sync.griddepcontrol_wait()
        row, channel = Int64(ptx.block_index()), ptx.thread() * 8
        start, end = memory.load(p.bounds + row * 4), memory.load(p.bounds + row * 4 + 4)
        if (start < end) & (channel < p.width):
            place = (channel & -64) + (channel >> 1 & 31)  # see `scatter.store`
            address = p.dkv + (row * Int64(p.width) + Int64(place)) * 4
            sums = memory.load_vector(address, "ffff") + memory.load_vector(address + 128, "ffff")
            for first in cutlass.range(start, end, IN_FLIGHT, unroll=1):
                sums = _add_partials(p, sums, first, end, channel)
            memory.store(address, *sums[:4])
            memory.store(address + 128, *sums[4:])


def _add_partials(
    p: SegmentedReduction, sums: list[Float32], first: Int32, end: Int32, channel: Int32
) -> list[Float32]:
    order, own = p.order + Int64(first) * 8, p.partial_dkv + Int64(channel * 2)
    places = [memory.load(order + 8 * i, when=first + i < end) for i in range(IN_FLIGHT)]
    loaded = [
        memory.load_vector(own + Int64(place) * Int64(2 * p.width), "rrrr", when=first + i < end)
        for i, place in enumerate(places)
    ]
    for words in loaded:
        sums = list(map(add, sums, ptx.unpack_bf16(*words)))
    return sums

"""The state at every cut, from the segments' affine maps, in FP32.

The cuts come one after another, at about 3.5 microseconds each. A block therefore takes only a few
columns of a head's state, and loads a cut's map while it applies the one before.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.kda.sm90.parameters import COMBINE_COLUMNS, STATE_BYTES, WIDTH, Combine
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import shared

_GROUP_BYTES = 4 * COMBINE_COLUMNS * 4 + 16  # four rows, padded against bank conflicts
_BUFFER_BYTES = WIDTH // 4 * _GROUP_BYTES


class Kernel:
    """Four threads share a row: each sums a quarter of its terms, and keeps two of its columns."""

    threads = 4 * WIDTH
    shared_bytes = 2 * _BUFFER_BYTES

    @cute.kernel
    def run(self, p: Combine) -> None:
        row, quarter = ptx.thread() >> 2, ptx.thread() & 3
        own = (row >> 2) * _GROUP_BYTES + (row & 3) * (4 * COMBINE_COLUMNS) + quarter * 8
        sync.griddepcontrol_wait()
        entries = memory.load_vector(_entries(p, Int32(0)), "ff")
        loaded = _load(p, Int32(1))
        for cut in cutlass.range(1, p.cuts.count, unroll=1):
            before = shared((cut & 1) * _BUFFER_BYTES)
            memory.store(before + own, *entries)
            following = _load(p, cut + 1)
            sync.block()
            entries = _applied(loaded, before + quarter * _GROUP_BYTES)
            memory.store(_entries(p, cut), *entries)
            loaded = following


def _row(p: Combine, cut: Int32) -> Int64:
    head = ptx.block_index(1)
    return Int64(cut * p.heads + head) * STATE_BYTES + Int64((ptx.thread() >> 2) * (4 * WIDTH))


def _entries(p: Combine, cut: Int32) -> Int64:
    column = ptx.block_index() * COMBINE_COLUMNS + 2 * (ptx.thread() & 3)
    return p.cuts.states + _row(p, cut) + Int64(4 * column)


def _load(p: Combine, cut: Int32) -> list[Float32]:
    """Whether the cut continues the one before, two entries of B, and a quarter of a row of M."""
    exists = cut < p.cuts.count
    loaded = [memory.load(p.cuts.continues + Int64(4 * cut), "f", when=exists)]
    loaded += memory.load_vector(_entries(p, cut), "ff", when=exists)
    first = p.cuts.transitions + _row(p, cut) + Int64((ptx.thread() & 3) * 16)
    for offset in range(0, 4 * WIDTH, 64):
        loaded += memory.load_vector(first + offset, "ffff", when=exists)
    return loaded


def _applied(loaded: list[Float32], before: Int32) -> list[Float32]:
    """Without a cut to continue, M and the state before may hold anything."""
    continues, offsets, weights = ptx.bits(loaded[0]) != 0, loaded[1:3], loaded[3:]
    sums = [Float32(0)] * COMBINE_COLUMNS
    for index, weight in enumerate(weights):
        address = before + index // 4 * 4 * _GROUP_BYTES + index % 4 * 4 * COMBINE_COLUMNS
        row = memory.load_vector(address, "f" * 8)
        sums = [ptx.fma(weight, x, total) for x, total in zip(row, sums, strict=True)]
    for distance in (2, 1):
        sums = ptx.halved_sums(sums, distance)
    return [b + ptx.choose(continues, x, 0.0) for b, x in zip(offsets, sums, strict=True)]

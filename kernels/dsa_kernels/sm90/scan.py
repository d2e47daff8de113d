"""Sums and minima over a thread block. Each is one barrier, and uses a word for each warp."""

from cutlass import Int32

from dsa_kernels.sm90 import memory, ptx, sync

SHARED_BYTES = 32 * 4


def _exchange(value: Int32, scratch: Int32, threads: int, neutral: int) -> Int32:
    """Lane i gets warp i's `value`, as its last lane has it."""
    lane = ptx.lane()
    memory.store(scratch + (ptx.thread() >> 5) * 4, value, when=lane == 31)
    sync.block()
    return memory.load(scratch + lane * 4, when=lane < threads // 32, otherwise=neutral)


def sums_of_warps(value: Int32, scratch: Int32, threads: int) -> tuple[Int32, Int32]:
    """The sum of earlier warps' values, and of all. A barrier must pass before the next use."""
    totals = _exchange(value, scratch, threads, 0)
    earlier = ptx.choose(ptx.lane() < ptx.thread() >> 5, totals, 0)
    return ptx.warp_reduce("add", earlier), ptx.warp_reduce("add", totals)


def sums(value: Int32, scratch: Int32, threads: int) -> tuple[Int32, Int32]:
    """As `sums_of_warps`, for a value in every thread."""
    reached = ptx.warp_running_sum(value)
    earlier, total = sums_of_warps(reached, scratch, threads)
    return earlier + reached - value, total


def rank_bitmap(
    own: Int32, size: int, bitmap_at: int, ranks_at: int, scratch: Int32, threads: int
) -> Int32:
    """Store the number of set bits before each word of a bitmap, and return the total.

    A thread takes `size` bytes, which lie `own` past each of the two offsets.
    """
    ranks = [Int32(0)]
    for at in range(0, size, 16):
        for word in memory.load_vector(own + bitmap_at + at, "rrrr"):
            ranks.append(ranks[-1] + ptx.count_bits(word))
    earlier, total = sums(ranks[-1], scratch, threads)
    memory.store(own + ranks_at, *(earlier + rank for rank in ranks[:-1]))
    return total


def minimum(value: Int32, scratch: Int32, threads: int) -> Int32:
    """Has a second barrier, so `scratch` is free at once."""
    lowest = _exchange(ptx.warp_reduce("min", value), scratch, threads, 2**31 - 1)
    sync.block()
    return ptx.warp_reduce("min", lowest)

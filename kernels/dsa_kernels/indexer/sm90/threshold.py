"""The k-th highest of the values that a thread block holds in registers. NaN does not count.

One histogram with evenly spaced bins usually leaves a few values in the deciding bin, which are
then ranked directly. Rounding is monotonic, so the bins never misorder two values. When that bin
is crowded, or the range is tiny or infinite, three radix passes over the bits decide instead.
"""

from functools import reduce
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute, range_constexpr

from dsa_kernels.indexer.sm90 import holding
from dsa_kernels.indexer.sm90.holding import Held
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

BINS = 2048
FINALISTS = 256
ROUGHNESS = 64  # the most values in the bin that a rough cut leaves out
_ROUNDER = 2.0**23  # adding it leaves an integer in a float's low bits
_ROUNDER_BITS = 0x4B000000

_HISTOGRAM = 0  # one more bin takes what does not count, which is cheaper than a branch
_FINALISTS = _HISTOGRAM + BINS * 4 + 16
_WARP_TOTALS = _FINALISTS + FINALISTS * 4
_WARP_EXTREMES = _WARP_TOTALS + scan.SHARED_BYTES
_BIN = _WARP_EXTREMES + 32 * 8  # a `Bin`, then the number of finalists so far
_CUT = _BIN + 16
SHARED_BYTES = _CUT + 16


class Bin(NamedTuple):
    number: Int32
    wanted: Int32  # of its values
    size: Int32


class EvenBins(NamedTuple):
    slope: Float32
    offset: Float32
    usable: Boolean  # unless the range is tiny or infinite


class Cut(NamedTuple):
    """Keep what is above `value`, and the first `ties_kept` of the `ties` values equal to it."""

    value: Float32
    ties_kept: Int32
    ties: Int32


def bin_at(number: Int32) -> Int32:
    return shared(_HISTOGRAM) + number * 4


def _own_bins(threads: int) -> Int32:
    return bin_at(ptx.thread() * (BINS // threads))


def clear_histogram(threads: int) -> None:
    memory.store(_own_bins(threads), *[0] * (BINS // threads))


@cute.jit
def _own_extremes(held: Held) -> tuple[Float32, Float32]:
    low, high = Float32(ptx.INF), Float32(-ptx.INF)
    if held.any:
        low, high = reduce(ptx.fmin, held.values, low), reduce(ptx.fmax, held.values, high)
    return low, high


def warp_extremes(low: Float32, high: Float32) -> tuple[Int32, Int32]:
    """Two words to store for `joined_extremes`."""
    lowest = ptx.warp_reduce("min", ptx.ordered(ptx.bits(low)))
    return lowest, ptx.warp_reduce("max", ptx.ordered(ptx.bits(high)))


def joined_extremes(table: Int32, warps: int) -> tuple[Float32, Float32]:
    own = table + (ptx.lane() & (warps - 1)) * 8
    pairs = [memory.load_vector(own + 8 * at, "rr") for at in range(0, warps, 32)]
    lows, highs = zip(*pairs, strict=True)
    low = ptx.warp_reduce("min", reduce(ptx.imin, lows))
    high = ptx.warp_reduce("max", reduce(ptx.imax, highs))
    return ptx.from_bits(ptx.ordered(low)), ptx.from_bits(ptx.ordered(high))


def extremes(held: Held, threads: int) -> tuple[Float32, Float32]:
    own = shared(_WARP_EXTREMES) + (ptx.thread() >> 5) * 8
    memory.store(own, *warp_extremes(*_own_extremes(held)), when=ptx.lane() == 0)
    sync.block()
    return joined_extremes(shared(_WARP_EXTREMES), threads // 32)


def own_sizes(threads: int) -> list[Int32]:
    return memory.load_vector(_own_bins(threads), "r" * (BINS // threads))


def _announce_bin(first: Int32, sizes: list[Int32], left: Int32) -> None:
    found = Bin(first, left, sizes[0])
    for size in sizes[1:]:
        following = Bin(found.number + 1, found.wanted - found.size, size)
        found = Bin(*ptx.choose_each(found.wanted > found.size, following, found))
    memory.store(shared(_BIN), *found, 0)


@cute.jit
def _deciding_bin(wanted: Int32, threads: Constexpr) -> Bin:
    """The bin of the `wanted`-th value, or the last value if there are fewer. Clears the bins.

    Bin 0 holds the highest values. An empty histogram gives a bin of size 0.
    """
    sync.block()
    per_thread, thread = BINS // threads, ptx.thread()
    sizes = own_sizes(threads)
    clear_histogram(threads)
    earlier, total = scan.sums(sum(sizes), shared(_WARP_TOTALS), threads)
    left = ptx.imin(wanted, total) - earlier
    if ((left > 0) & (left <= sum(sizes))) | ((total == 0) & (thread == 0)):
        _announce_bin(thread * per_thread, sizes, left)
    sync.block()
    return Bin(*memory.load_vector(shared(_BIN), "rrrr")[:3])


def even_bins(low: Float32, high: Float32) -> EvenBins:
    spread = high - low
    slope = ptx.reciprocal(spread) * (4 - BINS)  # two spare bins at each end absorb rounding
    offset = ptx.fma(-high, slope, _ROUNDER + 2)
    usable = (spread > 1e-30) & (spread < 1e30) & (offset > 1.0) & (offset < 2 * _ROUNDER)
    return EvenBins(slope, offset, usable)


def rounded(values: list[Float32], bins: EvenBins) -> list[Float32]:
    """_ROUNDER plus each value's bin. Pinned, since recomputing is cheaper than keeping them."""
    slope = ptx.pinned(bins.slope)
    return [ptx.fma(value, slope, bins.offset) for value in values]


def as_rounded(number: Int32) -> Float32:
    return ptx.from_bits(number + _ROUNDER_BITS)


def count_evenly(values: list[Float32], bins: EvenBins) -> None:
    origin = ptx.shuffle(shared(_HISTOGRAM) - (_ROUNDER_BITS * 4 & 0x7FFFFFFF), 0)
    for value in rounded(values, bins):
        memory.increment(origin + ptx.bits(ptx.fmin(value, _ROUNDER + BINS)) * 4)


@cute.jit
def _rank_finalists(held: Held, bins: EvenBins, deciding: Bin) -> Cut:
    if held.any:
        target = as_rounded(deciding.number)
        inside = holding.positions_where(rounded(held.values, bins), "eq", target)
        while inside != 0:
            value = holding.reread(held.source, ptx.lowest_bit(inside))
            slot = memory.atomic("add.u32", shared(_BIN) + 12, 1)
            memory.store(shared(_FINALISTS) + slot * 4, value)
            inside &= inside - 1
    sync.block()
    if ptx.thread() < deciding.size:
        own = memory.load(shared(_FINALISTS) + ptx.thread() * 4, "f")
        higher, ties = Int32(0), Int32(0)
        for first in cutlass.range(0, deciding.size, 4, unroll=2):
            others = memory.load_vector(shared(_FINALISTS) + first * 4, "ffff")
            for i in range_constexpr(4):
                higher += Int32((first + i < deciding.size) & (others[i] > own))
                ties += Int32((first + i < deciding.size) & (others[i] == own))
        kept = deciding.wanted - higher
        memory.store(shared(_CUT), ptx.bits(own), kept, ties, 0, when=(kept > 0) & (kept <= ties))
    sync.block()
    words = memory.load_vector(shared(_CUT), "rrrr")
    return Cut(ptx.from_bits(words[0]), words[1], words[2])


def _descending(word: Int32) -> Int32:
    """Maps a float's bits to a word that, unsigned, falls as the float rises; and back."""
    return word ^ (~(word >> 31) & 0x7FFFFFFF)


def _count_digits(
    values: list[Float32], low: Float32, prefix: Int32, known: Int32, shift: Int32
) -> None:
    for x in values:
        # Pinned so that the keys are not all computed ahead of the loop and spilled.
        key = _descending(ptx.bits(ptx.pinned(x) + 0.0))  # -0 becomes +0
        counts = (ptx.pinned(x) >= low) & (key & known == prefix)
        digit = ptx.choose(counts, key >> shift & (BINS - 1), BINS)
        memory.increment(shared(_HISTOGRAM) + digit * 4)


@cute.jit
def _radix_cut(held: Held, low: Float32, k: Int32, threads: Constexpr) -> Cut:
    prefix, known, deciding = Int32(0), Int32(0), Bin(Int32(0), k, Int32(0))
    for step in cutlass.range(3, unroll=1):
        shift = ptx.imax(21 - 11 * step, 0)
        if held.any:
            _count_digits(held.values, low, prefix, known, shift)
        deciding = _deciding_bin(deciding.wanted, threads)
        prefix, known = prefix | deciding.number << shift, known | Int32(BINS - 1) << shift
    # With no values this is NaN, which nothing reaches.
    return Cut(ptx.from_bits(_descending(prefix)), deciding.wanted, deciding.size)


@cute.jit
def find_cut(
    held: Held,
    low: Float32,
    high: Float32,
    k: Int32,
    aim: Int32,
    roughly: Boolean,
    threads: Constexpr,
) -> Cut:
    """No value exceeds `high`, and the cut is not below `low`.

    The cut keeps `aim` values, or k if the histogram cannot separate them. `roughly` allows a cut
    at the edge of a bin, which keeps a few less than `aim`.
    """
    spread, deciding = high - low, Bin(Int32(0), Int32(0), Int32(0))
    bins = even_bins(low, high)
    slope, offset = bins.slope, bins.offset
    if bins.usable:
        if held.any:
            count_evenly(held.values, bins)
        deciding = _deciding_bin(aim, threads)
    edge = (_ROUNDER - offset + (Float32(deciding.number) - 0.75)) * (spread * (1 / (4 - BINS)))
    is_above_bin = ptx.bits(ptx.fma(edge, slope, offset)) < _ROUNDER_BITS + deciding.number
    cut = Cut(Float32(0), Int32(0), Int32(0))
    if roughly & (deciding.size > 0) & (deciding.size <= ROUGHNESS) & is_above_bin:
        cut = Cut(edge, Int32(0), Int32(0))
    elif (deciding.size > 0) & (deciding.size <= FINALISTS):
        cut = _rank_finalists(held, bins, deciding)
    else:
        cut = _radix_cut(held, low, k, threads)
    return cut

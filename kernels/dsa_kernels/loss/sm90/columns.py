"""Which columns a thread block of the loss takes, and the keys behind them.

The grid is (groups of queries, splits). A range is treated as a list whose entry c is c.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsa_kernels.loss.sm90.parameters import TILE, Columns
from dsa_kernels.sm90 import memory, ptx, scan
from dsa_kernels.sm90.strided import ByRow

ROWS_EACH = 4  # of a tile, that eight of 128 threads copy
_READS = 4  # of a list, that a thread keeps in flight


class Reach(NamedTuple):
    """Only the columns from `start` to `end` can count."""

    list: Int64
    start: Int32
    end: Int32


def reach_of(c: Columns, token: Int32) -> Reach:
    real = token < c.tokens
    ranged, offset = real & (c.indices.address == 0), Int64(token) * 4
    start = memory.load(c.starts + offset, when=ranged)
    end = memory.load(c.ends + offset, when=ranged, otherwise=ptx.choose(real, c.count, 0))
    bounds = (ptx.clamp(bound, c.count) for bound in (start, end))
    return Reach(c.indices.at(token), *bounds)


def key_at(c: Columns, reach: Reach, column: Int32) -> Int32:
    """Nothing here waits for the list. The result counts only if it `exists`."""
    inside = (column >= reach.start) & (column < reach.end)
    listed, own = inside & (c.indices.address != 0), ptx.choose(inside, column, -1)
    return memory.load(reach.list + Int64(column) * 4, when=listed, otherwise=own)


def exists(c: Columns, key: Int32) -> Boolean:
    return (key >= 0) & (key < c.keys)


@cute.jit
def reach_of_block(
    c: Columns, first: Int32, queries: Int32, scratch: Int32, threads: Constexpr
) -> Reach:
    """What the block's ranges cover, or its one list up to the last key. All threads call this."""
    own = reach_of(c, first + ptx.imin(ptx.lane(), queries - 1))
    end = ptx.warp_reduce("max", ptx.choose(own.start < own.end, own.end, 0))
    start = ptx.warp_reduce("min", ptx.choose(own.start < own.end, own.start, end))
    if c.indices.address != 0:
        reached = Int32(0)
        for column in cutlass.range(ptx.thread(), end, _READS * threads, unroll=1):
            reached = _past_last_key(c, own, column, threads, reached)
        end = -scan.minimum(-reached, scratch, threads)
    return Reach(own.list, start, end)


def _past_last_key(c: Columns, reach: Reach, first: Int32, step: int, reached: Int32) -> Int32:
    keys = [key_at(c, reach, first + read * step) for read in range(_READS)]
    for read, key in enumerate(keys):
        reached = ptx.choose(exists(c, key), first + read * step + 1, reached)
    return reached


def tiles_of_split(reach: Reach) -> tuple[Int32, Int32]:
    """The first tile and the number of tiles."""
    split, splits = ptx.block_index(1), ptx.grid_size(1)
    first = reach.start >> 6
    count = ((reach.end + (TILE - 1)) >> 6) - first
    begin, end = count * split // splits, count * (split + 1) // splits
    return ptx.shuffle(first + begin, 0), ptx.shuffle(end - begin, 0)


def first_own_row() -> Int32:
    return (ptx.thread() >> 3 & 15) * ROWS_EACH


def keys_to_copy(c: Columns, reach: Reach, tile: Int32) -> list[Int32]:
    return [key_at(c, reach, tile * TILE + first_own_row() + row) for row in range(ROWS_EACH)]


def copy_keys(c: Columns, keys: list[Int32], source: ByRow, tile: Int32, blocks: int) -> None:
    """One warpgroup starts copying a tile. Missing keys become zeros."""
    chunk = ptx.lane() & 7
    for row, key in enumerate(keys):
        present = exists(c, key)
        address = source.at(ptx.choose(present, key, 0)) + Int64(chunk * 16)
        target = tile + memory.swizzled(first_own_row() + row, chunk)
        memory.copy_row(target, address, ptx.choose(present, 16, 0), blocks)

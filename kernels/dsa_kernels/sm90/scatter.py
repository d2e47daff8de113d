"""Add the rows of an accumulator of 32 or 64 columns to scattered rows of global memory.

Atomic additions are fastest when they cover whole cache lines, so lanes of neighbouring rows first
trade halves. Of every 16 columns, places 4c to 4c + 3 then receive 2c, 2c + 1, 2c + 8 and 2c + 9.
`sums.py` has the host's side, and the layout of the fixed-point sums.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.sm90 import memory, ptx, wgmma


class Target(NamedTuple):
    """Where a thread adds in one row, if that row exists."""

    address: Int64
    exists: Boolean
    scale: Float32 | None = None


def _own_keys(warp: Int32) -> list[Int32]:
    first = 16 * (warp & 3) + (ptx.lane() >> 3) * 2
    return [first + offset for offset in (0, 1, 8, 9)]


def own_rows(table: Int32, warp: Int32) -> list[Int32]:
    """The thread's four, from a table of 64 row numbers or -1."""
    pairs = _own_keys(warp)[::2]
    return [row for key in pairs for row in memory.load_vector(table + 4 * key, "rr")]


def targets(sums: Int64, width: int, rows: list[Int32], scales: Int64 | None) -> list[Target]:
    """The sums are in FP32, or with `scales`, one for each row, in fixed point."""
    size = 4 if scales is None else 8
    first = sums + Int64((ptx.lane() & 7) * (16 if scales is None else 8))
    return [
        Target(
            first + Int64(row) * (size * width),
            row >= 0,
            None if scales is None else memory.load(scales + Int64(row) * 4, "f", when=row >= 0),
        )
        for row in rows
    ]


def partial_targets(partials: Int64, width: int, rows: list[Int32], warp: Int32) -> list[Target]:
    """For `store`: each of the tile's keys has a BF16 row of its own in `partials`."""
    first = partials + Int64((ptx.lane() & 7) * 16)
    keys = zip(_own_keys(warp), rows, strict=True)
    return [Target(first + Int64(key * 2 * width), row >= 0) for key, row in keys]


def trade(total: Sequence[Float32]) -> list[Float32]:
    """For each of the four targets, four values of every 32 columns."""
    return [x for half in range(2) for x in _traded(wgmma.row_of(total, half), 4)]


def _traded(row: list[Any], run: int) -> list[Any]:
    """Of two lanes, one ends up with both rows' even runs of values and the other with the odd."""
    odd = ptx.lane() & 4 != 0
    low, high = ([x for i, x in enumerate(row) if i // run % 2 == part] for part in (0, 1))
    received = [ptx.exchange(x, 4) for x in ptx.choose_each(odd, low, high)]
    return ptx.choose_each(odd, received, low) + ptx.choose_each(odd, high, received)


def add(rows: Sequence[Target], block: int, traded: list[Float32]) -> None:
    """`block` counts in the accumulator's own width."""
    each = len(traded) // 16
    for run in range(4 * each):
        (address, exists, scale), values = rows[run // each], traded[4 * run :][:4]
        column = 32 * (each * block + run % each)
        if scale is None:
            memory.add_to(address + 4 * column, values, when=exists)
        else:
            for place, value in enumerate(values):
                memory.add_rounded(address + 8 * (column + 8 * place), value * scale, when=exists)


def rounded(total: Sequence[Float32]) -> list[Int32]:
    """For `store`, which then has half as much to trade."""
    return wgmma.pin(ptx.pack_pairs(total))


def store(rows: Sequence[Target], block: int, pairs: list[Int32]) -> None:
    """Instead of adding. 16 bytes hold the four places from 4c, and then those from 32 + 4c."""
    for half in range(2):
        words = _traded(pairs[half::2], 2)
        for (address, exists, _), four in zip(
            rows[2 * half :], (words[:4], words[4:]), strict=False
        ):
            memory.store(address + 128 * block, *four, when=exists, streaming=True)

"""Add the rows of a 64 x 64 accumulator to scattered rows of global memory.

Atomic additions are fastest when they cover whole cache lines, so lanes of neighbouring rows first
trade halves. Of every 16 columns, places 4c to 4c + 3 then receive 2c, 2c + 1, 2c + 8 and 2c + 9.
`sums.py` has the host's side, and the layout of the fixed-point sums.
"""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.sm90 import memory, ptx


def own_rows(table: Int32, warp: Int32) -> list[Int32]:
    """The four entries of a table of 64 row numbers that this thread adds to."""
    first = table + (16 * (warp & 3) + (ptx.lane() >> 3) * 2) * 4
    return [row for half in range(2) for row in memory.load_vector(first + 32 * half, "rr")]


def trade(values: Sequence[Float32]) -> list[list[Float32]]:
    """Four values for each half of the columns of each of `own_rows`."""
    odd, pieces = ptx.lane() & 4 != 0, {}
    for half in range(2):
        for line in range(2):
            low, high = (
                [values[16 * line + 8 * part + 2 * half + i] for i in (0, 1, 4, 5)]
                for part in range(2)
            )
            traded = [ptx.exchange(x, 4) for x in _choose_all(odd, low, high)]
            pieces[2 * half, line] = _choose_all(odd, traded, low)
            pieces[2 * half + 1, line] = _choose_all(odd, high, traded)
    return [pieces[place] for place in sorted(pieces)]


def add(
    sums: Int64,
    width: int,
    block: Int32 | int,
    rows: Sequence[Int32],
    pieces: Sequence[Sequence[Float32]],
    scale: Float32 | None,
) -> None:
    """Add to one block of 64 columns, in FP32 or else in fixed point. Negative rows are skipped."""
    size = 4 if scale is None else 8
    first = sums + Int64(block * (64 * size) + (ptx.lane() & 7) * (16 if scale is None else 8))
    for index, piece in enumerate(pieces):
        row = rows[index // 2]
        address = first + Int64(row) * (size * width) + index % 2 * 32 * size
        if scale is None:
            memory.add_to(address, piece, when=row >= 0)
        else:
            for place, value in enumerate(piece):
                memory.add_rounded(address + 64 * place, value * scale, when=row >= 0)


def _choose_all(condition: Boolean, a: list[Float32], b: list[Float32]) -> list[Float32]:
    return [ptx.choose(condition, x, y, "f") for x, y in zip(a, b, strict=True)]

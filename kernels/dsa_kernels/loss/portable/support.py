"""How the kernels read a `Support`: as a tuple of their arguments.

It is `(indices, starts, ends, indices_stride, rows, columns, key_count)`, with None for the
tensors of the other form.
"""

import triton
import triton.language as tl


@triton.jit
def column_range(support: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The columns [start, end) of one row or several. An empty range is [columns, 0)."""
    indices, starts, ends, _, rows, columns, _ = support
    if indices is None:
        start = tl.maximum(tl.load(starts + row, row < rows, 0), 0)
        end = tl.minimum(tl.load(ends + row, row < rows, 0), columns)
    else:
        start, end = tl.zeros_like(row), tl.where(row < rows, columns, 0)
    return tl.where(start < end, start, columns), tl.where(start < end, end, 0)


@triton.jit
def locate(
    support: tl.tuple, row: tl.tensor, columns: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The int64 rows of the keys in these columns, and which of them exist."""
    indices, _, _, indices_stride, _, _, key_count = support
    positions, exists = columns, columns < end
    if indices is not None:
        positions = tl.load(indices + row * indices_stride + columns, exists, -1)
        exists = (positions >= 0) & (positions < key_count)
    return positions.to(tl.int64), exists

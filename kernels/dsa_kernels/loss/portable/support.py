"""How the kernels read a `Support`, and how its work is split among blocks.

Those that take either form get the tuple `(indices, starts, ends, indices_stride, rows, columns,
key_count)`, with None for the tensors of the other form.
"""

import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable import gpu

ROW_MULTIPLE = tl.constexpr(128)  # pads the dense kernels' matrices, so that tiles need no mask
_BLOCKS_PER_MULTIPROCESSOR = 8  # four waves, so that the last, partial one costs little


def splits_for(q: Tensor, blocks: int, most: int) -> int:
    wanted = _BLOCKS_PER_MULTIPROCESSOR * gpu.describe(q.device).multiprocessors
    return max(1, min(wanted // blocks, most))


def total(shares: Tensor) -> Tensor:
    return shares[0] if len(shares) == 1 else shares.sum(0)


@triton.jit
def row_offsets(row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Where rows start in a padded matrix."""
    return row.to(tl.int64) * tl.cdiv(columns, ROW_MULTIPLE) * ROW_MULTIPLE


@triton.jit
def key_range(
    starts: tl.tensor, ends: tl.tensor, row: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The keys [start, end) of one row or several. An empty range is [columns, 0)."""
    start = tl.maximum(tl.load(starts + row, row < rows, 0), 0)
    end = tl.minimum(tl.load(ends + row, row < rows, 0), columns)
    return tl.where(start < end, start, columns), tl.where(start < end, end, 0)


@triton.jit
def column_range(support: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `key_range`, for either form."""
    indices, starts, ends, _, rows, columns, _ = support
    if indices is None:
        start, end = key_range(starts, ends, row, rows, columns)
    else:
        start, end = tl.where(row < rows, 0, columns), tl.where(row < rows, columns, 0)
    return start, end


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

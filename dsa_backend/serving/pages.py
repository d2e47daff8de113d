"""Views a pool of large blocks as smaller pages, since Hopper's kernels need a power of two.

An engine makes a block as large as a recurrent state, and puts other layers' blocks between one and
the next. So in the view a page begins every so many elements, and pages may overlap. A table of its
own picks those that lie within the requests' blocks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENTRIES = 1024


def subdivided(blocks: Tensor, size: int) -> Tensor:
    """[P, block, ...] as pages of `size` rows."""
    if blocks.shape[1] == size:
        return blocks
    parts, between, within = _distances(blocks, size)
    count = (len(blocks) - 1) * between + (parts - 1) * within + 1
    strides = blocks.stride(0) // between, *blocks.stride()[1:]
    return blocks.as_strided((count, size, *blocks.shape[2:]), strides)


def subdivided_table(block_table: Tensor, blocks: Tensor, size: int) -> Tensor:
    """The table that goes with `subdivided(blocks, size)`, made anew for one call."""
    if blocks.shape[1] == size:
        return block_table
    (parts, *distances), (requests, width) = _distances(blocks, size), block_table.shape
    table = block_table.new_empty(requests, width * parts)
    with torch.cuda.device_of(table):
        dsa_subdivide_table[requests, triton.cdiv(width * parts, _ENTRIES)](
            *(block_table, block_table.stride(0), table, width * parts, parts, *distances),
            ENTRIES=_ENTRIES,
        )
    return table


class PageTable:
    """The same table for all of a step's layers, in a buffer that persists for CUDA graphs."""

    def __init__(self, blocks: Tensor, size: int, requests: int, columns: int) -> None:
        parts, self._between, within = _distances(blocks, size)
        self._block = blocks.shape[1]
        self._within = torch.arange(parts, dtype=torch.int32, device=blocks.device) * within
        self._table = self._within.new_zeros((requests, columns, parts))

    def fill(self, block_table: Tensor, longest: int | None = None) -> Tensor:
        """Translate the blocks that hold the first `longest` tokens, or all."""
        used = None if longest is None else -(-longest // self._block)
        table = self._table[: len(block_table)]
        torch.add(
            self._within, block_table[:, :used, None], alpha=self._between, out=table[:, :used]
        )
        return table.flatten(1)


def _distances(blocks: Tensor, size: int) -> tuple[int, int, int]:
    """A block's number of parts, and the view's pages from block to block and from part to part."""
    parts, rest = divmod(blocks.shape[1], size)
    if rest:
        raise ValueError(
            f"blocks of {blocks.shape[1]} rows do not divide into pages of {size} rows"
        )
    if parts == 1:
        return 1, 1, 1
    between, within = blocks.stride(0), size * blocks.stride(1)
    unit = math.gcd(between, within)
    return parts, between // unit, within // unit


# Nothing is specialised on, so that this compiles once.
@triton.jit(do_not_specialize=list(range(7)))
def dsa_subdivide_table(
    large: tl.tensor,
    stride: int,
    small: tl.tensor,
    width: int,
    parts: int,
    between: int,
    within: int,
    ENTRIES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    page = tl.load(large + request * stride + columns // parts, mask=columns < width)
    entries = page * between + columns % parts * within
    tl.store(small + request * width + columns, entries, mask=columns < width)

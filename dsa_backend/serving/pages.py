"""Views a pool of large pages as smaller ones, since Hopper's kernels need a power of two.

Other layers' pages may lie between a pool's. The view spans them, and no table names them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENTRIES = 1024


def subdivided(pages: Tensor, size: int) -> Tensor:
    """[P, page, ...] as pages of `size` rows."""
    if pages.shape[1] == size:
        return pages
    count = (len(pages) - 1) * _distance(pages, size) + pages.shape[1] // size
    strides = size * pages.stride(1), *pages.stride()[1:]
    return pages.as_strided((count, size, *pages.shape[2:]), strides)


def subdivided_table(block_table: Tensor, pages: Tensor, size: int) -> Tensor:
    """The table that goes with `subdivided(pages, size)`."""
    if pages.shape[1] == size:
        return block_table
    parts, (requests, width) = pages.shape[1] // size, block_table.shape
    table = block_table.new_empty(requests, width * parts)
    with torch.cuda.device_of(table):
        dsa_subdivide_table[requests, triton.cdiv(width * parts, _ENTRIES)](
            *(block_table, block_table.stride(0), table, width * parts),
            *(parts, _distance(pages, size)),
            ENTRIES=_ENTRIES,
        )
    return table


def _distance(pages: Tensor, size: int) -> int:
    """From one large page to the next, in small ones."""
    distance, rest = divmod(pages.stride(0), size * pages.stride(1))
    if rest or pages.shape[1] % size:
        raise ValueError(
            f"pages of shape {tuple(pages.shape)} and strides {pages.stride()} do not divide "
            f"into pages of {size} rows"
        )
    return distance


# Nothing is specialised on, so that this compiles once.
@triton.jit(do_not_specialize=list(range(6)))
def dsa_subdivide_table(
    large: tl.tensor,
    stride: int,
    small: tl.tensor,
    width: int,
    parts: int,
    distance: int,
    ENTRIES: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * ENTRIES + tl.arange(0, ENTRIES)
    page = tl.load(large + request * stride + columns // parts, mask=columns < width)
    entries = page * distance + columns % parts
    tl.store(small + request * width + columns, entries, mask=columns < width)

"""Adds to a selection of whole blocks the unfinished one, which holds the query itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 8


def prepend(selected: Tensor, positions: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lists [T, k + 1], their lengths and the queries' ends.

    `selected` is [T, k], with its -1s last. A padding row has the position -1, and sees nothing.
    """
    count, k = selected.shape
    lists, (lengths, ends) = selected.new_empty(count, k + 1), selected.new_empty(2, count)
    with torch.cuda.device_of(selected):
        dsa_prepend_open_block[(triton.cdiv(count, _ROWS),)](
            *(selected, selected.stride(0), positions, lists, lengths, ends, count),
            K=k,
            BLOCK=block,
            ROWS=_ROWS,
            COLUMNS=triton.next_power_of_2(k),
        )
    return lists, lengths, ends


# Nothing is specialised on, so that this compiles once.
@triton.jit(do_not_specialize=list(range(7)))
def dsa_prepend_open_block(
    selected: tl.tensor,
    stride: int,
    positions: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    count: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, exists = tl.arange(0, COLUMNS)[None, :], rows < count
    end = (tl.load(positions + rows, mask=exists, other=-1) + 1).to(tl.int32)
    whole = end // BLOCK  # if a block has just closed, the next begins at the end and is empty
    tl.store(ends + rows, end, mask=exists)
    tl.store(lengths + rows, tl.minimum(whole, K) + 1, mask=exists)
    tl.store(lists + rows * (K + 1), whole, mask=exists)
    mask = exists[:, None] & (columns < K)
    entries = tl.load(selected + rows[:, None] * stride + columns, mask=mask)
    tl.store(lists + rows[:, None] * (K + 1) + 1 + columns, entries, mask=mask)

"""Split-KV: several blocks share a query's keys, and `combine` joins their results by their LSEs.

A split writes what it would if it were alone, but in FP32 and without the sink: its normalised
output, and its LSE as a natural logarithm. A split without keys writes zeros and -inf.
"""

import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import LOWEST, NO_KEYS, share_of_keys

MOST_SPLITS = 32

_MOST_SPLITS = tl.constexpr(MOST_SPLITS)
_VALUES_AT_ONCE = 4096


def combine(
    partial_out: Tensor,
    partial_lse: Tensor,
    splits: int,
    out: Tensor,
    lse: Tensor,
    sink: Tensor | None = None,
) -> None:
    """Join `partial_out` [T, H, splits, D] and `partial_lse` [T, H, splits] on the current device.

    Both may be flat. `out` [T, H, D], `lse` [T, H] and the FP32 `sink` [H] are contiguous.
    """
    padded = triton.next_power_of_2(out.shape[2])
    dsa_combine[(lse.numel(),)](
        partial_out, partial_lse, splits, sink, lse.shape[1], out, lse,
        WIDTH=out.shape[2], PADDED=padded, STEP=min(max(_VALUES_AT_ONCE // padded, 1), MOST_SPLITS),
    )  # fmt: skip


@kernel(unaligned="partial_lse sink lse")
def dsa_combine(
    partial_out: tl.tensor, partial_lse: tl.tensor, splits: tl.int32,
    sink: tl.tensor, heads: tl.int32, out: tl.tensor, lse: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A block takes one head of one query, `STEP` splits at a time."""
    row, every = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_SPLITS)
    partial_out += row * splits * WIDTH
    partial_lse += row * splits
    lses = tl.load(partial_lse + every, every < splits, NO_KEYS)
    peak = tl.maximum(tl.max(lses, 0), LOWEST)
    total = tl.sum(tl.exp(lses - peak), 0)
    channel, mixed = tl.arange(0, PADDED), tl.zeros([PADDED], tl.float32)
    for first in range(0, splits, STEP):
        split = first + tl.arange(0, STEP)[:, None]
        weights = tl.exp(tl.load(partial_lse + split, split < splits, NO_KEYS) - peak)
        exists = (split < splits) & (channel < WIDTH)
        mixed += tl.sum(weights * tl.load(partial_out + split * WIDTH + channel, exists, 0.0), 0)
    row_lse = peak + tl.log(total)
    share = share_of_keys(row_lse, sink, tl.program_id(0) % heads)
    factor = tl.where(total == 0, 0.0, 1 / total) * share
    tl.store(out + row * WIDTH + channel, mixed * factor, channel < WIDTH)
    tl.store(lse + row, row_lse)

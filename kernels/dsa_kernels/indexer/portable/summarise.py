"""A selection's statistics. One block walks a row in fixed steps, so no batch changes its bits."""

import triton
import triton.language as tl

from dsa_kernels.indexer.portable.ranks import row_length
from dsa_kernels.portable.jit import kernel

_STEP = tl.constexpr(2048)
_INFINITY = tl.constexpr(float("inf"))


@kernel(unaligned="starts indices out softmax")
def dsa_chosen_scores(
    scores: tl.tensor,
    pitch: tl.int64,
    k: tl.int32,
    starts: tl.tensor | None,
    indices: tl.tensor,
    indices_pitch: tl.int64,
    out: tl.tensor | None,
    softmax: tl.tensor | None,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * pitch
    if starts is not None:
        scores -= tl.maximum(tl.load(starts + row), 0)
    indices += row * indices_pitch
    largest, sums = tl.full((_STEP,), -_INFINITY, tl.float32), tl.zeros((_STEP,), tl.float32)
    for first in range(0, k, _STEP):
        slots = first + tl.arange(0, _STEP)
        chosen = _gather(scores, indices, slots, k)
        largest, sums = _accumulate(largest, sums, chosen)
        if out is not None:
            tl.store(out + row * k + slots, chosen, slots < k)
    if softmax is not None:
        shift, total = _combine(largest, sums)
        for first in range(0, k, _STEP):
            slots = first + tl.arange(0, _STEP)
            chosen = _gather(scores, indices, slots, k)
            shares = tl.where(chosen > -_INFINITY, tl.exp(chosen - shift) / total, 0.0)
            tl.store(softmax + row * k + slots, shares, slots < k)


@kernel(unaligned="scores lengths lse")
def dsa_row_lse(
    scores: tl.tensor, pitch: tl.int64, lengths: tl.tensor, width: tl.int32, lse: tl.tensor
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = row_length(lengths, row, width)
    largest, sums = tl.full((_STEP,), -_INFINITY, tl.float32), tl.zeros((_STEP,), tl.float32)
    for first in tl.range(0, length, _STEP, num_stages=3):
        columns = first + tl.arange(0, _STEP)
        values = tl.load(scores + row * pitch + columns, columns < length, -_INFINITY)
        largest, sums = _accumulate(largest, sums, tl.where(values == values, values, -_INFINITY))
    shift, total = _combine(largest, sums)
    tl.store(lse + row, shift + tl.log(total))


@triton.jit
def _gather(scores: tl.tensor, indices: tl.tensor, slots: tl.tensor, k: tl.tensor) -> tl.tensor:
    keys = tl.load(indices + slots, slots < k, -1)
    return tl.load(scores + keys, keys >= 0, -_INFINITY)


@triton.jit
def _accumulate(
    largest: tl.tensor, sums: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane keeps its sum of exponentials relative to its largest value."""
    grown = tl.maximum(largest, values)
    return grown, sums * _decay(largest, grown) + _decay(values, grown)


@triton.jit
def _combine(largest: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    shift = tl.max(largest)
    return shift, tl.sum(sums * _decay(largest, shift))


@triton.jit
def _decay(values: tl.tensor, largest: tl.tensor) -> tl.tensor:
    return tl.where(values == largest, 1.0, tl.exp(values - largest))  # also for two infinities

"""Normalises a row's two distributions and compares them, in two passes of one block."""

import triton
import triton.language as tl

from dsa_kernels.loss.call import PROBABILITY_FLOOR
from dsa_kernels.loss.portable.support import key_range
from dsa_kernels.portable.jit import kernel

_COLUMNS = tl.constexpr(1024)
_FLOOR = tl.constexpr(PROBABILITY_FLOOR)
_LEAST_NORMAL = tl.constexpr(2.0**-126)
_INFINITY = tl.constexpr(float("inf"))


@kernel(unaligned="starts ends attention predicted loss score_grad")
def dsa_kl_divergence(
    starts: tl.tensor | None,
    ends: tl.tensor | None,
    columns: tl.int32,
    attention: tl.tensor,
    attention_stride: tl.int64,
    predicted: tl.tensor,
    predicted_stride: tl.int64,
    loss: tl.tensor | None,
    score_grad: tl.tensor | None,
    IS_SOFTMAX: tl.constexpr,
) -> None:
    """`predicted` holds scores, or their softmax. `score_grad` has its strides, and may be it."""
    row = tl.program_id(0).to(tl.int64)
    if starts is None:
        start, end = 0, columns
    else:
        start, end = key_range(starts, ends, row, tl.num_programs(0), columns)
    attention += row * attention_stride
    predicted += row * predicted_stride

    masses = tl.zeros((_COLUMNS,), tl.float32)
    largest, sums = tl.full((_COLUMNS,), -_INFINITY, tl.float32), tl.zeros((_COLUMNS,), tl.float32)
    for first in range(start, end, _COLUMNS):
        tile = first + tl.arange(0, _COLUMNS)
        masses += tl.load(attention + tile, tile < end, 0.0)
        if not IS_SOFTMAX:
            scores = tl.load(predicted + tile, tile < end, -_INFINITY)
            grown = tl.maximum(largest, scores)
            sums = sums * tl.exp(largest - _finite(grown)) + tl.exp(scores - _finite(grown))
            largest = grown
    mass = tl.sum(masses)
    divisor = _at_least(mass, _FLOOR)
    shift = _finite(tl.max(largest))
    log_sum = tl.log(tl.sum(sums * tl.exp(largest - shift)))

    terms = tl.zeros((_COLUMNS,), tl.float32)
    for first in range(start, end, _COLUMNS):
        tile = first + tl.arange(0, _COLUMNS)
        target = tl.load(attention + tile, tile < end, 0.0) / divisor
        values = tl.load(predicted + tile, tile < end, 0.0)
        if IS_SOFTMAX:
            log_predicted = tl.log(_at_least(values, _LEAST_NORMAL))
        else:
            log_predicted = tl.where(values == -_INFINITY, values, values - shift - log_sum)
        if loss is not None:
            term = target * (tl.log(_at_least(target, _FLOOR)) - log_predicted)
            terms += tl.where(target == 0, 0.0, term)
        if score_grad is not None:
            grad = tl.exp(log_predicted) * (mass / divisor) - target
            tl.store(score_grad + row * predicted_stride + tile, grad, tile < end)
    if loss is not None:
        tl.store(loss + row, tl.sum(terms))


@triton.jit
def _finite(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == -_INFINITY, 0.0, largest)


@triton.jit
def _at_least(values: tl.tensor, least: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(values < least, least, values)

"""What the forward, backward and decode kernels share. Logits are in base 2.

`rule` is `(scale, softcap)` and `drop` is `(seed, threshold, 1 / (1 - probability))`, with None for
a softcap or seed that is not in use.
"""

import triton
import triton.language as tl

from dsa_kernels.dynamic_mask.dropout import MULTIPLIERS
from dsa_kernels.portable.rows import Heads
from dsa_kernels.portable.softmax import LOG2_E

_INF = tl.constexpr(float("inf"))
_FIRST_MULTIPLIER = tl.constexpr(MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MULTIPLIERS[1])


@triton.jit
def locate(source: Heads, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`locate_heads` with the head first, so that its offset leaves the loops over tokens."""
    first = source.data + head.to(tl.int64) * source.head_stride
    return first + token.to(tl.int64) * source.token_stride


@triton.jit
def load_rows(
    rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + channel, exists[:, None] & (channel < WIDTH), 0.0)


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + channel, values, exists[:, None] & (channel < WIDTH))


@triton.jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return tl.abs(values.to(tl.float32)) < _INF


@triton.jit
def capped(products: tl.tensor, rule: tl.tuple) -> tl.tuple:
    """The logits before the bias, and the softcap's slope."""
    if rule[1] is None:
        logits, slope = products * (rule[0] * LOG2_E), 1.0
    else:
        tanh = 1 - 2 / (1 + tl.exp2(products * (2 * LOG2_E * rule[0] / rule[1])))
        logits, slope = tanh * (rule[1] * LOG2_E), 1 - tanh * tanh
    return logits, slope


@triton.jit
def after_dropout(values: tl.tensor, drop: tl.tuple, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The counterpart of `dropout.survives`."""
    if drop[0] is not None:
        bits = _mix(_mix(row + tl.load(drop[0])) + _mix(key + tl.load(drop[0] + 1)))
        values = tl.where((bits >> 1).to(tl.int32) >= drop[1], values * drop[2], 0.0)
    return values


@triton.jit
def _mix(number: tl.tensor) -> tl.tensor:
    bits = number.to(tl.uint32)
    bits = (bits ^ bits >> 16) * _FIRST_MULTIPLIER
    bits = (bits ^ bits >> 13) * _SECOND_MULTIPLIER
    return bits ^ bits >> 16

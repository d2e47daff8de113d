"""One token of KDA for each row, on states that stay in their slots.

fla-core's recurrent kernel would write through a padding slot and needs contiguous inputs. The step
reads and writes each state once, so memory bandwidth bounds it. A block owns some columns of one
head's state, since columns do not interact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.kda.call import LEAST_LINEAR_GATE, NORM_EPSILON, KdaCall
from dsa_kernels.runtime.layout import contiguous
from dsa_kernels.verdict import Unsupported, Verdict

_WIDEST_KEY = 512
_COLUMNS = 64  # 32 and 128 are slower
_ENTRIES_PER_WARP = 2048

_LEAST_GATE = tl.constexpr(LEAST_LINEAR_GATE)
_EPSILON = tl.constexpr(NORM_EPSILON)


def can_implement(call: KdaCall, states: Tensor) -> Verdict:
    if torch.float64 in (call.q.dtype, states.dtype):
        return Unsupported("the kernel does not compute in FP64")
    if call.q.shape[2] > _WIDEST_KEY:
        return Unsupported(f"the kernel takes keys up to {_WIDEST_KEY} wide, not {call.q.shape[2]}")
    return True


def decode(call: KdaCall, states: Tensor, slots: Tensor, out: Tensor) -> None:
    heads, key_width, value_width = call.state_shape
    rows, recipe = triton.next_power_of_2(key_width), call.recipe
    inputs = (call.q, call.k, call.v, call.gate, call.beta)
    with torch.cuda.device_of(out):
        dsa_kda_step[(out.shape[0] * heads * triton.cdiv(value_width, _COLUMNS),)](
            *((x, *x.stride()) for x in inputs),
            contiguous(call.a_log),
            contiguous(call.dt_bias),
            states,
            states.stride(0),
            states.shape[0],
            slots.contiguous(),
            out,
            call.scale,
            recipe.lower_bound,
            HEADS=heads,
            KEY_GROUP=heads // call.q.shape[1],
            VALUE_GROUP=heads // call.v.shape[1],
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            ROWS=rows,
            COLUMNS=_COLUMNS,
            LINEAR_GATE=recipe.linear_gate,
            BETA_RANGE=recipe.beta_range,
            NORMALISE=recipe.normalise,
            num_warps=max(1, min(8, rows * _COLUMNS // _ENTRIES_PER_WARP)),
        )


@triton.jit(do_not_specialize=["slot_count"])
def dsa_kda_step(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    gate: tl.tuple,
    beta: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    slot_count: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    HEADS: tl.constexpr,
    KEY_GROUP: tl.constexpr,
    VALUE_GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINEAR_GATE: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """Each of the first five is a tensor and its strides."""
    PARTS: tl.constexpr = (VALUE_WIDTH + COLUMNS - 1) // COLUMNS
    block = tl.program_id(0)
    token, head = (block // (PARTS * HEADS)).to(tl.int64), (block // PARTS % HEADS).to(tl.int64)
    rows, columns = tl.arange(0, ROWS), block % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = rows < KEY_WIDTH, columns < VALUE_WIDTH

    slot = tl.load(slots + token).to(tl.int64)
    exists = (slot >= 0) & (slot < slot_count)
    entries = states + slot * state_stride + head * KEY_WIDTH * VALUE_WIDTH
    entries += rows[:, None] * VALUE_WIDTH + columns[None, :]
    has_entry = exists & has_row[:, None] & has_column[None, :]
    state = tl.load(entries, has_entry, 0).to(tl.float32)

    query = _load_row(q, token, head // KEY_GROUP, rows, has_row)
    key = _load_row(k, token, head // KEY_GROUP, rows, has_row)
    value = _load_row(v, token, head // VALUE_GROUP, columns, has_column)
    decay = _load_row(gate, token, head, rows, has_row)
    step = tl.load(beta[0] + token * beta[1] + head * beta[2]).to(tl.float32)
    if NORMALISE:
        query *= tl.rsqrt(tl.sum(query * query) + _EPSILON)
        key *= tl.rsqrt(tl.sum(key * key) + _EPSILON)
    if dt_bias is not None:
        decay += tl.load(dt_bias + head * KEY_WIDTH + rows, has_row, 0).to(tl.float32)
    if a_log is not None:
        decay *= tl.exp(tl.load(a_log + head).to(tl.float32))
    if lower_bound is not None:
        decay = lower_bound * tl.sigmoid(decay)
    decay = tl.maximum(decay, _LEAST_GATE, tl.PropagateNan.ALL) if LINEAR_GATE else tl.exp(decay)
    if BETA_RANGE:
        step = BETA_RANGE * tl.sigmoid(step)

    state *= decay[:, None]
    update = step * (value - tl.sum(state * key[:, None], 0))
    state += key[:, None] * update[None, :]
    tl.store(entries, state, has_entry)
    result = tl.where(exists, scale * tl.sum(state * query[:, None], 0), 0)
    tl.store(out + (token * HEADS + head) * VALUE_WIDTH + columns, result, has_column)


@triton.jit
def _load_row(
    source: tl.tuple, token: tl.tensor, head: tl.tensor, channels: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    offsets = token * source[1] + head * source[2] + channels.to(tl.int64) * source[3]
    return tl.load(source[0] + offsets, mask, 0).to(tl.float32)

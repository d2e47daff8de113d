"""Rotary embedding. Memory bandwidth is the limit, so a block takes many heads of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable import jit
from dsa_kernels.projection.call import Rotation
from dsa_kernels.verdict import Unsupported, Verdict

_BLOCK_VALUES = 2048


def can_implement(x: Tensor) -> Verdict:
    return x.dtype != torch.float64 or Unsupported("x is FP64")


def rotary_embedding(x: Tensor, rotation: Rotation, out: Tensor) -> None:
    (tokens, heads, width), (positions, angles, interleaved, start, backwards) = x.shape, rotation
    padded = triton.next_power_of_2(width)
    block_heads = min(triton.next_power_of_2(heads), max(_BLOCK_VALUES // padded, 1))
    with torch.cuda.device_of(x):
        dsa_rotary_embedding[tokens, triton.cdiv(heads, block_heads)](
            *(x, positions.contiguous(), angles.contiguous(), out, *x.stride()),
            *(heads, len(angles), -1.0 if backwards else 1.0),
            *(width, padded, block_heads, start, angles.shape[1] // 2, interleaved),
        )


@jit.kernel(unaligned="positions")
def dsa_rotary_embedding(
    x: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    channel_stride: tl.tensor,
    heads: tl.int32,
    rows: tl.int64,
    direction: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, PADDED)[None, :]
    within = channel - START
    exists, turns = (head < heads) & (channel < WIDTH), (within >= 0) & (within < 2 * PAIRS)
    if INTERLEAVED:
        pair, is_second, distance = within // 2, within % 2 == 1, 1
    else:
        pair, is_second, distance = within % PAIRS, within >= PAIRS, PAIRS

    position = tl.minimum(tl.maximum(tl.load(positions + token).to(tl.int64), 0), rows - 1)
    cos = tl.load(angles + position * (2 * PAIRS) + pair, turns).to(tl.float32)
    sin = tl.load(angles + position * (2 * PAIRS) + PAIRS + pair, turns).to(tl.float32)
    row = x + token * token_stride + head * head_stride
    own = tl.load(row + channel.to(tl.int64) * channel_stride, exists).to(tl.float32)
    other = tl.where(is_second, channel - distance, channel + distance).to(tl.int64)
    partner = tl.load(row + other * channel_stride, exists & turns).to(tl.float32)
    turned = own * cos + partner * tl.where(is_second, sin, -sin) * direction
    tl.store(out + (token * heads + head) * WIDTH + channel, tl.where(turns, turned, own), exists)

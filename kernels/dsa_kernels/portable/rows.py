"""Addressing and loading the rows of a tensor."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Heads(NamedTuple):
    """A tensor [tokens, heads, width] with dense rows."""

    data: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor


def heads_of(tensor: Tensor) -> Heads:
    return Heads(tensor, *tensor.stride()[:2])


@triton.jit
def locate_heads(source: Heads, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    token, head = tl.cast(token, tl.int64), tl.cast(head, tl.int64)
    return source.data + token * source.token_stride + head * source.head_stride


@triton.jit
def load_rows(rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[rows, WIDTH]`, with zeros for the rows that do not exist."""
    return tl.load(rows[:, None] + tl.arange(0, WIDTH)[None, :], exists[:, None], 0.0)


@triton.jit
def pointer_to(pointer: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(dtype))

"""Parameters and sizes that the loss's kernels and their launcher share. Strides are bytes."""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Pointer
from dsa_kernels.sm90.strided import ByHead, ByRow

TILE = 64  # columns in a tile, and heads in a warpgroup
DEPTH = 128


class Columns(NamedTuple):
    """A `Support`: lists of keys, or else ranges."""

    tokens: Int
    count: Int
    keys: Int
    indices: ByRow
    starts: Pointer
    ends: Pointer


class Recompute(NamedTuple):
    columns: Columns
    q: ByHead
    q_rope: ByHead
    heads: Int
    warps_shift: Int  # a query takes 1 << warps_shift warps, of 16 heads each
    keys: ByRow
    scale_log2: Float
    terms: Pointer  # [tokens, heads]: attention's LSE, or the indexer's weights
    out: Pointer  # [tokens, columns], or for the LSE [splits, tokens, heads]


class Backward(NamedTuple):
    columns: Columns
    q: ByHead
    heads: Int
    keys: ByRow
    weights: Pointer
    score_grad: Pointer  # [tokens, columns]
    q_grad: Pointer  # [splits, tokens, heads, DEPTH]: FP32, or BF16 with one split
    weights_grad: Pointer  # [splits, tokens, heads]
    keys_grad: Pointer
    sums_scales: Pointer  # [keys]: null unless `keys_grad` is in fixed point

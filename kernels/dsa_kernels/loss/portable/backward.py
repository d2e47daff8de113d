"""The indexer's gradients in the sparse loss, from those of its scores.

A block takes one query and walks its list. It scatters the keys' gradient by atomic adds, 512 bytes
to a pair, which is what limits it.

A score's gradients sum to zero, so their products cancel. Each therefore enters the tensor cores as
two BF16 halves, which keep 16 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dsa_kernels.formats import INDEX_DIM
from dsa_kernels.loss.portable.support import locate
from dsa_kernels.portable.jit import kernel

_KEYS = tl.constexpr(32)  # as the registers allow
_DEPTH = tl.constexpr(INDEX_DIM)


class Indexer(NamedTuple):
    q: tl.tensor
    q_row_stride: tl.tensor
    q_head_stride: tl.tensor
    keys: tl.tensor
    key_stride: tl.tensor
    weights: tl.tensor  # contiguous FP32


@kernel(unaligned="indices score_grad")
def dsa_sparse_backward(
    indexer: Indexer,
    indices: tl.tensor,
    indices_stride: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    key_count: tl.int32,
    score_grad: tl.tensor,
    q_grad: tl.tensor,
    weights_grad: tl.tensor,
    keys_grad: tl.tensor,
    fixed_scales: tl.tensor | None,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """On a grid of (rows, splits), write each split's share of `q_grad` and `weights_grad`.

    `keys_grad` is FP32, or with `fixed_scales` int64.
    """
    support = (indices, None, None, indices_stride, rows, columns, key_count)
    row, split = tl.program_id(0), tl.program_id(1)
    heads, channels = tl.arange(0, PADDED_HEADS), tl.arange(0, _DEPTH)[None, :]
    q, weights = _query(indexer, row, HEADS, PADDED_HEADS)
    q_sum, weights_sum = tl.zeros(q.shape, tl.float32), tl.zeros(weights.shape, tl.float32)

    for first in range(split * _KEYS, columns, tl.num_programs(1) * _KEYS):
        tile = first + tl.arange(0, _KEYS)
        positions, exists = locate(support, row, tile, columns)
        keys = _keys(indexer, positions, exists)
        upstream = tl.load(score_grad + row.to(tl.int64) * columns + tile, exists, 0.0)[None, :]
        products = tl.where(exists[None, :], tl.dot(q, keys.T), 0.0)
        weights_sum += tl.sum(tl.maximum(products, 0.0, tl.PropagateNan.ALL) * upstream, 1)
        high, low = _product_grad(products, upstream, weights[:, None], exists[None, :])
        q_sum = tl.dot(high, keys, tl.dot(low, keys, q_sum))
        terms = tl.dot(high.T, q, tl.dot(low.T, q))
        if fixed_scales is not None:
            terms = (terms * tl.load(fixed_scales + positions, exists, 0.0)[:, None]).to(tl.int64)
        places = positions[:, None] * _DEPTH + channels
        tl.atomic_add(keys_grad + places, terms, exists[:, None], "relaxed")

    lines = (split.to(tl.int64) * rows + row) * HEADS + heads
    tl.store(q_grad + lines[:, None] * _DEPTH + channels, q_sum, heads[:, None] < HEADS)
    tl.store(weights_grad + lines, weights_sum, heads < HEADS)


@triton.jit
def _query(
    indexer: Indexer, row: tl.tensor, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row, heads = tl.cast(row, tl.int64), tl.arange(0, PADDED_HEADS)
    lines = indexer.q + row * indexer.q_row_stride + heads.to(tl.int64) * indexer.q_head_stride
    q = tl.load(lines[:, None] + tl.arange(0, _DEPTH)[None, :], heads[:, None] < HEADS, 0.0)
    return q, tl.load(indexer.weights + row * HEADS + heads, heads < HEADS, 0.0)


@triton.jit
def _keys(indexer: Indexer, positions: tl.tensor, exists: tl.tensor) -> tl.tensor:
    lines = indexer.keys + positions * indexer.key_stride
    return tl.load(lines[:, None] + tl.arange(0, _DEPTH)[None, :], exists[:, None], 0.0)


@triton.jit
def _product_grad(
    products: tl.tensor, upstream: tl.tensor, weights: tl.tensor, seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two BF16 halves. A NaN from upstream passes on either side of the ReLU, if it is `seen`."""
    grad = tl.where(seen, upstream * tl.where(products <= 0, 0.0, weights), 0.0)
    high = grad.to(tl.bfloat16)
    return high, (grad - high.to(tl.float32)).to(tl.bfloat16)

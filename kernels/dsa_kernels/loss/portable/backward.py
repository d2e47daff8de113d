"""The indexer's gradients from those of its scores.

A block takes one query and walks its keys. With lists it also scatters the keys' gradient by atomic
adds, 512 bytes to a pair, which is what limits it. With ranges a second kernel holds a tile of keys
and walks the queries instead, without atomics.

A score's gradients sum to zero, so their products cancel. Each therefore enters the tensor cores as
two BF16 halves, which keep 16 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dsa_kernels.loss.portable.support import column_range, locate
from dsa_kernels.portable.jit import kernel

HELD_KEYS = tl.constexpr(64)
_DEPTH = tl.constexpr(128)
_ROWS_PER_SEARCH = tl.constexpr(512)


class Indexer(NamedTuple):
    q: tl.tensor
    q_row_stride: tl.tensor
    q_head_stride: tl.tensor
    keys: tl.tensor
    key_stride: tl.tensor
    weights: tl.tensor  # contiguous FP32


@kernel(unaligned="indices starts ends score_grad")
def dsa_query_gradients(
    indexer: Indexer,
    indices: tl.tensor | None,
    starts: tl.tensor | None,
    ends: tl.tensor | None,
    indices_stride: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    key_count: tl.int32,
    score_grad: tl.tensor,
    q_grad: tl.tensor,
    weights_grad: tl.tensor,
    keys_grad: tl.tensor | None,
    fixed_scale: tl.tensor | None,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """On a grid of (rows, splits), write each split's share of `q_grad` and `weights_grad`.

    `keys_grad` is FP32, or int64 in units of 1 / `fixed_scale`.
    """
    KEYS: tl.constexpr = 64 if keys_grad is None else 32  # as the registers allow
    support = (indices, starts, ends, indices_stride, rows, columns, key_count)
    row, split = tl.program_id(0), tl.program_id(1)
    heads, channels = tl.arange(0, PADDED_HEADS), tl.arange(0, _DEPTH)[None, :]
    q, weights = _query(indexer, row, HEADS, PADDED_HEADS)
    q_sum, weights_sum = tl.zeros(q.shape, tl.float32), tl.zeros(weights.shape, tl.float32)
    if fixed_scale is not None:
        units = tl.load(fixed_scale)

    start, end = column_range(support, row)
    step = tl.num_programs(1) * KEYS
    for first in range(start + split * KEYS, end, step):
        tile = first + tl.arange(0, KEYS)
        positions, exists = locate(support, row, tile, end)
        keys = _keys(indexer, positions, exists)
        upstream = tl.load(score_grad + row.to(tl.int64) * columns + tile, exists, 0.0)[None, :]
        products = tl.where(exists[None, :], tl.dot(q, keys.T), 0.0)
        weights_sum += tl.sum(tl.maximum(products, 0.0, tl.PropagateNan.ALL) * upstream, 1)
        high, low = _product_grad(products, upstream, weights[:, None], exists[None, :])
        q_sum = tl.dot(high, keys, tl.dot(low, keys, q_sum))
        if keys_grad is not None:
            terms = tl.dot(high.T, q, tl.dot(low.T, q))
            if fixed_scale is not None:
                terms = (terms * units).to(tl.int64)
            places = positions[:, None] * _DEPTH + channels
            tl.atomic_add(keys_grad + places, terms, exists[:, None], "relaxed")

    lines = (split.to(tl.int64) * rows + row) * HEADS + heads
    tl.store(q_grad + lines[:, None] * _DEPTH + channels, q_sum, heads[:, None] < HEADS)
    tl.store(weights_grad + lines, weights_sum, heads < HEADS)


@kernel(unaligned="starts ends score_grad")
def dsa_key_gradients(
    indexer: Indexer,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    score_grad: tl.tensor,
    keys_grad: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """On a grid of (tiles, splits of the rows), write each split's share. `q` must be finite."""
    support = (None, starts, ends, 0, rows, columns, columns)
    first, split = tl.program_id(0) * HELD_KEYS, tl.program_id(1)
    tile = first + tl.arange(0, HELD_KEYS)
    keys = _keys(indexer, tile.to(tl.int64), tile < columns)
    total = tl.zeros(keys.shape, tl.float32)
    first_row, end_row = _rows_that_see(support, rows, first, first + HELD_KEYS)
    for row in tl.range(first_row + split, end_row, tl.num_programs(1), num_stages=3):
        start, end = column_range(support, row)
        seen = ((start <= tile) & (tile < end))[:, None]
        q, weights = _query(indexer, row, HEADS, PADDED_HEADS)
        upstream = tl.load(score_grad + tl.cast(row, tl.int64) * columns + tile, tile < columns)
        high, low = _product_grad(tl.dot(keys, q.T), upstream[:, None], weights[None, :], seen)
        total = tl.dot(high, q, tl.dot(low, q, total))
    lines = split.to(tl.int64) * columns + tile[:, None]
    places = lines * _DEPTH + tl.arange(0, _DEPTH)[None, :]
    tl.store(keys_grad + places, total, tile[:, None] < columns)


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


@triton.jit
def _rows_that_see(
    support: tl.tuple, rows: tl.tensor, first_key: tl.tensor, end_key: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The shortest span of rows outside which none sees these keys."""
    first_row, end_row = rows, 0
    for first in range(0, rows, _ROWS_PER_SEARCH):
        members = first + tl.arange(0, _ROWS_PER_SEARCH)
        start, end = column_range(support, members)
        sees = (start < end_key) & (end > first_key)
        first_row = tl.minimum(first_row, tl.min(tl.where(sees, members, rows)))
        end_row = tl.maximum(end_row, tl.max(tl.where(sees, members + 1, 0)))
    return first_row, end_row

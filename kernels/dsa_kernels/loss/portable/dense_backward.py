"""The indexer's gradients in the dense loss: a dQ kernel and a dK kernel, without atomics.

Each computes the products again. A score's gradients sum to zero, so their products cancel; each
therefore enters the tensor cores as two BF16 halves, which keep 16 bits. That makes three matrix
products in either kernel, or 1,536 FLOPs in all for a head and a pair.

Queries and keys must be finite, as they meet zeros where they are hidden. A NaN that counts is in
the scores' gradient already, and passes on either side of the ReLU.
"""

import triton
import triton.language as tl

from dsa_kernels.loss.portable.dense_forward import load_head
from dsa_kernels.loss.portable.support import key_range, row_offsets
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads


@kernel(unaligned="starts ends weights weights_grad")
def dsa_dense_dq(
    q: Heads,
    k: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    weights: tl.tensor,
    score_grad: tl.tensor,
    q_grad: tl.tensor,
    weights_grad: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A block holds one head of a tile of queries, and writes one split of the keys' share."""
    block, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    head, queries = block % HEADS, block // HEADS * QUERIES + tl.arange(0, QUERIES)
    start, end = key_range(starts, ends, queries, rows, columns)
    q_tile = load_head(q, queries, rows, head, WIDTH)
    grad_rows = score_grad + row_offsets(queries, columns)[:, None]
    q_sum, weights_sum = tl.zeros((QUERIES, WIDTH), tl.float32), tl.zeros((QUERIES,), tl.float32)
    first_tile, end_tile = tl.min(start) // KEYS, tl.cdiv(tl.max(end), KEYS)
    for tile in tl.range(first_tile + split, end_tile, tl.num_programs(1), num_stages=STAGES):
        keys = tile * KEYS + tl.arange(0, KEYS)
        k_tile = load_head(k, keys, columns, 0, WIDTH)
        upstream = tl.load(grad_rows + keys[None, :], queries[:, None] < rows, 0.0)
        seen = (start[:, None] <= keys[None, :]) & (keys[None, :] < end[:, None])
        upstream = tl.where(seen, upstream, 0.0)
        products = tl.dot(q_tile, k_tile.T)
        grad = upstream * (products > 0).to(tl.float32)
        weights_sum += tl.sum(tl.where(grad == 0, 0.0, grad * products), 1)
        q_sum = _add_product(q_sum, grad, k_tile)

    lines = queries.to(tl.int64) * HEADS + head
    q_sum *= tl.load(weights + lines, start < end, 0.0)[:, None]
    lines += split.to(tl.int64) * rows * HEADS
    places = lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(q_grad + places, q_sum, queries[:, None] < rows)
    tl.store(weights_grad + lines, weights_sum, queries < rows)


@kernel(unaligned="starts ends weights")
def dsa_dense_dk(
    q: Heads,
    k: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    weights: tl.tensor,
    score_grad: tl.tensor,
    faults: tl.tensor,
    keys_grad: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A block holds a tile of keys, and writes the share of one split of the queries.

    `weights` must be finite too. `faults` is NaN for a query whose weights were not, else 0.
    """
    first, split = tl.program_id(0) * KEYS, tl.program_id(1)
    keys = first + tl.arange(0, KEYS)
    k_tile = load_head(k, keys, columns, 0, WIDTH)
    total = tl.zeros((KEYS, WIDTH), tl.float32)
    for tile in tl.range(split, tl.cdiv(rows, QUERIES), tl.num_programs(1), num_stages=1):
        queries = tile * QUERIES + tl.arange(0, QUERIES)
        start, end = key_range(starts, ends, queries, rows, columns)
        if tl.max(((start < first + KEYS) & (end > first)).to(tl.int32)) > 0:
            places = row_offsets(queries, columns)[None, :] + keys[:, None]
            upstream = tl.load(score_grad + places, queries[None, :] < rows, 0.0)
            seen = (start[None, :] <= keys[:, None]) & (keys[:, None] < end[None, :])
            upstream += tl.load(faults + queries, start < end, 0.0)[None, :]
            upstream = tl.where(seen, upstream, 0.0)
            row_weights = weights + queries.to(tl.int64) * HEADS
            for head in tl.range(HEADS, num_stages=STAGES):
                weight = tl.load(row_weights + head, start < end, 0.0)[None, :]
                q_tile = load_head(q, queries, rows, head, WIDTH)
                grad = upstream * tl.where(tl.dot(k_tile, q_tile.T) > 0, weight, 0.0)
                total = _add_product(total, grad, q_tile)
    lines = split.to(tl.int64) * columns + keys[:, None]
    places = lines * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(keys_grad + places, total, keys[:, None] < columns)


@triton.jit
def _add_product(total: tl.tensor, grad: tl.tensor, operand: tl.tensor) -> tl.tensor:
    # Rounding by a cast and back would convert values one at a time, at an eighth of the rate.
    high = ((grad.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    total = tl.dot((grad - high).to(tl.bfloat16), operand, total)
    return tl.dot(high.to(tl.bfloat16), operand, total)

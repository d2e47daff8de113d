"""Both distributions of the loss, from tiles of keys by lanes. A lane is one head of one query.

A list belongs to one query, so its tile has that query's heads alone. Ranges share their keys, and
fill the lanes with neighbouring queries. The product walks the channels 64 at a time, which fits
rows of 576 into any card's shared memory. The grid is (groups of queries, splits of the columns).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dsa_kernels.loss.portable.support import column_range, locate
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads, locate_heads

KEYS = tl.constexpr(128)
_CHANNELS = tl.constexpr(64)
_INFINITY = tl.constexpr(float("inf"))


class Operands(NamedTuple):
    """A query's channels are those of `q`, then the 64 of `tail`."""

    q: Heads
    tail: Heads | None
    keys: tl.tensor
    key_stride: tl.tensor


@kernel(unaligned="indices starts ends per_head out")
def dsa_recompute(
    operands: Operands,
    indices: tl.tensor | None,
    starts: tl.tensor | None,
    ends: tl.tensor | None,
    indices_stride: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    key_count: tl.int32,
    scale: tl.float32,
    per_head: tl.tensor | None,
    out: tl.tensor,
    RESULT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Write one RESULT. Scores outside the support are left as they are.

    "lse": [splits, rows, HEADS], each split's share of attention's LSE.
    "attention": [rows, columns], with the LSE as `per_head`.
    "indexer": [rows, columns], with the weights as `per_head`.
    """
    support = (indices, starts, ends, indices_stride, rows, columns, key_count)
    first_row = tl.program_id(0) * QUERIES
    lanes = tl.arange(0, QUERIES * PADDED_HEADS)
    lane_rows, heads = first_row + lanes // PADDED_HEADS, lanes % PADDED_HEADS
    live = (lane_rows < rows) & (heads < HEADS)
    places = lane_rows.to(tl.int64) * HEADS + heads
    if RESULT == "lse":
        out_rows = lane_rows
        largest = tl.full(lanes.shape, -_INFINITY, tl.float32)
        total = tl.zeros(lanes.shape, tl.float32)
    else:
        out_rows = first_row + tl.arange(0, QUERIES)
        value = tl.load(per_head + places, live, 0.0).to(tl.float32)[None, :]

    BY_LANE: tl.constexpr = RESULT == "lse"  # sums are cheaper along a product's second axis
    start, end = column_range(support, out_rows)
    high = tl.max(end)
    for first in range(tl.min(start) + tl.program_id(1) * KEYS, high, tl.num_programs(1) * KEYS):
        tile = first + tl.arange(0, KEYS)
        positions, exists = locate(support, first_row, tile, high)
        products = _products(operands, positions, exists, lane_rows, heads, live, WIDTH, BY_LANE)
        seen = exists[:, None] & (start[None, :] <= tile[:, None]) & (tile[:, None] < end[None, :])
        if RESULT == "lse":
            logits = tl.where(seen.T, products * scale, -_INFINITY)
            grown = tl.maximum(largest, tl.max(logits, 1))
            shift = tl.where(grown == -_INFINITY, 0.0, grown)
            total = total * tl.exp(largest - shift) + tl.sum(tl.exp(logits - shift[:, None]), 1)
            largest = grown
        else:
            if RESULT == "attention":
                parts = tl.exp(products * scale - value)
            else:
                parts = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * value
            if PADDED_HEADS > HEADS:
                parts = tl.where(live[None, :], parts, 0.0)
            sums = tl.sum(parts.reshape(KEYS, QUERIES, PADDED_HEADS), 2)
            tl.store(out + out_rows[None, :].to(tl.int64) * columns + tile[:, None], sums, seen)
    if RESULT == "lse":
        out += tl.program_id(1).to(tl.int64) * rows * HEADS
        tl.store(out + places, largest + tl.log(total), live)


@triton.jit
def _products(
    operands: Operands,
    positions: tl.tensor,
    exists: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    BY_LANE: tl.constexpr,
) -> tl.tensor:
    """[lanes, KEYS] if BY_LANE, else [KEYS, lanes]."""
    key_lines = operands.keys + positions * operands.key_stride
    q_lines = locate_heads(operands.q, rows, heads)
    channels = tl.arange(0, _CHANNELS)[None, :]
    products = tl.zeros((rows.shape[0], KEYS) if BY_LANE else (KEYS, rows.shape[0]), tl.float32)
    for first in range(0, WIDTH, _CHANNELS):
        lines = q_lines + first
        if operands.tail is not None:
            tail = locate_heads(operands.tail, rows, heads)
            lines = tl.where(first == WIDTH - _CHANNELS, tail, lines)
        # The choice hides the alignment, without which the load is not pipelined.
        q = tl.load(tl.multiple_of(lines[:, None] + channels, (16, 16)), live[:, None], 0.0)
        keys = tl.load(key_lines[:, None] + first + channels, exists[:, None], 0.0)
        products = tl.dot(q, keys.T, products) if BY_LANE else tl.dot(keys, q.T, products)
    return products

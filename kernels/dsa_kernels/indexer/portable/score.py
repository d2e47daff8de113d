"""Scores keys on the tensor cores: a tile of keys by the heads of one query at a time.

In prefill a block holds a tile while a group of queries streams past it, so pages are translated
and FP8 is dequantised once for up to 64 queries. In decode it holds the query, and keys stream.
Both run the same product of the same shape, so a score has the same bits in either.

A pair of 64 heads costs 16K FLOP. That is 2 cycles of a Hopper multiprocessor in FP8 and 8 of an
A100's in FP16, beside about 2 for the ReLU and the sum, which a second resident block overlaps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dsa_kernels.indexer.portable.dequantise import BLOCKS, DEPTH, dequantised
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads, load_rows, locate_heads

KEYS = tl.constexpr(128)  # in a tile
GROUP = tl.constexpr(64)  # the most rows that share a tile


class Queries(NamedTuple):
    heads: Heads
    block_scales: tl.tensor | None  # contiguous; only if the tensor cores apply them
    weights: tl.tensor
    weights_stride: tl.tensor


class Keys(NamedTuple):
    """Contiguous keys are pages of one row, without a table."""

    data: tl.tensor  # uint8 if they have to be dequantised
    page_stride: tl.tensor
    slot_stride: tl.tensor
    channel_stride: tl.tensor
    scales: tl.tensor | None  # FP32, a page's side by side
    scales_page_stride: tl.tensor
    block_scales: tl.tensor | None  # contiguous


@kernel(unaligned="starts ends requests table scores lengths")
def dsa_score(
    queries: Queries,
    keys: Keys,
    starts: tl.tensor | None,
    ends: tl.tensor,
    requests: tl.tensor | None,
    rows: tl.int32,
    group: tl.int32,
    existing: tl.int32,
    max_keys: tl.int32,
    table: tl.tensor | None,
    table_stride: tl.int64,
    table_rows: tl.int32,
    pages: tl.int32,
    scores: tl.tensor,
    pitch: tl.int64,
    lengths: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    ONE_ROW: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    """Write each row's scores from its first key on, NaN in a missing page, and their number.

    The grid is (groups of rows, splits), and the splits take the tiles in turn.
    """
    first_row = tl.program_id(0) * group
    skipped, step = tl.program_id(1) * KEYS, tl.num_programs(1) * KEYS
    bounds = (starts, ends, requests, existing, max_keys, table_rows)
    paging = (table, table_stride, pages)
    scaled_mma: tl.constexpr = queries.block_scales is not None
    if ONE_ROW:
        request, start, end = _view(bounds, first_row)
        tl.store(lengths + first_row, end - start, skipped == 0)
        query = _query(queries, first_row, HEADS, PADDED_HEADS)
        row_scores = scores + first_row * pitch - start
        for first in tl.range(start + skipped, end, step, num_stages=3):
            positions = first + tl.arange(0, KEYS)
            tile = _tile(keys, paging, request, positions, end, PAGE, scaled_mma, HAS_FP8)
            tl.store(row_scores + positions, _score(tile, query, HEADS), positions < end)
    else:
        end_row = tl.minimum(first_row + group, rows)
        members = tl.minimum(first_row + tl.arange(0, GROUP), end_row - 1)
        member_starts, member_ends = _view(bounds, members)[1:]
        tl.store(lengths + members, member_ends - member_starts, skipped == 0)
        while first_row < end_row:
            request, low, high, next_row = _run(bounds, members, first_row, end_row)
            for first in range(low + skipped, high, step):
                positions = first + tl.arange(0, KEYS)
                tile = _tile(keys, paging, request, positions, high, PAGE, scaled_mma, HAS_FP8)
                for row in tl.range(first_row, next_row, num_stages=3):
                    start, end = _view(bounds, row)[1:]
                    result = _score(tile, _query(queries, row, HEADS, PADDED_HEADS), HEADS)
                    seen = (start <= positions) & (positions < end)
                    tl.store(scores + row * pitch - start + positions, result, seen)
            first_row = next_row


@triton.jit
def _view(bounds: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request of one row or several, and the keys [start, end) that each sees."""
    starts, ends, requests, existing, max_keys, table_rows = bounds
    end = tl.minimum(tl.maximum(tl.load(ends + row), 0), existing)
    start, request = tl.zeros_like(end), tl.zeros_like(end)
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + row), 0), end)
    if requests is not None:
        request = tl.load(requests + row)
        end = tl.where((request >= 0) & (request < table_rows), end, 0)
    return request, start, start + tl.minimum(end - start, max_keys)


@triton.jit
def _run(
    bounds: tl.tuple, members: tl.tensor, first_row: tl.tensor, end_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adjacent rows that share keys with `first_row`: their request, their keys and their end."""
    request, start, end = _view(bounds, first_row)
    requests, starts, ends = _view(bounds, members)
    shares = (requests == request) & (starts < end) & (ends > start)
    next_row = tl.min(tl.where((members > first_row) & ~shares, members, end_row))
    inside = (members >= first_row) & (members < next_row)
    low, high = tl.min(tl.where(inside, starts, start)), tl.max(tl.where(inside, ends, end))
    return request, low, high, next_row


@triton.jit
def _query(
    queries: Queries, row: tl.tensor, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr
) -> tl.tuple:
    row, heads = tl.cast(row, tl.int64), tl.arange(0, PADDED_HEADS)
    exists = heads < HEADS
    values = load_rows(locate_heads(queries.heads, row, heads), exists, DEPTH)
    weights = tl.load(queries.weights + row * queries.weights_stride + heads, exists, 0.0)
    exponents: tl.tuple = ()
    if queries.block_scales is not None:
        exponents = (_exponents(queries.block_scales, row * HEADS + heads, exists),)
    return values, weights.to(tl.float32), exponents


@triton.jit
def _tile(
    keys: Keys,
    paging: tl.tuple,
    request: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    SCALED_MMA: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tuple:
    table, table_stride, pages = paging
    page, slot, exists = positions, positions % PAGE, positions < end
    if table is not None:
        page = tl.load(table + request * table_stride + positions // PAGE, exists, -1)
        exists = (page >= 0) & (page < pages)
    page = page.to(tl.int64)
    lines = keys.data + page * keys.page_stride + slot.to(tl.int64) * keys.slot_stride
    channels = tl.arange(0, DEPTH).to(tl.int64) * keys.channel_stride
    values = tl.load(lines[:, None] + channels[None, :], exists[:, None], 0.0)
    scales = 1.0
    if keys.scales is not None:
        scales = tl.load(keys.scales + page * keys.scales_page_stride + slot, exists)

    exponents: tl.tuple = ()
    if SCALED_MMA:
        exponents = (_exponents(keys.block_scales, page, exists),)
    elif keys.block_scales is not None:
        values = dequantised(values, _exponents(keys.block_scales, page, exists), HAS_FP8)
    elif values.dtype == tl.uint8:
        values = dequantised(values, None, HAS_FP8)
    return values, tl.where(exists, scales, float("nan")), exponents


@triton.jit
def _exponents(block_scales: tl.tensor, lines: tl.tensor, exists: tl.tensor) -> tl.tensor:
    places = lines[:, None] * BLOCKS + tl.arange(0, BLOCKS)[None, :]
    return tl.load(block_scales + places, exists[:, None], 0)


@triton.jit
def _score(tile: tl.tuple, query: tl.tuple, HEADS: tl.constexpr) -> tl.tensor:
    keys, scales, key_exponents = tile
    q, weights, q_exponents = query
    if len(q_exponents) == 0:
        products = tl.dot(keys, q.T)
    else:
        # Triton 3.8 fails on SM100 if it can tell that the accumulator starts at zero.
        zeros = tl.where(weights == weights, 0.0, weights)[None, :]
        zeros = tl.broadcast_to(zeros, (keys.shape[0], q.shape[0]))
        products = tl.dot_scaled(keys, key_exponents[0], "e4m3", q.T, q_exponents[0], "e4m3", zeros)
    by_head = tl.maximum(products, 0.0, tl.PropagateNan.ALL) * weights[None, :]
    if q.shape[0] > HEADS:  # an infinite key times a padding head is NaN
        by_head = tl.where(tl.arange(0, q.shape[0])[None, :] < HEADS, by_head, 0.0)
    return tl.sum(by_head, 1) * scales

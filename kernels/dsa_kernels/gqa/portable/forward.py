"""The forward pass: an online softmax over one query's list, or over one split of it.

Nothing is shared between queries, so gathering limits it: `4 D` bytes for each KV head and key.
"""

import triton.language as tl

from dsa_kernels.gqa.portable.gather import (
    dequantise,
    listed_slots,
    load_rows,
    own_tile,
    positions_of,
)
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import LOG2_E, LOWEST, NO_KEYS, normalised, online_softmax


@kernel(unaligned="indices lengths ends table requests k_scale v_scale lse")
def dsa_gqa_attend(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    v: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    pages: tl.int64,
    indices: tl.tensor, indices_token_stride: tl.int64, indices_list_stride: tl.int64,
    entries: tl.int32,
    lengths: tl.tensor | None, lengths_token_stride: tl.int64, lengths_list_stride: tl.int64,
    ends: tl.tensor | None, scale: tl.float32,
    table: tl.tensor | None, table_rows: tl.int32, table_width: tl.int64, table_stride: tl.int64,
    requests: tl.tensor | None,
    k_scale: tl.tensor | None, k_scale_stride: tl.int64,
    v_scale: tl.tensor | None, v_scale_stride: tl.int64,
    out: tl.tensor, lse: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """On a grid of (blocks, splits). With several splits, `out` and `lse` take partial results."""
    tile, split, splits = own_tile(KV_HEADS, GROUP, HEADS), tl.program_id(1), tl.num_programs(1)
    q_units = tile.token * q_token_stride + tile.heads * q_head_stride
    q_tile = load_rows(q, q_units, tile.is_head, WIDTH)
    indices += tile.token * indices_token_stride + tile.kv_head * indices_list_stride
    count = listed_slots(tile, lengths, lengths_token_stride, lengths_list_stride, entries, BLOCK)
    if table is None:
        end = pages
    else:
        request = tl.load(requests + tile.token)
        end = tl.where((request >= 0) & (request < table_rows), table_width * PAGE, 0)
        table += request * table_stride
    if ends is not None:
        end = tl.minimum(end, tl.load(ends + tile.token))
    scale *= LOG2_E
    if k_scale is not None:
        scale *= tl.load(k_scale + tile.kv_head * k_scale_stride)

    peak, total = tl.full((HEADS,), LOWEST, tl.float32), tl.zeros((HEADS,), tl.float32)
    mixed = tl.zeros((HEADS, WIDTH), tl.float32)
    for first in range(split * ROWS, count, splits * ROWS):
        page, exists = positions_of(indices, first + tl.arange(0, ROWS), count, end, BLOCK)
        row = (page.to(tl.uint64) % PAGE).to(tl.int64)  # unsigned, to allow shifts
        if table is not None:
            page = tl.load(table + (page.to(tl.uint64) // PAGE).to(tl.int64), exists, -1).to(
                tl.int64
            )
            exists = (page >= 0) & (page < pages)
        k_units = page * k_page_stride + row * k_row_stride + tile.kv_head * k_head_stride
        v_units = page * v_page_stride + row * v_row_stride + tile.kv_head * v_head_stride
        k_tile = dequantise(load_rows(k, k_units, exists, WIDTH), q_tile.dtype, HAS_FP8)
        v_tile = dequantise(load_rows(v, v_units, exists, WIDTH), q_tile.dtype, HAS_FP8)
        logits = tl.where(exists[None, :], tl.dot(q_tile, k_tile.T) * scale, NO_KEYS)
        weights, decay, peak, total = online_softmax(logits, peak, total)
        mixed = tl.dot(weights.to(q_tile.dtype), v_tile, mixed * decay)

    mixed, row_lse = normalised(mixed, peak, total)
    if v_scale is not None:
        mixed *= tl.load(v_scale + tile.kv_head * v_scale_stride)
    lines = tile.lines * splits + split
    places = lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + places, mixed, tile.is_head[:, None])
    tl.store(lse + lines, row_lse, tile.is_head)

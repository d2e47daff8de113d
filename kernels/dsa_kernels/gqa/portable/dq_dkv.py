"""The backward pass: P and dS again for each tile of a query's list, then dQ, dK and dV.

A block sums dK and dV over its heads and adds them atomically, which is what limits it: `8 D` bytes
for each KV head and key.
"""

import triton
import triton.language as tl

from dsa_kernels.gqa.portable.gather import listed_slots, load_rows, own_tile, positions_of
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import LOG2_E


@kernel(unaligned="indices lengths ends lse lse_grad fixed_scales")
def dsa_gqa_backward(
    q: tl.tensor, q_token_stride: tl.int64, q_head_stride: tl.int64,
    k: tl.tensor, k_page_stride: tl.int64, k_row_stride: tl.int64, k_head_stride: tl.int64,
    v: tl.tensor, v_page_stride: tl.int64, v_row_stride: tl.int64, v_head_stride: tl.int64,
    pages: tl.int64,
    indices: tl.tensor, indices_token_stride: tl.int64, indices_list_stride: tl.int64,
    entries: tl.int32,
    lengths: tl.tensor | None, lengths_token_stride: tl.int64, lengths_list_stride: tl.int64,
    ends: tl.tensor | None, scale: tl.float32,
    out: tl.tensor, lse: tl.tensor, out_grad: tl.tensor, lse_grad: tl.tensor,
    q_grad: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor, fixed_scales: tl.tensor | None,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    HEADS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A page is one row. `k_grad` and `v_grad` are FP32, or with `fixed_scales` int64."""
    tile, channels = own_tile(KV_HEADS, GROUP, HEADS), tl.arange(0, WIDTH)[None, :]
    q_units = tile.token * q_token_stride + tile.heads * q_head_stride
    q_tile = load_rows(q, q_units, tile.is_head, WIDTH)
    places, is_head = tile.lines[:, None] * WIDTH + channels, tile.is_head[:, None]
    upstream = tl.load(out_grad + places, is_head, 0.0)
    delta = tl.sum(upstream.to(tl.float32) * tl.load(out + places, is_head, 0.0).to(tl.float32), 1)
    delta -= tl.load(lse_grad + tile.lines, tile.is_head, 0.0)
    row_lse = tl.load(lse + tile.lines, tile.is_head, 0.0) * LOG2_E
    indices += tile.token * indices_token_stride + tile.kv_head * indices_list_stride
    count = listed_slots(tile, lengths, lengths_token_stride, lengths_list_stride, entries, BLOCK)
    end = pages
    if ends is not None:
        end = tl.minimum(end, tl.load(ends + tile.token))

    q_sum = tl.zeros((HEADS, WIDTH), tl.float32)
    for first in range(0, count, ROWS):
        rows, exists = positions_of(indices, first + tl.arange(0, ROWS), count, end, BLOCK)
        k_tile = load_rows(k, rows * k_page_stride + tile.kv_head * k_head_stride, exists, WIDTH)
        v_tile = load_rows(v, rows * v_page_stride + tile.kv_head * v_head_stride, exists, WIDTH)
        p = tl.exp2(tl.dot(q_tile, k_tile.T) * (scale * LOG2_E) - row_lse[:, None])
        ds = p * (tl.dot(upstream, v_tile.T) - delta[:, None]) * scale
        ds = tl.where(exists[None, :], ds, 0.0).to(q_tile.dtype)
        q_sum = tl.dot(ds, k_tile, q_sum)
        lines = rows * KV_HEADS + tile.kv_head
        _scatter(k_grad, lines, exists, tl.dot(ds.T, q_tile), fixed_scales)
        _scatter(v_grad, lines, exists, tl.dot(p.to(q_tile.dtype).T, upstream), fixed_scales)
    tl.store(q_grad + places, q_sum, is_head)


@triton.jit
def _scatter(
    sums: tl.tensor, lines: tl.tensor, exists: tl.tensor, rows: tl.tensor, scales: tl.tensor | None
) -> None:
    if scales is not None:
        rows = (rows * tl.load(scales + lines, exists, 0.0)[:, None]).to(tl.int64)
    targets = sums + lines[:, None] * rows.shape[1] + tl.arange(0, rows.shape[1])[None, :]
    tl.atomic_add(targets, rows, exists[:, None], "relaxed")

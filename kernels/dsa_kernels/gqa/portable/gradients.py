"""The backward pass: P and dS again for each tile of a query's list, then dQ, dK and dV.

A block sums dK and dV over its heads and adds them atomically, which is what limits it: `8 D` bytes
for each KV head and key.
"""

import triton
import triton.language as tl

from dsa_kernels.gqa.portable.gather import listed_slots, load_rows, own_work, positions_of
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
    work, channels = own_work(KV_HEADS, GROUP, HEADS), tl.arange(0, WIDTH)[None, :]
    q_units = work.token * q_token_stride + work.heads * q_head_stride
    q_tile = load_rows(q, q_units, work.is_head, WIDTH)
    places, is_head = work.lines[:, None] * WIDTH + channels, work.is_head[:, None]
    upstream = tl.load(out_grad + places, is_head, 0.0)
    delta = tl.sum(upstream.to(tl.float32) * tl.load(out + places, is_head, 0.0).to(tl.float32), 1)
    delta -= tl.load(lse_grad + work.lines, work.is_head, 0.0)
    row_lse = tl.load(lse + work.lines, work.is_head, 0.0) * LOG2_E
    indices += work.token * indices_token_stride + work.kv_head * indices_list_stride
    count = listed_slots(work, lengths, lengths_token_stride, lengths_list_stride, entries, BLOCK)
    end = pages
    if ends is not None:
        end = tl.minimum(end, tl.load(ends + work.token))

    q_sum = tl.zeros((HEADS, WIDTH), tl.float32)
    for first in range(0, count, ROWS):
        rows, exists = positions_of(indices, first + tl.arange(0, ROWS), count, end, BLOCK)
        k_tile = load_rows(k, rows * k_page_stride + work.kv_head * k_head_stride, exists, WIDTH)
        v_tile = load_rows(v, rows * v_page_stride + work.kv_head * v_head_stride, exists, WIDTH)
        p = tl.exp2(tl.dot(q_tile, k_tile.T) * (scale * LOG2_E) - row_lse[:, None])
        ds = p * (tl.dot(upstream, v_tile.T) - delta[:, None]) * scale
        ds = tl.where(exists[None, :], ds, 0.0).to(q_tile.dtype)
        q_sum = tl.dot(ds, k_tile, q_sum)
        lines = rows * KV_HEADS + work.kv_head
        _scatter(k_grad, lines, exists, tl.dot(ds.T, q_tile), fixed_scales)
        _scatter(v_grad, lines, exists, tl.dot(p.to(q_tile.dtype).T, upstream), fixed_scales)
    tl.store(q_grad + places, q_sum, is_head)


@triton.jit
def _scatter(
    sums: tl.tensor, lines: tl.tensor, exists: tl.tensor, terms: tl.tensor, scales: tl.tensor | None
) -> None:
    if scales is not None:
        terms = (terms * tl.load(scales + lines, exists, 0.0)[:, None]).to(tl.int64)
    targets = sums + lines[:, None] * terms.shape[1] + tl.arange(0, terms.shape[1])[None, :]
    tl.atomic_add(targets, terms, exists[:, None], "relaxed")

"""Scores compressed keys for all heads of a few queries, and keeps the best in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable import jit
from dsa_kernels.runtime.layout import chunked

_ROWS, _KEYS = 128, 64  # of a product
_LOG2_E = tl.constexpr(1.4426950408889634)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_MOST = tl.constexpr(0x7FFFFFFF)


def choose_blocks(
    q: Tensor, keys: Tensor, lse: Tensor, starts: Tensor, counts: Tensor, scale: float, out: Tensor
) -> None:
    (tokens, heads, width), (_, kv_heads, blocks) = q.shape, out.shape
    group, kept = (triton.next_power_of_2(n) for n in (heads // kv_heads, blocks))
    queries, q = min(max(_ROWS * 128 // max(width, 128) // group, 1), 16), chunked(q)
    with torch.cuda.device_of(q):
        dsa_choose_blocks[triton.cdiv(tokens, queries), kv_heads](
            *(q, keys.contiguous(), lse.contiguous(), starts, counts, out),
            *(*q.stride()[:2], tokens, scale, kv_heads, heads // kv_heads, group, width),
            *(queries, max(_KEYS, kept), blocks, kept),
            num_stages=2,
        )


@jit.kernel(unaligned="starts counts")
def dsa_choose_blocks(
    q: tl.tensor,
    keys: tl.tensor,
    lse: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    tokens: tl.int32,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0).to(tl.int64) * QUERIES, tl.program_id(1)
    row, channel = tl.arange(0, QUERIES * PADDED_GROUP)[:, None], tl.arange(0, WIDTH)
    owner, head = first + row // PADDED_GROUP, (kv_head * GROUP + row % PADDED_GROUP).to(tl.int64)
    exists = (owner < tokens) & (row % PADDED_GROUP < GROUP)
    rows = tl.load(q + owner * token_stride + head * head_stride + channel[None, :], exists, 0.0)
    offsets = tl.load(lse + owner * (KV_HEADS * GROUP) + head, exists, 0.0) * _LOG2_E

    token = first + tl.arange(0, QUERIES)[:, None]
    start = tl.load(starts + token, token < tokens, 0)
    count = tl.load(counts + token, token < tokens, 0)
    begin, end = tl.min(tl.where(count > 0, start, _MOST)), tl.max(start + count)
    # A score's bits above its index's complement: larger is better, and -1 is no block.
    best = tl.full((QUERIES, KEPT), -1, tl.int64)
    for at in range(tl.minimum(begin, end), end, KEYS):
        key = at + tl.arange(0, KEYS)[None, :]
        places = (key.to(tl.int64) * KV_HEADS + kv_head) * WIDTH + channel[:, None]
        logits = tl.dot(rows, tl.load(keys + places, key < end, 0.0))
        shares = tl.where(exists, tl.exp2(logits * (scale * _LOG2_E) - offsets), 0.0)
        scores = tl.sum(tl.reshape(shares, (QUERIES, PADDED_GROUP, KEYS)), 1)
        bits = tl.where(scores == scores, scores, 0.0).to(tl.int32, bitcast=True)
        index = key - start
        bits = tl.where((index == 0) | (index >= count - 2), _INFINITY_BITS + 1, bits)
        ranks = (bits.to(tl.int64) << 32) | (index ^ _MOST).to(tl.int64)
        ranks = tl.topk(tl.where((index >= 0) & (index < count), ranks, -1), KEPT)
        best = tl.topk(tl.reshape(tl.join(best, ranks), (QUERIES, 2 * KEPT)), KEPT)

    slot = tl.arange(0, KEPT)[None, :]
    chosen = tl.where(best < 0, -1, best.to(tl.int32) ^ _MOST)
    target = out + (token * KV_HEADS + kv_head) * BLOCKS + slot
    tl.store(target, chosen, (token < tokens) & (slot < BLOCKS))

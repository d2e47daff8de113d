"""Scores compressed keys for all heads of a few queries, then ranks each query's scores.

The scores pass through the workspace. In a product's layout many threads would repeat the ranking.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.portable import jit
from dsa_kernels.portable.rows import Heads, heads_of, load_rows, locate_heads
from dsa_kernels.portable.softmax import LOG2_E
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import chunked, chunks

_SCORE_TILING = 128, 64, 4, 2  # (head, query) pairs and keys of a product, warps, stages
_RANK_STEP = 256  # scores
_INFINITY_BITS = tl.constexpr(0x7F800000)
_MOST = tl.constexpr(0x7FFFFFFF)


def choose_blocks(
    q: Tensor, keys: Tensor, lse: Tensor, starts: Tensor, counts: Tensor, scale: float, out: Tensor
) -> None:
    (tokens, heads, width), (_, kv_heads, blocks) = q.shape, out.shape
    pairs, tile, warps, stages = _SCORE_TILING
    group, kept = (triton.next_power_of_2(n) for n in (heads // kv_heads, blocks))
    queries = min(max(pairs * 128 // max(width, 128) // group, 1), 16)
    q, keys, lse, pitch = chunked(q), keys.contiguous(), lse.contiguous(), len(keys)
    scores = workspace.borrow(q.device).view(torch.float32)
    for first, size in chunks(tokens, len(scores) // (kv_heads * pitch), 1):
        with torch.cuda.device_of(q):
            dsa_score_blocks[triton.cdiv(size, queries), kv_heads](
                heads_of(q[first:]), keys, lse[first:], starts[first:], counts[first:],
                scores, pitch, size, scale, kv_heads, heads // kv_heads, group, width,
                queries, tile, num_warps=warps, num_stages=stages,
            )  # fmt: skip
            dsa_rank_blocks[(size * kv_heads,)](
                scores, pitch, counts[first:], out[first:], kv_heads, _RANK_STEP, blocks, kept,
                num_warps=1,
            )  # fmt: skip


@jit.kernel(unaligned="lse starts counts")
def dsa_score_blocks(
    q: Heads, keys: tl.tensor, lse: tl.tensor,
    starts: tl.tensor, counts: tl.tensor, scores: tl.tensor,
    pitch: tl.int32, tokens: tl.int32, scale: tl.float32,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, WIDTH: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    first, kv_head = tl.program_id(0).to(tl.int64) * QUERIES, tl.program_id(1)
    # With the heads this far apart among the product's columns, one thread holds all that it sums.
    pair, channel = tl.arange(0, PADDED_GROUP * QUERIES), tl.arange(0, WIDTH)[None, :]
    owner, head = first + pair % QUERIES, (kv_head * GROUP + pair // QUERIES).to(tl.int64)
    is_head = pair // QUERIES < GROUP
    exists = (owner < tokens) & is_head
    rows = load_rows(locate_heads(q, owner, head), exists, WIDTH)
    offsets = tl.load(lse + owner * (KV_HEADS * GROUP) + head, exists, 0.0) * LOG2_E

    token = first + tl.arange(0, QUERIES)[None, :]
    start = tl.load(starts + token, token < tokens, 0)
    count = tl.load(counts + token, token < tokens, 0)
    begin, end = tl.min(tl.where(count > 0, start, _MOST)), tl.max(start + count)
    targets = scores + (token * KV_HEADS + kv_head) * pitch - start
    for at in range(tl.minimum(begin, end), end, KEYS):
        key = at + tl.arange(0, KEYS)[:, None]
        places = (key.to(tl.int64) * KV_HEADS + kv_head) * WIDTH + channel
        logits = tl.dot(tl.load(keys + places, key < end, 0.0), rows.T)
        shares = tl.exp2(logits * (scale * LOG2_E) - offsets[None, :])
        if GROUP < PADDED_GROUP:
            shares = tl.where(is_head[None, :], shares, 0.0)
        sums = tl.sum(tl.reshape(shares, (KEYS, PADDED_GROUP, QUERIES)), 1)
        tl.store(targets + key, sums, (key >= start) & (key < start + count))


@jit.kernel(unaligned="counts out")
def dsa_rank_blocks(
    scores: tl.tensor, pitch: tl.int32, counts: tl.tensor, out: tl.tensor,
    KV_HEADS: tl.constexpr, STEP: tl.constexpr, BLOCKS: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """One warp takes a list, because it finds a maximum in one instruction."""
    own, slot = tl.program_id(0), tl.arange(0, KEPT)
    count = tl.load(counts + own // KV_HEADS)
    # A score's bits above its index's complement: larger is better, and below 0 is no block.
    best = tl.full((KEPT,), -1, tl.int64)
    for at in range(0, count, STEP):
        index = at + tl.arange(0, STEP)
        score = tl.load(scores + own * pitch + index, index < count, 0.0)
        bits = tl.where(score == score, score, 0.0).to(tl.int32, bitcast=True)
        bits = tl.where((index == 0) | (index >= count - 2), _INFINITY_BITS + 1, bits)
        bits, ranks = tl.where(index < count, bits, -1), tl.full((KEPT,), -1, tl.int64)
        for place in range(BLOCKS):
            most = tl.max(bits)
            winner = tl.min(tl.where(bits == most, index, _MOST))
            bits = tl.where(index == winner, -1, bits)
            ranks = tl.where(slot == place, most.to(tl.int64) << 32 | winner ^ _MOST, ranks)
        best = tl.topk(tl.reshape(tl.join(best, ranks), (2 * KEPT,)), KEPT)
    chosen = tl.where(best < 0, -1, best.to(tl.int32) ^ _MOST)
    tl.store(out + own * BLOCKS + slot, chosen, slot < BLOCKS)

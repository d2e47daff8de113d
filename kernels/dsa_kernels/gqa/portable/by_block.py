"""The backward pass for lists of blocks: one block of keys against the queries that name it.

Atomics limit a backward pass. For 16 heads and 64 keys of width 128, going through a query's list
adds 64 KiB of dK and dV for each entry, unless neighbours share it. Here those stay in registers,
and an entry adds 8 KiB of dQ. The entries are sorted by chunk of queries, KV head and block, so the
Q, dO and dQ that are in use at one time fit the L2 cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.portable import gpu, jit
from dsa_kernels.portable.rows import Heads, heads_of, locate_heads
from dsa_kernels.portable.softmax import LOG2_E
from dsa_kernels.runtime.layout import ceil_div, chunked, dot_size

_HOPPER_TILING = 64, 4, 1  # (query, head) pairs in a step, warps, stages
_OTHER_TILING = 32, 4, 1
_CHUNK_QUERIES = 2  # for each block of keys: more add dK and dV less often, and take more cache
_LEAST_CHUNK = 256
_MOST_KEYS = 64
_PREPROCESS_LINES = 16
_INFINITY = tl.constexpr(float("inf"))


def backward(call: GqaCall, out: Tensor, lse: Tensor, out_grad: Tensor) -> tuple[Tensor, ...]:
    (tokens, heads, width), kv_heads, block = call.q.shape, call.kv_heads, call.block
    q, k, v = chunked(call.q), call.k.contiguous(), call.v.contiguous()
    blocks, out_grad = len(k) // block, chunked(out_grad.contiguous())
    queries, bounds = _by_block(call.indices, blocks)
    deltas, q_sums = torch.empty_like(lse), lse.new_empty(q.shape)
    k_sums, v_sums = lse.new_zeros((2, *k.shape))
    is_hopper = gpu.describe(q.device).capability == 90
    rows, warps, stages = _HOPPER_TILING if is_hopper else _OTHER_TILING
    group, keys = heads // kv_heads, min(dot_size(block), _MOST_KEYS)
    with torch.cuda.device_of(q):
        dsa_by_block_preprocess[(ceil_div(tokens * heads, _PREPROCESS_LINES),)](
            out, out_grad, deltas, q_sums, tokens * heads, _PREPROCESS_LINES, width
        )
        dsa_by_block_backward[len(bounds) - 1, ceil_div(block, keys)](
            heads_of(q), k, v, queries, bounds, call.ends, lse, deltas, out_grad,
            q_sums, k_sums, v_sums, blocks, call.scale,
            kv_heads, group, triton.next_power_of_2(group), width, block, keys, rows,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
    return q_sums.to(q.dtype), k_sums.to(q.dtype), v_sums.to(q.dtype)


def _by_block(chosen: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """Each entry's query, sorted, and the bounds of every [chunk, KV head, block] among them."""
    (tokens, kv_heads, entries), device = chosen.shape, chosen.device
    chunk = max(_CHUNK_QUERIES * blocks, _LEAST_CHUNK)
    segments = torch.arange(ceil_div(tokens, chunk) * kv_heads * blocks + 1, device=device).int()
    firsts = segments[:-1:blocks].view(-1, kv_heads)[torch.arange(tokens, device=device) // chunk]
    owners, order = torch.where(chosen < 0, -1, chosen + firsts[:, :, None]).flatten().sort()
    return (order // (kv_heads * entries)).int(), torch.searchsorted(owners, segments)


@jit.kernel(unaligned="")
def dsa_by_block_preprocess(
    out: tl.tensor, out_grad: tl.tensor, deltas: tl.tensor, q_sums: tl.tensor,
    lines: tl.int64, LINES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's dO . O, and zeros for its dQ."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    places, exists = line * WIDTH + tl.arange(0, WIDTH)[None, :], line < lines
    dout_out = tl.load(out + places, exists).to(tl.float32) * tl.load(out_grad + places, exists)
    tl.store(deltas + line, tl.sum(dout_out, 1, keep_dims=True), exists)
    tl.store(q_sums + places, 0.0, exists)


@jit.kernel(unaligned="ends")
def dsa_by_block_backward(
    q: Heads, k: tl.tensor, v: tl.tensor, queries: tl.tensor, bounds: tl.tensor, ends: tl.tensor,
    lse: tl.tensor, deltas: tl.tensor, out_grad: tl.tensor,
    q_sums: tl.tensor, k_sums: tl.tensor, v_sums: tl.tensor, blocks: tl.int32, scale: tl.float32,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """On a grid of (segments, tiles of a block)."""
    segment = tl.program_id(0)
    begin = tl.load(bounds + segment)
    count = (tl.load(bounds + segment + 1) - begin).to(tl.int32)
    if count > 0:
        kv_head, within = segment // blocks % KV_HEADS, tl.program_id(1) * KEYS + tl.arange(0, KEYS)
        key, channel = segment % blocks * BLOCK + within, tl.arange(0, WIDTH)[None, :]
        places = (key.to(tl.int64) * KV_HEADS + kv_head)[:, None] * WIDTH + channel
        is_key = (within < BLOCK)[:, None]
        k_tile, v_tile = tl.load(k + places, is_key, 0.0), tl.load(v + places, is_key, 0.0)
        # Zero times a key that is not finite would spoil earlier queries.
        k_tile = tl.where(tl.abs(k_tile) < _INFINITY, k_tile, 0.0).to(v_tile.dtype)
        stop = segment % blocks * BLOCK + BLOCK

        row = tl.arange(0, ROWS)
        head = kv_head * GROUP + row % PADDED_GROUP
        k_sum, v_sum = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
        for first in range(0, count, ROWS // PADDED_GROUP):
            entry = first + row // PADDED_GROUP
            exists = (entry < count) & (row % PADDED_GROUP < GROUP)
            token = tl.load(queries + begin + entry, exists, 0).to(tl.int64)
            line = token * (KV_HEADS * GROUP) + head
            row_lse, delta = tl.load(lse + line, exists, 0.0), tl.load(deltas + line, exists, 0.0)
            # A head that is not finite reads zeros, and its LSE spoils only the keys that it sees.
            row_lse = row_lse * LOG2_E + 0.0 * delta
            is_read = (exists & (tl.abs(row_lse) < _INFINITY))[:, None]
            q_rows = locate_heads(q, token, head)
            q_tile = tl.load(q_rows[:, None] + channel, is_read, 0.0)
            upstream = tl.load(out_grad + line[:, None] * WIDTH + channel, is_read, 0.0)
            sees = key[None, :] < tl.minimum(tl.load(ends + token, exists, 0), stop)[:, None]

            p = tl.exp2(tl.dot(q_tile, k_tile.T) * (scale * LOG2_E) - row_lse[:, None])
            ds = p * (tl.dot(upstream, v_tile.T) - delta[:, None]) * scale
            p = tl.where(sees, p, 0.0).to(q_tile.dtype)
            ds = tl.where(sees, ds, 0.0).to(q_tile.dtype)
            v_sum = tl.dot(p.T, upstream, v_sum)
            k_sum = tl.dot(ds.T, q_tile, k_sum)
            targets = q_sums + line[:, None] * WIDTH + channel
            tl.atomic_add(targets, tl.dot(ds, k_tile), exists[:, None], "relaxed")
        tl.atomic_add(k_sums + places, k_sum, is_key, "relaxed")
        tl.atomic_add(v_sums + places, v_sum, is_key, "relaxed")

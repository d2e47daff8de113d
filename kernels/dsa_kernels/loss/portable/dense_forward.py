"""The dense loss's two distributions, over tiles of queries by keys that loop over the heads.

They serve a grouped-query teacher, and the indexer, whose keys are a single KV head. A pair costs
`2 H D` FLOPs and, in the teacher, H exponentials; storing its sum costs 4 bytes. With 9 heads of
64 that is 3 ps of exponentials against 1 ps of memory on Hopper, so the sums go through memory.
"""

import triton
import triton.language as tl

from dsa_kernels.loss.portable.support import key_range, row_offsets
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads
from dsa_kernels.portable.softmax import LN_2, LOG2_E, LOWEST, NO_KEYS, online_softmax


@kernel(unaligned="starts ends lse")
def dsa_dense_lse(
    q: Heads,
    k: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    scale: tl.float32,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A block takes one head of a tile of queries. The last tiles, the longest, start first."""
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    head, queries = block % HEADS, block // HEADS * QUERIES + tl.arange(0, QUERIES)
    start, end = key_range(starts, ends, queries, rows, columns)
    q_tile = load_head(q, queries, rows, head, WIDTH)
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    common_start, common_end = tl.max(start), tl.min(end)
    for first in range(tl.min(start), tl.max(end), KEYS):
        keys = first + tl.arange(0, KEYS)
        k_tile = load_head(k, keys, columns, head // (HEADS // KV_HEADS), WIDTH)
        logits = tl.dot(q_tile, k_tile.T) * (scale * LOG2_E)
        if (first < common_start) | (first + KEYS > common_end):
            seen = (start[:, None] <= keys[None, :]) & (keys[None, :] < end[:, None])
            logits = tl.where(seen, logits, NO_KEYS)
        _, _, peak, total = online_softmax(logits, peak, total)
    result = (peak + tl.log2(total)) * LN_2
    tl.store(lse + queries.to(tl.int64) * HEADS + head, result, queries < rows)


@kernel(unaligned="starts ends per_head")
def dsa_dense_scores(
    q: Heads,
    k: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    scale: tl.float32,
    per_head: tl.tensor,
    out: tl.tensor,
    TEACHER: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sum one tile over the heads, unless no query sees it. `per_head` is LSEs or weights.

    Neighbouring blocks share their keys, so that each key leaves memory once.
    """
    tiles = tl.cdiv(rows, QUERIES)
    queries = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    first = tl.program_id(0) // tiles * KEYS
    start, end = key_range(starts, ends, queries, rows, columns)
    if tl.max(((start < first + KEYS) & (end > first)).to(tl.int32)) > 0:
        GROUP: tl.constexpr = HEADS // KV_HEADS
        keys = first + tl.arange(0, KEYS)
        row_values = per_head + queries.to(tl.int64) * HEADS
        sums = tl.zeros((QUERIES, KEYS), tl.float32)
        for kv_head in tl.range(KV_HEADS, num_stages=1):
            k_tile = load_head(k, keys, columns, kv_head, WIDTH)
            for member in tl.range(GROUP, num_stages=STAGES):
                head = kv_head * GROUP + member
                value = tl.load(row_values + head, queries < rows, 0.0)[:, None]
                products = tl.dot(load_head(q, queries, rows, head, WIDTH), k_tile.T)
                if TEACHER:
                    sums += tl.exp2(products * (scale * LOG2_E) - value * LOG2_E)
                else:
                    sums += tl.maximum(products, 0.0, tl.PropagateNan.ALL) * value
        places = row_offsets(queries, columns)[:, None] + keys[None, :]
        tl.store(out + places, sums, queries[:, None] < rows)


@triton.jit
def load_head(
    source: Heads, tokens: tl.tensor, count: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """One head of these tokens, with zeros from token `count` on."""
    lines = tokens.to(tl.int64) * source.token_stride + tl.cast(head, tl.int64) * source.head_stride
    places = lines[:, None] + tl.arange(0, WIDTH)[None, :]
    return tl.load(source.data + places, tokens[:, None] < count, 0.0)

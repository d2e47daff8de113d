"""Parameters and sizes that the kernels and their launcher share. Strides are bytes.

A *position* counts within a request. A *row* counts within the pool: `page << page_shift | offset`.
"""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Long, Pointer
from dsa_kernels.sm90.strided import ByHead

DECODE_HEADS = 16  # of one KV head, in a decode block
DECODE_KEYS = 16  # in one step of a decode warp
DECODE_WARPS = 4
COMBINE_THREADS = 128

QUERY_ROWS = 128  # (query, head) pairs in a prefill or backward block
UNION_TILE = 128  # a union has a whole number of these, and at least one
UNION_STRETCH = 1 << 17  # positions that one pass of the union kernel covers
UNION_PASS_BYTES = 76 << 10  # of shared memory, for the positions and masks of one pass


class Lists(NamedTuple):
    indices: Pointer
    token_stride: Long
    list_stride: Long  # 0 if the KV heads share a list
    entries: Int
    block_shift: Int
    lengths: Pointer
    lengths_token_stride: Long
    lengths_list_stride: Long
    ends: Pointer
    positions: Int  # that a request can have
    requests: Pointer
    table: Pointer  # null for contiguous rows
    table_stride: Long
    table_rows: Int
    page_shift: Int
    pages: Int


class Cache(NamedTuple):
    k: Pointer
    v: Pointer
    page_stride: Long
    row_stride: Int
    head_stride: Long
    k_scale: Pointer  # null for ones
    k_scale_stride: Int
    v_scale: Pointer
    v_scale_stride: Int


class Attend(NamedTuple):
    q: ByHead
    tokens: Int
    heads: Int
    group_size: Int
    head_blocks: Int  # thread blocks that share a KV head's query heads
    scale_log2: Float
    lists: Lists
    cache: Cache
    out: Pointer
    lse: Pointer


class Partials(NamedTuple):
    """Split-KV results, normalised: FP32 [tokens x heads, splits, width] and base-2 LSEs."""

    out: Pointer
    lse: Pointer
    splits: Int


class Decode(NamedTuple):
    call: Attend
    units: Int  # KV heads x head blocks
    partials: Partials
    kv_policy: Long


class Combine(NamedTuple):
    partials: Partials
    rows: Int
    width_shift: Int
    out: Pointer
    lse: Pointer


class Unions(NamedTuple):
    """For each group of neighbouring queries and each list, the rows that any of them names."""

    queries: Int  # in a group
    lists: Int
    capacity: Int
    sizes: Pointer  # [groups, lists]
    rows: Pointer  # [groups, lists, capacity]; -1 for padding
    masks: Pointer  # [groups, lists, capacity / 32, queries]: a bit for each row that it names


class IndexUnion(NamedTuple):
    lists: Lists
    tokens: Int
    unions: Unions
    pass_rows: Int  # the most that fit UNION_PASS_BYTES


class Prefill(NamedTuple):
    call: Attend
    unions: Unions


class Backward(NamedTuple):
    call: Attend  # of contiguous BF16 rows
    unions: Unions
    scale: Float
    dout: Pointer
    dlse: Pointer
    dq: Pointer
    kv_heads: Int
    dk: Pointer  # [rows, KV heads, width], in the order of `scatter.py`
    dv: Pointer
    fixed_scales: Pointer  # [rows, KV heads]: of both, if they are in fixed point

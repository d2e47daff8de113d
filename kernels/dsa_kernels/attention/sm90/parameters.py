"""Parameters and sizes that the attention kernels and their launcher share. Strides are bytes."""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Long, Pointer

TILE = 64  # keys in a tile, and query rows in a thread block
UNITED_SLOTS = 2048  # the longest lists that can be united
WIDENED_ROWS = 8  # by one thread block
TERM_ROWS = 8  # by one thread block
HEAD_BLOCKS = 2  # in a unit of the wide backward pass
FACTOR_BYTES = 2 * 2 * TILE * TILE  # of a tile, for one block of heads


def channel_slices(rope: bool) -> int:
    """How many thread blocks of `products.py` share a unit."""
    return 3 if rope else 4


class Cache(NamedTuple):
    rows: Pointer
    page_stride: Long
    row_stride: Int  # in a planar page, between the rows' values
    page_shift: Int  # contiguous rows are pages of one row
    pages: Int
    table: Pointer
    table_stride: Long
    table_rows: Int
    table_width: Int


class Attend(NamedTuple):
    q_latent: Pointer
    latent_token_stride: Long
    latent_head_stride: Long
    q_rope: Pointer
    rope_token_stride: Long
    rope_head_stride: Long
    tokens: Int
    heads: Int
    cache: Cache
    indices: Pointer
    indices_stride: Long
    slots: Int
    lengths: Pointer
    requests: Pointer
    window: Cache  # read only by the variants for DeepSeek-V4
    window_ends: Pointer
    window_size: Int
    scale_log2: Float
    sink: Pointer
    out: Pointer
    lse: Pointer
    multiprocessors: Int
    kv_policy: Long
    split_tiles: Int
    partial_out: Pointer  # null unless the keys are split; see merge.py for the layout
    partial_lse: Pointer


class Unite(NamedTuple):
    call: Attend
    lists: Pointer  # [groups, queries x (slots + window_size), 2]
    lengths: Pointer


class Widen(NamedTuple):
    cache: Cache
    rows: Pointer  # a BF16 page for each entry of the block table
    table: Pointer


class Merge(NamedTuple):
    partial_out: Pointer
    partial_lse: Pointer
    splits: Int
    heads: Int
    sink: Pointer
    out: Pointer
    lse: Pointer


class Backward(NamedTuple):
    """A *unit* is a list with the heads that add to its rows together: up to 64, or else 128."""

    call: Attend  # of contiguous BF16 rows
    units: Int
    out_grad: Pointer
    # For each head: its base-2 LSE, the share of its softmax that the sink leaves to the keys, and
    # a and b such that a logit's gradient is probability * (a * dot(out_grad, value) - b).
    terms: Pointer
    q_grad: Pointer
    kv_grad: Pointer  # FP32, in the order of `scatter.py`
    # A unit has room for `call.split_tiles` tiles in each of these, where they are in use.
    targets: Pointer  # each key's row of kv, or -1
    pieces: Pointer  # each key's BF16 gradient, in the deterministic mode
    factors: Pointer  # for each block of heads, two swizzled blocks of [head, key]


class WideBackward(NamedTuple):
    factored: Backward
    multiplied: Backward  # factored by the launch before


class Collect(NamedTuple):
    pieces: Pointer
    order: Pointer  # int64: the pieces, sorted by their target
    bounds: Pointer  # [rows + 1]: where each row of kv starts in `order`
    kv_grad: Pointer
    width: Int


class Terms(NamedTuple):
    rows: Int  # tokens x heads
    heads: Int
    scale: Float
    sink: Pointer
    out: Pointer
    lse: Pointer
    out_grad: Pointer
    lse_grad: Pointer
    terms: Pointer
    sink_parts: Pointer

"""Parameters and sizes that the attention kernels and their launcher share. Strides are bytes."""

from typing import Any, NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Long, Pointer
from dsa_kernels.sm90.strided import ByHead, ByRow

TILE = 64  # keys in a tile, and query rows in a thread block
UNION_SLOTS = 2048  # the longest lists that an index union takes
BLOCK_UNION_SLOTS = 4096  # of all the lists that one block unites
BLOCK_UNION_ROWS = 1 << 27  # its positions and rows lie below this
HEAD_GROUP = 16  # heads in a block of `split_channels.py`
CHANNEL_SLICE = 16  # and its channels
SCORE_BYTES = HEAD_GROUP * TILE * 4
LEAST_COMMON = 4 * TILE  # keys that make the backward pass take two queries as a pair
DEQUANTISED_ROWS = 8  # by one thread block
PREPROCESS_ROWS = 8  # by one thread block
HEAD_BLOCKS = 2  # in a unit of the two-step backward pass
P_DS_BYTES = 2 * 2 * TILE * TILE  # of a tile, for one block of heads


def channel_slices(rope: bool) -> int:
    """How many thread blocks of `gemms.py` share a unit."""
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
    q_latent: ByHead
    q_rope: ByHead
    tokens: Int
    heads: Int
    cache: Cache
    indices: ByRow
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
    partial_out: Pointer  # null unless the keys are split; see combine.py for the layout
    partial_lse: Pointer
    tokens_per_request: Int
    scores: Pointer  # null, or [tokens, groups of heads, tiles] accumulators for split_channels.py

    def dense_row(self, token: Any, head: Any) -> Any:
        """The row in a contiguous [tokens, heads, ...] tensor."""
        return token * self.heads + head


class IndexUnion(NamedTuple):
    call: Attend
    lists: Pointer  # [groups, queries x (slots + window_size), 2]
    lengths: Pointer


class Redo(NamedTuple):
    call: Attend  # with each query's own list
    queries: Int  # that shared a union


class Dequantise(NamedTuple):
    cache: Cache
    rows: Pointer  # a BF16 page for each entry of the block table
    table: Pointer


class Combine(NamedTuple):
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
    dout: Pointer
    # For each head: its base-2 LSE, the share of its softmax that the sink leaves to the keys, and
    # a and b such that dS = P * (a * dP - b).
    stats: Pointer
    dq: Pointer
    dkv: Pointer  # FP32, in the order of `scatter.py`
    # A unit has room for `call.split_tiles` tiles in each of these, where they are in use.
    targets: Pointer = None  # each key's row of kv, or -1
    partial_dkv: Pointer = None  # each key's BF16 dKV, in the deterministic mode
    p_ds: Pointer = None  # for each block of heads, dS and P: two swizzled blocks of [head, key]
    common_tiles: Pointer = None  # of each pair of neighbouring queries; see `pair_lists.py`
    cursor: Pointer = None  # see `sweep.py`


class PairLists(NamedTuple):
    call: Attend
    lists: Pointer  # [2 x pairs, slots]
    lengths: Pointer
    common_tiles: Pointer


class TwoStep(NamedTuple):
    p_ds: Backward
    gemms: Backward  # whose P and dS the launch before computed


class SegmentedReduction(NamedTuple):
    partial_dkv: Pointer
    order: Pointer  # int64: the partials, sorted by their target
    bounds: Pointer  # [rows + 1]: where each row of kv starts in `order`; a spare 0 precedes it
    dkv: Pointer
    width: Int


class Mixed(NamedTuple):
    chunk: Backward
    reduction: SegmentedReduction  # of the chunk before
    leading: Int  # thread blocks that reduce from the start


class Preprocess(NamedTuple):
    rows: Int  # tokens x heads
    heads: Int
    scale: Float
    sink: Pointer
    out: Pointer
    lse: Pointer
    dout: Pointer
    dlse: Pointer
    stats: Pointer
    sink_parts: Pointer
    shared_lengths: Pointer  # null without index unions; -1 keeps a query out of its union


class Postprocess(NamedTuple):
    call: Attend
    shared_lengths: Pointer
    dq: Pointer
    dkv: Pointer  # BF16
    width: Int

"""What the host passes to each kernel. Strides and sizes of memory are in bytes."""

from typing import NamedTuple

from dsa_kernels.jit.parameters import Float, Int, Long, Pointer

TILE = 64  # rows of a product, and the most tokens of a thread block
STAGE_BYTES = 128  # of each row, which for E4M3 is one block of scales
MOST_SPLITS = 8
MOST_RANK = 2048
MOST_INDEX_HEADS = 64
QUANTISED_GROUPS = 16  # by a thread block at once
INDEX_ROWS = 32  # index queries that a thread block rotates
SLICES = 8  # of the latent channels, each with its own thread block
COMBINED_PARTIALS = 128  # by a thread block, over its tokens and their splits


class Activations(NamedTuple):
    """A GEMM's input in both formats, since each matrix has its own."""

    values: Pointer  # BF16 [tokens, width]
    codes: Pointer  # E4M3 [tokens, width]
    scales: Pointer  # FP32 [width / 128, tokens]
    tokens: Int
    width: Int


class Floats(NamedTuple):
    start: Pointer
    is_fp32: Int  # or else BF16


class Gains(NamedTuple):
    values: Floats
    epsilon: Float


class Rotary(NamedTuple):
    angles: Floats
    rows: Int
    positions: Pointer  # int64
    index_interleaved: Int


class Pages(NamedTuple):
    start: Pointer
    slots: Pointer  # int64
    capacity: Long  # in slots
    page_size: Int
    page_stride: Long
    row_stride: Int


class Quantise(NamedTuple):
    x: Activations
    weights: Pointer  # of the first GEMM
    prefetched: Int
    warp_share: Int


class Matrix(NamedTuple):
    weight: Pointer
    scales: Pointer  # null for BF16
    x: Pointer
    x_scales: Pointer
    rows: Int
    stages: Int  # in a row of `weight`, and of `x`
    splits: Int
    split_stages: Int
    column: Int  # of the output, for its first row


class Gemm(NamedTuple):
    first: Matrix
    second: Matrix
    first_blocks: Int
    tokens: Int
    out: Pointer  # BF16 [tokens, columns], or FP32 [splits, tokens, columns]
    columns: Int
    is_partial: Int
    policy: Long
    is_paced: Int  # whether a warpgroup has one stage in flight at a time before the wait


class Normalise(NamedTuple):
    partials: Pointer
    columns: Int
    splits: Int
    index_splits: Int
    q: Activations
    q_norm: Gains
    kv_norm: Gains
    key_norm: Gains
    key_bias: Pointer
    rotary: Rotary
    rows: Pages
    rows_are_fp8: Int
    keys: Pages
    index_heads: Int
    head_weights: Pointer


class HeadWeights(NamedTuple):
    start: Pointer  # BF16 [heads, rows, 512]
    head_stride: Long
    row_stride: Long
    heads: Int


class Absorb(NamedTuple):
    projected: Pointer  # BF16 [tokens, columns]: the heads' queries, then the index queries
    columns: Int
    tokens: Int
    key: HeadWeights
    absorbing_blocks: Int
    rotary: Rotary
    absorbed: Pointer
    rotated: Pointer
    index_heads: Int
    index_q: Pointer
    head_weights: Pointer
    head_scale: Float


class Value(NamedTuple):
    attended: Pointer  # attention's partial outputs, or with one split its BF16 output
    partial_lse: Pointer
    splits: Int
    value: HeadWeights
    groups: Int  # of 128 channels in a head's value
    out: Activations

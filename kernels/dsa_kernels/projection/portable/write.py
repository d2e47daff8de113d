"""The cache writer: for each token, one block for its indexer and one for its keys and values.

A decode step pays for launches and for chains of dependent loads, not for bytes. So this is one
launch, and a block asks for all that it reads before it stores anything.
"""

import triton
import triton.language as tl

from dsa_kernels import formats
from dsa_kernels.portable import fp8
from dsa_kernels.projection import call

_WIDTH = tl.constexpr(formats.INDEX_DIM)
_ROTARY = tl.constexpr(formats.ROPE_DIM)
_PAIRS = tl.constexpr(formats.ROPE_DIM // 2)
_EPSILON = tl.constexpr(call.NORM_EPSILON)
_MIN_SCALE = tl.constexpr(formats.MIN_INDEX_SCALE)


@triton.jit
def _load_quarters(rows: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    """FP32 tiles of one shape, which share their reductions. RoPE pairs the first two."""
    at = rows + tl.arange(0, _PAIRS)[None, :]
    return (
        tl.load(at, exists, other=0.0).to(tl.float32),
        tl.load(at + _PAIRS, exists, other=0.0).to(tl.float32),
        tl.load(at + 2 * _PAIRS, exists, other=0.0).to(tl.float32),
        tl.load(at + 3 * _PAIRS, exists, other=0.0).to(tl.float32),
    )


@triton.jit
def _rotate_and_store(
    quarters: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    targets: tl.tensor,
    exists: tl.tensor,
    DTYPE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Store the rows' E4M3 codes, and return their scales."""
    a = (quarters[0] * cos - quarters[1] * sin).to(DTYPE).to(tl.float32)
    b = (quarters[1] * cos + quarters[0] * sin).to(DTYPE).to(tl.float32)
    c, d = quarters[2].to(DTYPE).to(tl.float32), quarters[3].to(DTYPE).to(tl.float32)
    largest = tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.maximum(tl.abs(c), tl.abs(d)))
    scales = fp8.scale_for(tl.max(largest, axis=1, keep_dims=True), _MIN_SCALE)
    inverses = tl.div_rn(1.0, scales)  # exact, since these are powers of two
    at = targets + tl.arange(0, _PAIRS)[None, :]
    tl.store(at, fp8.to_e4m3(a * inverses, NATIVE), exists)
    tl.store(at + _PAIRS, fp8.to_e4m3(b * inverses, NATIVE), exists)
    tl.store(at + 2 * _PAIRS, fp8.to_e4m3(c * inverses, NATIVE), exists)
    tl.store(at + 3 * _PAIRS, fp8.to_e4m3(d * inverses, NATIVE), exists)
    return scales


@triton.jit
def _normalised(key: tl.tensor, weight: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, ...]:
    row = tl.zeros((1, 1), tl.int32)
    a, b, c, d = _load_quarters(key + row, row == 0)
    gains, shifts = _load_quarters(weight + row, row == 0), _load_quarters(bias + row, row == 0)
    mean = tl.sum(a + b + c + d, axis=1, keep_dims=True) / _WIDTH
    a, b, c, d = a - mean, b - mean, c - mean, d - mean
    variance = tl.sum(a * a + b * b + c * c + d * d, axis=1, keep_dims=True) / _WIDTH
    inverse = tl.div_rn(1.0, tl.sqrt_rn(variance + _EPSILON))
    return (
        a * inverse * gains[0] + shifts[0],
        b * inverse * gains[1] + shifts[1],
        c * inverse * gains[2] + shifts[2],
        d * inverse * gains[3] + shifts[3],
    )


# An engine's positions and slots may start anywhere in their buffers. Strides stay in the key:
# they are multiples of 16 in every engine, which allows wide stores.
@triton.jit(
    do_not_specialize=[
        "positions",
        "index_slots",
        "index_slot_count",
        "angle_count",
        "slots",
        "k_scale",
        "v_scale",
        "slot_count",
    ]
)
def dsa_write_caches(
    projected: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    index_slots: tl.tensor,
    index_pages: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    index_page_stride: tl.int64,
    index_slot_count: tl.int64,
    angle_count: tl.int64,
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    k_pages: tl.tensor,
    v_pages: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_stride: tl.int64,
    v_stride: tl.int64,
    page_stride: tl.int64,
    row_stride: tl.int64,
    head_stride: tl.int64,
    slot_count: tl.int64,
    INDEX_HEADS: tl.constexpr,
    BLOCK_INDEX_HEADS: tl.constexpr,
    ANGLES: tl.constexpr,
    INDEX_PAGE_SIZE: tl.constexpr,
    HEAD_SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    K_SCALE_STRIDE: tl.constexpr,
    V_SCALE_STRIDE: tl.constexpr,
    NATIVE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)

    if INDEX_HEADS > 0:  # noqa: SIM102 (Triton must drop the body, whose pointers may be None)
        if part == 0:
            position = tl.load(positions + token).to(tl.int64)
            index_slot = tl.load(index_slots + token).to(tl.int64)
            row = projected + token * ((INDEX_HEADS + 1) * _WIDTH + INDEX_HEADS)
            heads = tl.arange(0, BLOCK_INDEX_HEADS)[:, None]
            is_head, at = heads < INDEX_HEADS, token * INDEX_HEADS + heads
            queries = _load_quarters(row + heads * _WIDTH, is_head)
            weight = tl.load(row + (INDEX_HEADS + 1) * _WIDTH + heads, is_head).to(tl.float32)
            turns = angles + tl.minimum(tl.maximum(position, 0), angle_count - 1) * ANGLES
            turns += tl.arange(0, _PAIRS)[None, :] * (ANGLES // _ROTARY)
            cos, sin = tl.load(turns).to(tl.float32), tl.load(turns + ANGLES // 2).to(tl.float32)
            key = _normalised(row + INDEX_HEADS * _WIDTH, norm_weight, norm_bias)

            DTYPE: tl.constexpr = projected.dtype.element_ty
            scales = _rotate_and_store(queries, cos, sin, q + at * _WIDTH, is_head, DTYPE, NATIVE)
            tl.store(weights + at, weight * HEAD_SCALE * scales, is_head)

            page = index_pages + index_slot // INDEX_PAGE_SIZE * index_page_stride
            offset = index_slot % INDEX_PAGE_SIZE + tl.zeros((1, 1), tl.int64)
            is_kept = (index_slot >= 0) & (index_slot < index_slot_count)
            scale = _rotate_and_store(key, cos, sin, page + offset * _WIDTH, is_kept, DTYPE, NATIVE)
            page_scales = (page + INDEX_PAGE_SIZE * _WIDTH).to(tl.pointer_type(tl.float32))
            tl.store(page_scales + offset, scale, is_kept)

    if KV_HEADS > 0:  # noqa: SIM102
        if part == tl.num_programs(1) - 1:
            slot = tl.load(slots + token).to(tl.int64)
            kv_heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
            channels = tl.arange(0, BLOCK_WIDTH)[None, :]
            exists = (kv_heads < KV_HEADS) & (channels < HEAD_WIDTH)
            keys = tl.load(k + token * k_stride + kv_heads * HEAD_WIDTH + channels, exists)
            values = tl.load(v + token * v_stride + kv_heads * HEAD_WIDTH + channels, exists)
            if k_scale is not None:
                key_scales = tl.load(k_scale + kv_heads * K_SCALE_STRIDE, kv_heads < KV_HEADS)
                value_scales = tl.load(v_scale + kv_heads * V_SCALE_STRIDE, kv_heads < KV_HEADS)
                keys = fp8.to_e4m3(tl.div_rn(keys.to(tl.float32), key_scales), NATIVE)
                values = fp8.to_e4m3(tl.div_rn(values.to(tl.float32), value_scales), NATIVE)
            target = slot // PAGE_SIZE * page_stride + slot % PAGE_SIZE * row_stride
            target += kv_heads * head_stride + channels
            exists &= (slot >= 0) & (slot < slot_count)
            tl.store(k_pages + target, keys, exists)
            tl.store(v_pages + target, values, exists)

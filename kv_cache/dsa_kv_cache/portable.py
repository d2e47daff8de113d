"""Triton page writers: one warp per token, and nothing that waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels import formats
from dsa_kernels.portable import fp8, gpu

_LATENT_DIM = tl.constexpr(formats.LATENT_DIM)
_ROPE_DIM = tl.constexpr(formats.ROPE_DIM)
_INDEX_DIM = tl.constexpr(formats.INDEX_DIM)
_GROUP_SIZE = tl.constexpr(formats.GROUP_SIZE)
_GROUPS = tl.constexpr(formats.LATENT_DIM // formats.GROUP_SIZE)
_SCALES_OFFSET = tl.constexpr(formats.FP8_SCALES_OFFSET)
_ROPE_OFFSET = tl.constexpr(formats.FP8_ROPE_OFFSET)
_MIN_LATENT_SCALE = tl.constexpr(formats.MIN_LATENT_SCALE)
_MIN_INDEX_SCALE = tl.constexpr(formats.MIN_INDEX_SCALE)
_MIN_PLANAR_SCALE = tl.constexpr(formats.MIN_PLANAR_SCALE)
_PLANAR_CODES = tl.constexpr(formats.PLANAR_CODES)
_PLANAR_GROUP_SIZE = tl.constexpr(formats.PLANAR_GROUP_SIZE)
_PLANAR_VALUE_BYTES = tl.constexpr(formats.PLANAR_VALUE_BYTES)
_PLANAR_SCALE_BYTES = tl.constexpr(formats.PLANAR_SCALE_BYTES)
_PLANAR_BYTES = tl.constexpr(formats.PLANAR_LATENT_BYTES)


@triton.jit
def _write_planar(
    page: tl.tensor,
    offset: tl.tensor,
    latent: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    groups = tl.arange(0, _PLANAR_SCALE_BYTES)
    columns = groups[:, None] * _PLANAR_GROUP_SIZE + tl.arange(0, _PLANAR_GROUP_SIZE)[None, :]
    values = tl.load(latent + columns).to(tl.float32)
    scales = fp8.scale_for(tl.max(tl.abs(values), axis=1), _MIN_PLANAR_SCALE)
    row = page + offset * _PLANAR_VALUE_BYTES
    codes = fp8.to_e4m3(tl.div_rn(values, scales[:, None]), NATIVE)
    tl.store(row + columns, codes, columns < _PLANAR_CODES)
    rope = (row + _PLANAR_CODES).to(tl.pointer_type(tl.bfloat16)) - _PLANAR_CODES
    tl.store(rope + columns, values, columns >= _PLANAR_CODES)
    exponents = tl.where(
        groups < _PLANAR_SCALE_BYTES - 1, scales.to(tl.int32, bitcast=True) >> 23, 0
    )
    tl.store(
        page + PAGE_SIZE * _PLANAR_VALUE_BYTES + offset * _PLANAR_SCALE_BYTES + groups, exponents
    )


@triton.jit
def _write_index_key(
    page: tl.tensor,
    offset: tl.tensor,
    key: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    columns = tl.arange(0, _INDEX_DIM)
    values = tl.load(key + columns)
    if page.dtype.element_ty == tl.uint8:
        values = values.to(tl.float32)
        scale = fp8.scale_for(tl.max(tl.abs(values), axis=0), _MIN_INDEX_SCALE)
        codes = fp8.to_e4m3(tl.div_rn(values, scale), NATIVE)
        tl.store(page + offset * _INDEX_DIM + columns, codes)
        tl.store((page + PAGE_SIZE * _INDEX_DIM).to(tl.pointer_type(tl.float32)) + offset, scale)
    else:
        tl.store(page + offset * _INDEX_DIM + columns, values)


# Triton reads the annotations: a plain `int` would cut a stride to 32 bits.
@triton.jit(do_not_specialize=["num_slots"])
def dsa_write_rows(
    pages: tl.tensor,
    rows: tl.tensor,
    rope: tl.tensor,
    slots: tl.tensor,
    page_stride: tl.int64,
    row_stride: tl.int64,
    rope_stride: tl.int64,
    slot_stride: tl.int64,
    num_slots: tl.int64,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_ROPE: tl.constexpr,
    FP8: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if (slot < 0) | (slot >= num_slots):
        return
    page, offset = pages + slot // PAGE_SIZE * page_stride, slot % PAGE_SIZE
    if WIDTH < _LATENT_DIM:
        _write_index_key(page, offset, rows + token * row_stride, PAGE_SIZE, NATIVE)
        return
    if WIDTH == _PLANAR_BYTES:
        _write_planar(page, offset, rows + token * row_stride, PAGE_SIZE, NATIVE)
        return

    row = page + offset * WIDTH
    groups = tl.arange(0, _GROUPS)
    columns = groups[:, None] * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
    values = tl.load(rows + token * row_stride + columns)
    rope_columns = tl.arange(0, _ROPE_DIM)
    if HAS_ROPE:
        tail = tl.load(rope + token * rope_stride + rope_columns)
    else:
        tail = tl.zeros([_ROPE_DIM], tl.float32)

    if FP8:
        values = values.to(tl.float32)
        scales = fp8.scale_for(tl.max(tl.abs(values), axis=1), _MIN_LATENT_SCALE)
        tl.store(row + columns, fp8.to_e4m3(tl.div_rn(values, scales[:, None]), NATIVE))
        tl.store((row + _SCALES_OFFSET).to(tl.pointer_type(tl.float32)) + groups, scales)
        tl.store((row + _ROPE_OFFSET).to(tl.pointer_type(tl.bfloat16)) + rope_columns, tail)
    else:
        tl.store(row + columns, values)
        if HAS_ROPE:
            tl.store(row + _LATENT_DIM + rope_columns, tail)


def write_rows(pages: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    """The pages' width says whether `rows` are latents or index keys."""
    num_pages, page_size, width = pages.shape
    rope_or_unread = rows if rope is None else rope
    with torch.cuda.device_of(pages):
        dsa_write_rows[(len(slots),)](
            pages,
            rows,
            rope_or_unread,
            slots,
            pages.stride(0),
            rows.stride(0),
            rope_or_unread.stride(0),
            slots.stride(0),
            num_pages * page_size,
            PAGE_SIZE=page_size,
            WIDTH=width,
            HAS_ROPE=rope is not None,
            FP8=pages.dtype == torch.uint8,
            NATIVE=gpu.describe(pages.device).rounds_to_fp8,
            num_warps=1,
        )

"""Triton page writers: one warp per token, and nothing that waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels import formats
from dsa_kernels.portable import fp8, gpu
from dsa_kernels.portable.rows import pointer_to

_ROPE_DIM = tl.constexpr(formats.ROPE_DIM)


def write_rows(pages: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    (num_pages, page_size, width), channels = pages.shape, rows.shape[1]
    layout = (channels, formats.GROUP_SIZE, 0.0, width)
    if pages.dtype == torch.uint8:
        layout = formats.FP8_FORMATS[width]
    strides = (
        pages.stride(0),
        rows.stride(0),
        0 if rope is None else rope.stride(0),
        slots.stride(0),
    )
    sizes = num_pages * page_size, page_size, width, channels
    native = gpu.describe(pages.device).rounds_to_fp8
    with torch.cuda.device_of(pages):
        launch = dsa_write_rows[(len(slots),)]
        launch(pages, rows, rope, slots, *strides, *sizes, *layout, native, num_warps=1)


# Triton reads the annotations: a plain `int` would cut a stride to 32 bits.
@triton.jit(do_not_specialize=["num_slots"])
def dsa_write_rows(
    pages: tl.tensor,
    rows: tl.tensor,
    rope: tl.tensor | None,
    slots: tl.tensor,
    page_stride: tl.int64,
    row_stride: tl.int64,
    rope_stride: tl.int64,
    slot_stride: tl.int64,
    num_slots: tl.int64,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    MIN_SCALE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """The four constants from `CODES` on are the pages' `Fp8Format`."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if (slot < 0) | (slot >= num_slots):
        return
    page, offset = pages + slot // PAGE_SIZE * page_stride, slot % PAGE_SIZE
    row, groups = page + offset * ROW_SIZE, tl.arange(0, CHANNELS // GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(rows + token * row_stride + columns)
    rope_columns, tail = tl.arange(0, _ROPE_DIM), tl.zeros([_ROPE_DIM], tl.float32)
    if rope is not None:
        tail = tl.load(rope + token * rope_stride + rope_columns)

    if pages.dtype.element_ty != tl.uint8:
        tl.store(row + columns, values)
        if rope is not None:
            tl.store(row + CHANNELS + rope_columns, tail)
    else:
        values = values.to(tl.float32)
        scales = fp8.scale_for(tl.max(tl.abs(values), axis=1), MIN_SCALE)
        codes = fp8.to_e4m3(tl.div_rn(values, scales[:, None]), NATIVE)
        tl.store(row + columns, codes, columns < CODES)
        planar_scales = page + PAGE_SIZE * ROW_SIZE + offset * (WIDTH - ROW_SIZE)
        if ROW_SIZE == WIDTH:  # the scales and RoPE follow the codes
            tl.store(pointer_to(row + CODES, tl.float32) + groups, scales)
            tl.store(pointer_to(row + WIDTH - 2 * _ROPE_DIM, tl.bfloat16) + rope_columns, tail)
        elif CODES == CHANNELS:  # an index key
            tl.store(pointer_to(planar_scales, tl.float32) + groups, scales)
        else:  # a planar latent, whose last channels stay BF16
            rest = pointer_to(row + CODES, tl.bfloat16) - CODES
            tl.store(rest + columns, values, columns >= CODES)
            exponents = scales.to(tl.int32, bitcast=True) >> 23
            tl.store(planar_scales + groups, tl.where(groups < CODES // GROUP, exponents, 0))

"""Each width, page layout and FP8 scale rule. The formats are vLLM's.

Pages are `[pages, page_size, width]`, and FP8 pages are uint8.

FP8 latent row, 656 bytes:  512 E4M3 values | 4 FP32 scales, one per 128 | 64 BF16 RoPE values
FP8 latent page, planar:    page_size x (448 E4M3 values | 64 BF16 RoPE values)
                            | page_size x (7 scale exponents, one per 64 | a zero byte)
FP8 index page, planar:     page_size x 128 E4M3 values | page_size FP32 scales
"""

from typing import NamedTuple

import torch
from torch import Tensor

LATENT_DIM = 512
ROPE_DIM = 64
INDEX_DIM = 128
GROUP_SIZE = 128  # values that share a scale

FP8_SCALES_OFFSET = LATENT_DIM
FP8_ROPE_OFFSET = FP8_SCALES_OFFSET + 4 * (LATENT_DIM // GROUP_SIZE)
FP8_LATENT_BYTES = FP8_ROPE_OFFSET + 2 * ROPE_DIM
FP8_INDEX_BYTES = INDEX_DIM + 4

PLANAR_CODES = LATENT_DIM - ROPE_DIM
PLANAR_VALUE_BYTES = PLANAR_CODES + 2 * ROPE_DIM
PLANAR_SCALE_BYTES = 8
PLANAR_LATENT_BYTES = PLANAR_VALUE_BYTES + PLANAR_SCALE_BYTES

# A scale is the least power of two that brings its values within 448, which is 1.75 * 2**8. Added
# to an FP32's bits, SCALE_CARRY carries into the exponent exactly if the significand exceeds 1.75.
E4M3_MAX_EXPONENT = 8
SCALE_CARRY = 0x1FFFFF
# vLLM floors a 656-byte row's scales at 1e-4 and the others at 1e-4 / 448, then rounds up.
MIN_LATENT_SCALE = 2.0**-13
MIN_INDEX_SCALE = 2.0**-22
MIN_ACTIVATION_SCALE = 2.0**-33  # of a block-FP8 GEMM's input: 1e-10, rounded up

_INFINITY_BITS = 0x7F800000


class Fp8Format(NamedTuple):
    codes: int  # the leading channels, which become E4M3
    group: int  # of them share a scale
    min_scale: float
    row_bytes: int  # in a planar page, without the scales


FP8_FORMATS = {  # by the pages' width
    FP8_LATENT_BYTES: Fp8Format(LATENT_DIM, GROUP_SIZE, MIN_LATENT_SCALE, FP8_LATENT_BYTES),
    PLANAR_LATENT_BYTES: Fp8Format(PLANAR_CODES, 64, MIN_INDEX_SCALE, PLANAR_VALUE_BYTES),
    FP8_INDEX_BYTES: Fp8Format(INDEX_DIM, GROUP_SIZE, MIN_INDEX_SCALE, INDEX_DIM),
}


def scale_exponents(values: Tensor) -> Tensor:
    """The biased exponent of each FP32 row's scale, as int32. NaN counts as an infinity."""
    largest = values.abs().view(torch.int32).amax(-1).clamp_(max=_INFINITY_BITS)
    return (((largest + SCALE_CARRY) >> 23) - E4M3_MAX_EXPONENT).clamp_(min=0)


def power_of_two(biased_exponents: Tensor) -> Tensor:
    return (biased_exponents.int() << 23).view(torch.float32)


def quantize(values: Tensor, min_scale: float) -> tuple[Tensor, Tensor]:
    """Return E4M3 values, and each row's FP32 scale."""
    values = values.float()
    scales = power_of_two(scale_exponents(values)).clamp_(min=min_scale)
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


def is_planar(pages: Tensor) -> bool:
    return pages.shape[-1] in (PLANAR_LATENT_BYTES, FP8_INDEX_BYTES)


def planes(pages: Tensor) -> list[Tensor]:
    """Views `[pages, page_size, bytes]` of the values and of the scales; or else just `pages`."""
    if not is_planar(pages):
        return [pages]
    _, page_size, width = pages.shape
    parts = pages.flatten(1).tensor_split([page_size * FP8_FORMATS[width].row_bytes], 1)
    return [part.unflatten(1, (page_size, -1)) for part in parts]


def gather(cache: Tensor, *address: Tensor) -> Tensor:
    """A copy of the addressed rows. Those of planar pages are their values, then their scales."""
    rows = [plane[address] for plane in planes(cache)]
    return torch.cat(rows, -1) if len(rows) > 1 else rows[0]


def write(pages: Tensor, rows: Tensor, slots: Tensor) -> None:
    """Store `rows` [T, channels] in the pages' format. Slots outside the pages are skipped."""
    rows = _encoded(rows, pages.shape[2]) if pages.dtype == torch.uint8 else rows.to(pages.dtype)
    targets = planes(pages)
    for plane, part in zip(targets, rows.split([x.shape[2] for x in targets], 1), strict=True):
        scatter(plane, part, slots)


def scatter(pages: Tensor, rows: Tensor, slots: Tensor) -> None:
    slots, page_size = slots.long(), pages.shape[1]
    exists = (slots >= 0) & (slots < len(pages) * page_size)
    slots = slots[exists]
    pages[slots // page_size, slots % page_size] = rows[exists]


def dequantise(rows: Tensor) -> Tensor:
    """Turn what `gather` gives for any FP8 format into BF16. Other rows stay as they are."""
    if rows.dtype != torch.uint8:
        return rows
    if rows.shape[-1] == PLANAR_LATENT_BYTES:
        codes, rope, exponents = rows.tensor_split([PLANAR_CODES, PLANAR_VALUE_BYTES], -1)
        scales = power_of_two(exponents[..., :-1])
    else:
        count, group, *_ = FP8_FORMATS[rows.shape[-1]]
        bounds = [count, count + 4 * count // group]
        codes, scale_bytes, rope = rows.contiguous().tensor_split(bounds, -1)
        scales = scale_bytes.view(torch.float32)
    groups = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (scales.shape[-1], -1))
    values = (groups * scales[..., None]).flatten(-2)
    return torch.cat([values.bfloat16(), rope.view(torch.bfloat16)], -1)


def _encoded(rows: Tensor, width: int) -> Tensor:
    """The inverse of `dequantise`. A 656-byte row without RoPE ends in zeros."""
    count, group, min_scale, _ = FP8_FORMATS[width]
    codes, scales = quantize(rows[:, :count].unflatten(1, (-1, group)), min_scale)
    codes, rope = codes.flatten(1), rows[:, count:].bfloat16()
    fields = codes, scales, rope
    if width == PLANAR_LATENT_BYTES:
        fields = codes, rope, (scales.view(torch.int32) >> 23).byte()
    stored = torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1)
    return torch.nn.functional.pad(stored, (0, width - stored.shape[1]))

"""Writing and reading pages in plain PyTorch: the specification of the Triton writers."""

import torch
from torch import Tensor

from dsa_kv_cache.formats import (
    FP8_ROPE_OFFSET,
    FP8_SCALES_OFFSET,
    GROUP_SIZE,
    MIN_INDEX_SCALE,
    MIN_LATENT_SCALE,
    MIN_PLANAR_SCALE,
    PLANAR_CODES,
    PLANAR_GROUP_SIZE,
    PLANAR_LATENT_BYTES,
    ROPE_DIM,
    index_planes,
    latent_planes,
)


def quantize(values: Tensor, min_scale: float) -> tuple[Tensor, Tensor]:
    """Return E4M3 values and, per row, the least power of two that brings the row within ±448."""
    values = values.float()
    largest = values.abs().amax(-1).clamp(448 * min_scale, torch.finfo(torch.float32).max)
    mantissa, exponent = torch.frexp(largest)
    # 448 is 0.875 * 2**9. Working on exponents keeps the rounding of a logarithm out of it.
    exponent = exponent - 9 + (mantissa > 0.875).int()
    scales = ((exponent + 127) << 23).view(torch.float32)
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


def write_latent(pages: Tensor, latent: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    if pages.shape[2] == PLANAR_LATENT_BYTES:
        return _write_planar(pages, latent, slots)
    if pages.dtype == torch.uint8:
        values, scales = quantize(latent.unflatten(1, (-1, GROUP_SIZE)), MIN_LATENT_SCALE)
        tail = latent.new_zeros(len(latent), ROPE_DIM) if rope is None else rope
        fields = (values.flatten(1), scales, tail.bfloat16())
        rows = torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=1)
    else:
        rows = latent if rope is None else torch.cat([latent, rope], dim=1)
    _scatter(pages, rows.to(pages.dtype), slots)


def write_index_keys(pages: Tensor, keys: Tensor, slots: Tensor) -> None:
    if pages.dtype == torch.uint8:
        values, scales = quantize(keys, MIN_INDEX_SCALE)
        key_plane, scale_plane = index_planes(pages)
        _scatter(key_plane, values.view(torch.uint8), slots)
        _scatter(scale_plane, scales, slots)
    else:
        _scatter(pages, keys.to(pages.dtype), slots)


def read_latent(pages: Tensor, slots: Tensor) -> Tensor:
    if pages.shape[2] == PLANAR_LATENT_BYTES:
        return _read_planar(pages, slots)
    rows = _gather(pages, slots)
    if pages.dtype != torch.uint8:
        return rows
    values = rows[:, :FP8_SCALES_OFFSET].unflatten(1, (-1, GROUP_SIZE))
    scales = rows[:, FP8_SCALES_OFFSET:FP8_ROPE_OFFSET].view(torch.float32)
    rope = rows[:, FP8_ROPE_OFFSET:].view(torch.bfloat16)
    return torch.cat([_dequantize(values, scales).flatten(1), rope], dim=1)


def read_index_keys(pages: Tensor, slots: Tensor) -> Tensor:
    if pages.dtype != torch.uint8:
        return _gather(pages, slots)
    key_plane, scale_plane = index_planes(pages)
    return _dequantize(_gather(key_plane, slots), _gather(scale_plane, slots))


def _write_planar(pages: Tensor, latent: Tensor, slots: Tensor) -> None:
    groups = latent[:, :PLANAR_CODES].unflatten(1, (-1, PLANAR_GROUP_SIZE))
    codes, scales = quantize(groups, MIN_PLANAR_SCALE)
    fields = (codes.flatten(1), latent[:, PLANAR_CODES:].bfloat16())
    values = torch.cat([field.contiguous().view(torch.uint8) for field in fields], dim=1)
    exponents = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, 1)).to(torch.uint8)
    for plane, rows in zip(latent_planes(pages), (values, exponents), strict=True):
        _scatter(plane, rows, slots)


def _read_planar(pages: Tensor, slots: Tensor) -> Tensor:
    values, exponents = (_gather(plane, slots) for plane in latent_planes(pages))
    codes = values[:, :PLANAR_CODES].unflatten(1, (-1, PLANAR_GROUP_SIZE))
    scales = (exponents[:, :-1].int() << 23).view(torch.float32)
    rope = values[:, PLANAR_CODES:].view(torch.bfloat16)
    return torch.cat([_dequantize(codes, scales).flatten(1), rope], dim=1)


def _dequantize(value_bytes: Tensor, scales: Tensor) -> Tensor:
    return (value_bytes.view(torch.float8_e4m3fn).float() * scales[..., None]).bfloat16()


def _exists(pages: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots.long() < pages.shape[0] * pages.shape[1])


def _scatter(pages: Tensor, rows: Tensor, slots: Tensor) -> None:
    exists = _exists(pages, slots)
    slots = slots[exists].long()
    pages[slots // pages.shape[1], slots % pages.shape[1]] = rows[exists]


def _gather(pages: Tensor, slots: Tensor) -> Tensor:
    exists = _exists(pages, slots)
    slots = torch.where(exists, slots, 0).long()
    rows = pages[slots // pages.shape[1], slots % pages.shape[1]]
    return rows.masked_fill_(~exists.view(-1, *[1] * (rows.ndim - 1)), 0)

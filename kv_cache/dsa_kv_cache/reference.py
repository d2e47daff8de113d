"""Writing and reading pages in plain PyTorch: the specification of the Triton writers."""

import torch
from torch import Tensor

from dsa_kernels import formats


def write_rows(pages: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    if pages.shape[2] == formats.FP8_INDEX_BYTES:
        rows = _bytes(*formats.quantize(rows[:, None], formats.MIN_INDEX_SCALE))
    elif formats.is_planar(pages):
        coded, plain = rows.tensor_split([formats.PLANAR_CODES], 1)
        groups = coded.unflatten(1, (-1, formats.PLANAR_GROUP_SIZE))
        codes, scales = formats.quantize(groups, formats.MIN_PLANAR_SCALE)
        exponents = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, 1))
        rows = _bytes(codes, plain.bfloat16(), exponents.to(torch.uint8))
    elif pages.dtype == torch.uint8:
        groups = rows.unflatten(1, (-1, formats.GROUP_SIZE))
        tail = rows.new_zeros(len(rows), formats.ROPE_DIM) if rope is None else rope
        rows = _bytes(*formats.quantize(groups, formats.MIN_LATENT_SCALE), tail.bfloat16())
    elif rope is not None:
        rows = torch.cat([rows, rope], dim=1)
    _scatter(pages, rows, slots)


def read(pages: Tensor, slots: Tensor) -> Tensor:
    exists = _exists(pages, slots)
    slots = torch.where(exists, slots, 0).long()
    rows = formats.gather(pages, slots // pages.shape[1], slots % pages.shape[1])
    return formats.dequantise(rows.masked_fill_(~exists[:, None], 0))


def _bytes(*fields: Tensor) -> Tensor:
    return torch.cat([field.flatten(1).contiguous().view(torch.uint8) for field in fields], dim=1)


def _exists(pages: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots.long() < pages.shape[0] * pages.shape[1])


def _scatter(pages: Tensor, rows: Tensor, slots: Tensor) -> None:
    exists, planes = _exists(pages, slots), formats.planes(pages)
    slots, rows = slots[exists].long(), rows[exists].to(pages.dtype)
    for plane, part in zip(planes, rows.split([p.shape[2] for p in planes], 1), strict=True):
        plane[slots // pages.shape[1], slots % pages.shape[1]] = part

"""Filling the caches and RoPE in plain PyTorch: the specification of the Triton kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from dsa_kernels import formats
from dsa_kernels.formats import INDEX_DIM, MIN_INDEX_SCALE, ROPE_DIM
from dsa_kernels.projection.call import (
    NORM_EPSILON,
    IndexInputs,
    IndexQueries,
    KeyValues,
    Rotation,
)

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def write_caches(index: IndexInputs | None, kv: KeyValues | None, out: IndexQueries | None) -> None:
    if index is not None and out is not None:
        _write_index(index, out)
    if kv is not None:
        for rows, pages, scale in ((kv.k, kv.k_pages, kv.k_scale), (kv.v, kv.v_pages, kv.v_scale)):
            if scale is not None:
                rows = (rows.float() / scale.view(-1, 1)).clamp(-_LARGEST, _LARGEST)
            stored = rows.to(pages.dtype).contiguous().view(torch.uint8)
            formats.scatter(pages.view(torch.uint8), stored, kv.slots)


def _write_index(index: IndexInputs, out: IndexQueries) -> None:
    heads = index.heads
    q, key, weights = index.projected.float().split([heads * INDEX_DIM, INDEX_DIM, heads], 1)
    norm = index.norm_weight.float(), index.norm_bias.float()
    key = functional.layer_norm(key, (INDEX_DIM,), *norm, NORM_EPSILON)
    rows = torch.cat((q, key), dim=1).unflatten(1, (heads + 1, INDEX_DIM))

    step = index.angles.shape[1] // ROPE_DIM
    positions = index.positions.clamp(0, len(index.angles) - 1)
    rows = rotate(rows, index.angles[positions, None, ::step], interleaved=False)
    rows = rows.to(index.projected.dtype)
    formats.write(index.pages, rows[:, heads], index.slots)
    codes, scales = formats.quantize(rows[:, :heads], MIN_INDEX_SCALE)
    out.q.copy_(codes)
    out.weights.copy_(weights * (heads * INDEX_DIM) ** -0.5 * scales)


def rotary_embedding(x: Tensor, rotation: Rotation, out: Tensor) -> None:
    positions, angles, interleaved, start, backwards = rotation
    angles = angles[positions.clamp(0, len(angles) - 1), None]
    if backwards:
        angles.chunk(2, -1)[1].neg_()
    out[..., :start], out[..., start:] = x[..., :start], rotate(x[..., start:], angles, interleaved)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """RoPE on as many leading channels as there are cosines and sines, in FP32 or above."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    cos, sin = angles.to(x.dtype).chunk(2, -1)
    turning, rest = x.tensor_split([angles.shape[-1]], -1)
    axis = -1 if interleaved else -2
    first, second = turning.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2), rest], -1)

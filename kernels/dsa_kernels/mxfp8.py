"""MXFP8: E4M3 values with one E8M0 scale for every 32 channels. See docs/mxfp8.md.

Everything here is plain PyTorch, runs on any device, and never waits for a GPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_kernels import formats
from dsa_kernels.runtime import checks

__all__ = ["dequantise", "pack_scales", "padded_cu_seqlens", "quantise", "unpack_scales"]

BLOCK = 32
SCALE_DTYPES = (torch.float8_e8m0fnu, torch.uint8)

_TILE_ROWS, _TILE_BLOCKS = 128, 4
_BIAS, _NAN = 127, 255


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 values [..., n] and E8M0 scales [..., n / 32] for FP32, BF16 or FP16 [..., n].

    A block's scale is the least power of two that brings it within 448, so nothing saturates.
    A block that holds NaN or an infinity becomes NaN.
    """
    _check_channels("x", x, (torch.float32, torch.bfloat16, torch.float16))
    blocks = x.detach().float().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    scales, finite = formats.scale_exponents(blocks), blocks.isfinite().all(-1)
    inverses = formats.power_of_two(2 * _BIAS - scales)
    values = (blocks * inverses.where(finite, math.nan)[..., None]).to(torch.float8_e4m3fn)
    return values.flatten(-2), scales.where(finite, _NAN).byte().view(torch.float8_e8m0fnu)


def dequantise(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Multiply each block of 32 values by its scale."""
    _check_channels("values", values, (torch.float8_e4m3fn,))
    shape = (*values.shape[:-1], values.shape[-1] // BLOCK)
    checks.tensor("scales", scales, shape, SCALE_DTYPES, values.device)
    wide = torch.promote_types(dtype, torch.float32)
    factors = scales.view(torch.float8_e8m0fnu).float().to(wide)[..., None]
    return (values.to(wide).reshape(*shape, BLOCK) * factors).flatten(-2).to(dtype)


def pack_scales(scales: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Put scales into the tiled layout of block-scaled tensor cores. Padding bytes are 0.

    Args:
        scales: batched, [B, S, 4] or [B, S, heads, 4]; or packed, [T, 4] or [T, heads, 4].
        cu_seqlens: int32 [B + 1], for packed scales. Sequences move to `padded_cu_seqlens`.

    Returns:
        [B, rows, 4], or [1, rows, 4] for packed scales, where `rows` is a multiple of 128.
    """
    device = checks.leading("scales", scales, _any_shape(scales), SCALE_DTYPES)
    _, tokens, heads = _sizes("scales", scales.shape, cu_seqlens is not None)
    rows = scales.view(torch.uint8)
    if cu_seqlens is not None:
        _check_cu_seqlens(cu_seqlens, device)
        most = tokens + (len(cu_seqlens) - 1) * (_token_step(heads) - 1)
        rows = _moved(rows, cu_seqlens, padded_cu_seqlens(cu_seqlens, heads), most)[None]
    rows = rows.flatten(1, -2)
    rows = torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[1] % _TILE_ROWS))
    return _transposed(rows, 4, 32).view(scales.dtype)


def unpack_scales(
    tiled: Tensor,
    shape: Sequence[int],
    cu_seqlens: Tensor | None = None,
    padded: Tensor | None = None,
) -> Tensor:
    """Undo `pack_scales` for scales of this `shape`.

    Args:
        padded: int32 [B + 1], the token at which each packed sequence starts in `tiled`. The
            default is `padded_cu_seqlens`. Tokens that `tiled` or `cu_seqlens` lacks get 0.
    """
    batch, tokens, heads = _sizes("shape", shape, cu_seqlens is not None)
    device = checks.leading("tiled", tiled, (batch, None, _TILE_BLOCKS), SCALE_DTYPES)
    count = tiled.shape[1]
    if count % _TILE_ROWS or (cu_seqlens is None and count < tokens * heads):
        raise ValueError(f"tiled must hold {list(shape)} in whole tiles of 128 rows, not {count}")
    rows = _transposed(tiled.view(torch.uint8), 32, 4)
    if cu_seqlens is None:
        if padded is not None:
            raise ValueError("padded goes with cu_seqlens")
        rows = rows[:, : tokens * heads]
    else:
        _check_cu_seqlens(cu_seqlens, device)
        padded = padded_cu_seqlens(cu_seqlens, heads) if padded is None else padded
        checks.tensor("padded", padded, cu_seqlens.shape, checks.INT32, device)
        by_token = rows[0, : count - count % heads].unflatten(0, (count // heads, heads))
        rows = _moved(by_token, padded, cu_seqlens, tokens)
    return rows.reshape(shape).contiguous().view(tiled.dtype)


def padded_cu_seqlens(cu_seqlens: Tensor, heads: int = 1) -> Tensor:
    """`cu_seqlens` with each sequence lengthened until its `tokens * heads` rows fill its tiles."""
    checks.leading("cu_seqlens", cu_seqlens, (None,), checks.INT32)
    checks.at_least("heads", heads, 1)
    lengths = cu_seqlens.diff(prepend=cu_seqlens[:1])
    return (lengths + -lengths % _token_step(heads)).cumsum(0, dtype=torch.int32)


def _token_step(heads: int) -> int:
    return _TILE_ROWS // math.gcd(_TILE_ROWS, heads)


def _transposed(rows: Tensor, outer: int, inner: int) -> Tensor:
    """Read each tile's rows as a matrix [outer, inner], and store it by columns."""
    tiles = rows.reshape(rows.numel() // (_TILE_ROWS * _TILE_BLOCKS), outer, inner, _TILE_BLOCKS)
    return tiles.transpose(1, 2).reshape(rows.shape)


def _moved(rows: Tensor, old: Tensor, new: Tensor, count: int) -> Tensor:
    """`count` rows in which sequence b starts at `new[b]` instead of `old[b]`, 0 in between."""
    places = torch.arange(count, dtype=torch.int32, device=rows.device)
    sequences = torch.searchsorted(new[1:-1].contiguous(), places, right=True)
    sources = places - new[sequences] + old[sequences]
    exists = (places >= new[0]) & (places < new[-1]) & (sources >= 0)
    exists &= sources < old[sequences + 1].clamp(max=len(rows))
    with_zeros = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    return with_zeros[sources.where(exists, len(rows))]


def _sizes(name: str, shape: Sequence[int], packed: bool) -> tuple[int, int, int]:
    """The batch size, tokens and heads."""
    sizes = (1, *shape) if packed else tuple(shape)
    if len(sizes) not in (3, 4) or sizes[-1] != _TILE_BLOCKS or 0 in sizes[2:]:
        leading = "T" if packed else "B, S"
        raise ValueError(
            f"{name} must be [{leading}, 4] or [{leading}, heads, 4] "
            f"{'with' if packed else 'without'} cu_seqlens, not {list(shape)}"
        )
    return sizes[0], sizes[1], math.prod(sizes[2:-1])


def _any_shape(value: Tensor) -> list[None]:
    return [None] * getattr(value, "ndim", 0)


def _check_channels(name: str, value: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    checks.leading(name, value, _any_shape(value), dtypes)
    if value.ndim == 0 or value.shape[-1] % BLOCK:
        raise ValueError(f"{name} needs a multiple of 32 channels, not shape {list(value.shape)}")


def _check_cu_seqlens(cu_seqlens: Tensor, device: torch.device) -> None:
    checks.tensor("cu_seqlens", cu_seqlens, (None,), checks.INT32, device)
    checks.at_least("the length of cu_seqlens", len(cu_seqlens), 2)

"""vLLM's page formats. Pages are `[pages, page_size, width]`; FP8 pages are uint8.

FP8 latent row, 656 bytes:  512 E4M3 values | 4 FP32 scales, one per 128 | 64 BF16 RoPE values
FP8 latent page, planar:    page_size x (448 E4M3 values | 64 BF16 RoPE values)
                            | page_size x (7 scale exponents, one per 64 | a zero byte)
FP8 index page, planar:     page_size x 128 E4M3 values | page_size FP32 scales
"""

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

PLANAR_GROUP_SIZE = 64
PLANAR_CODES = LATENT_DIM - ROPE_DIM
PLANAR_VALUE_BYTES = PLANAR_CODES + 2 * ROPE_DIM
PLANAR_SCALE_BYTES = 8
PLANAR_LATENT_BYTES = PLANAR_VALUE_BYTES + PLANAR_SCALE_BYTES

# vLLM floors a 656-byte row's scales at 1e-4 and the others at 1e-4 / 448, then rounds up.
MIN_LATENT_SCALE = 2.0**-13
MIN_INDEX_SCALE = MIN_PLANAR_SCALE = 2.0**-22

FLOAT_DTYPES = (torch.bfloat16, torch.float32)


def empty_latent_pages(
    num_pages: int,
    page_size: int = 64,
    *,
    dtype: torch.dtype = torch.bfloat16,
    rope: bool = True,
    planar: bool = False,
    device: torch.device | str | None = None,
) -> Tensor:
    """Allocate uninitialised latent pages; `torch.float8_e4m3fn` gives the 656-byte format.

    With `planar`, it gives DeepSeek-V4's 584-byte format, in pages padded as vLLM's are.
    """
    if not planar:
        width = LATENT_DIM + ROPE_DIM if rope else LATENT_DIM
        return _empty_pages(num_pages, page_size, width, FP8_LATENT_BYTES, dtype, device)
    if dtype != torch.float8_e4m3fn:
        raise ValueError(f"planar pages are float8_e4m3fn, not {dtype}; for those use rope=False")
    shape = _empty_pages(num_pages, page_size, 0, PLANAR_LATENT_BYTES, dtype, "meta").shape
    page_bytes = page_size * PLANAR_LATENT_BYTES
    strides = (page_bytes + -page_bytes % PLANAR_VALUE_BYTES, PLANAR_LATENT_BYTES, 1)
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device)


def empty_index_pages(
    num_pages: int,
    page_size: int = 64,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    device: torch.device | str | None = None,
) -> Tensor:
    """Allocate uninitialised index pages; `torch.float8_e4m3fn` gives the planar format."""
    return _empty_pages(num_pages, page_size, INDEX_DIM, FP8_INDEX_BYTES, dtype, device)


def check_latent_pages(pages: Tensor) -> None:
    fp8_widths = (FP8_LATENT_BYTES, PLANAR_LATENT_BYTES)
    _check_pages(pages, "latent", (LATENT_DIM + ROPE_DIM, LATENT_DIM), fp8_widths)


def check_index_pages(pages: Tensor) -> None:
    _check_pages(pages, "index", (INDEX_DIM,), (FP8_INDEX_BYTES,))


def index_planes(pages: Tensor) -> tuple[Tensor, Tensor]:
    """View FP8 index pages as key bytes `[pages, page_size, 128]` and FP32 scales."""
    page_size = pages.shape[1]
    keys, scales = pages.flatten(1).split([page_size * INDEX_DIM, page_size * 4], dim=1)
    return keys.unflatten(1, (page_size, INDEX_DIM)), scales.view(torch.float32)


def latent_planes(pages: Tensor) -> tuple[Tensor, Tensor]:
    """View planar latent pages as value bytes `[pages, page_size, 576]` and 8 scale bytes a row."""
    page_size = pages.shape[1]
    values, scales = pages.flatten(1).tensor_split([page_size * PLANAR_VALUE_BYTES], dim=1)
    return values.unflatten(1, (page_size, -1)), scales.unflatten(1, (page_size, -1))


def _empty_pages(
    num_pages: int,
    page_size: int,
    width: int,
    fp8_width: int,
    dtype: torch.dtype,
    device: torch.device | str | None,
) -> Tensor:
    if num_pages < 1 or page_size < 1:
        raise ValueError(f"num_pages and page_size must be positive, not {num_pages}, {page_size}")
    if dtype == torch.float8_e4m3fn:
        dtype, width = torch.uint8, fp8_width
    elif dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be bfloat16, float32 or float8_e4m3fn, not {dtype}")
    return torch.empty(num_pages, page_size, width, dtype=dtype, device=device)


def _check_pages(
    pages: Tensor, kind: str, widths: tuple[int, ...], fp8_widths: tuple[int, ...]
) -> None:
    is_fp8 = pages.dtype == torch.uint8
    known_widths = fp8_widths if is_fp8 else widths if pages.dtype in FLOAT_DTYPES else ()
    if pages.ndim != 3 or pages.shape[2] not in known_widths or pages.numel() == 0:
        raise ValueError(
            f"{kind} pages must be uint8 [pages, page_size, {' or '.join(map(str, fp8_widths))}], "
            f"or bfloat16 or float32 [pages, page_size, {' or '.join(map(str, widths))}], "
            f"and not empty; got {pages.dtype} {list(pages.shape)}"
        )
    _, page_size, width = pages.shape
    if pages.stride(2) != 1 or (page_size > 1 and pages.stride(1) != width):
        raise ValueError(f"each {kind} page must be contiguous; got strides {pages.stride()}")
    offset = 0 if torch.compiler.is_compiling() else pages.storage_offset()  # cannot be traced
    if is_fp8 and (pages.stride(0) % 4 or offset % 4):
        raise ValueError(f"each FP8 {kind} page must be 4-byte aligned")

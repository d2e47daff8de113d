"""Allocating and checking pages in the formats of `dsa_kernels.formats`."""

import torch
from torch import Tensor

from dsa_kernels.formats import (
    FP8_INDEX_BYTES,
    FP8_LATENT_BYTES,
    INDEX_DIM,
    LATENT_DIM,
    PLANAR_LATENT_BYTES,
    PLANAR_VALUE_BYTES,
    ROPE_DIM,
)
from dsa_kernels.runtime import checks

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


def check_latent_pages(pages: Tensor, slots: Tensor) -> None:
    fp8_widths = (FP8_LATENT_BYTES, PLANAR_LATENT_BYTES)
    _check_pages(pages, slots, "latent", (LATENT_DIM + ROPE_DIM, LATENT_DIM), fp8_widths)


def check_index_pages(pages: Tensor, slots: Tensor) -> None:
    _check_pages(pages, slots, "index", (INDEX_DIM,), (FP8_INDEX_BYTES,))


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
    pages: Tensor, slots: Tensor, kind: str, widths: tuple[int, ...], fp8_widths: tuple[int, ...]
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
    checks.tensor("slots", slots, (None,), checks.INTEGERS, pages.device)

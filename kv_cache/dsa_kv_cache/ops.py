"""Writing and reading pages by slot: `slot = page * page_size + offset`.

A slot that does not exist, such as the padding value -1, is skipped by writers and reads as zeros.
"""

import importlib
import os
from types import ModuleType

import torch
from torch import Tensor

from dsa_kernels import formats
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Operator
from dsa_kv_cache import reference
from dsa_kv_cache.pages import FLOAT_DTYPES, check_index_pages, check_latent_pages


def write_latent(pages: Tensor, latent: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    """Store `latent` [T, 512] and `rope` [T, 64] at `slots` [T], quantising for FP8 pages.

    A model without RoPE passes None, which zeroes the tail of a 656-byte row. So does
    DeepSeek-V4, whose RoPE channels are the last 64 of `latent`.
    """
    check_latent_pages(pages, slots)
    _check_rows("latent", latent, formats.LATENT_DIM, slots)
    if rope is not None:
        _check_rows("rope", rope, formats.ROPE_DIM, slots)
    width = pages.shape[2]
    if rope is None and width == formats.LATENT_DIM + formats.ROPE_DIM:
        raise ValueError(f"pages of width {width} need rope")
    if rope is not None and width in (formats.LATENT_DIM, formats.PLANAR_LATENT_BYTES):
        raise ValueError(f"pages of width {width} have no room for rope")
    _write_op(pages, latent, rope, slots)


def write_index_keys(pages: Tensor, keys: Tensor, slots: Tensor) -> None:
    """Store `keys` [T, 128] at `slots` [T], quantising for FP8 pages."""
    check_index_pages(pages, slots)
    _check_rows("keys", keys, formats.INDEX_DIM, slots)
    _write_op(pages, keys, None, slots)


def read_latent(pages: Tensor, slots: Tensor) -> Tensor:
    """Return the rows at `slots` [T]; FP8 pages give BF16 [T, 576], or [T, 512] if planar."""
    check_latent_pages(pages, slots)
    return reference.read(pages, slots)


def read_index_keys(pages: Tensor, slots: Tensor) -> Tensor:
    """Return the keys at `slots` [T]; FP8 pages give BF16 [T, 128]."""
    check_index_pages(pages, slots)
    return reference.read(pages, slots)


def quantize_index_queries(q: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 queries for FP8 index pages, and FP32 scales [T, heads] for their weights."""
    checks.leading("q", q, (None, None, formats.INDEX_DIM), FLOAT_DTYPES)
    return formats.quantize(q, formats.MIN_INDEX_SCALE)


def _write(pages: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    name = "keys" if rows.shape[1] == formats.INDEX_DIM else "latent"
    checks.disjoint({"pages": pages}, **{name: rows}, rope=rope, slots=slots)
    if len(slots):
        _writers(pages.device).write_rows(pages, rows, rope, slots)


_write_op = Operator("dsa_kv_cache::write_rows", _write, mutates=("pages",))


def _writers(device: torch.device) -> ModuleType:
    """Hopper has no writers of its own, so asking for "sm90" gives Triton's too."""
    if device.type != "cuda" or os.environ.get(dispatch.ENVIRONMENT_VARIABLE) == "reference":
        return reference
    chosen = dispatch.first_able("the page writer", device, portable=lambda: True)
    return importlib.import_module(f"dsa_kv_cache.{chosen}")


def _check_rows(name: str, rows: Tensor, width: int, slots: Tensor) -> None:
    shape = (slots.shape[0], width)
    checks.tensor(f"{name} (one row per slot)", rows, shape, FLOAT_DTYPES, slots.device)
    if len(slots) and rows.stride(1) != 1:
        raise ValueError(f"each row of {name} must be contiguous; got strides {rows.stride()}")

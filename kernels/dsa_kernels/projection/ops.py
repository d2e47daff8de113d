"""The operator that fills a layer's caches: check the arguments, then run an implementation."""

import torch
from torch import Tensor

from dsa_kernels.formats import FP8_INDEX_BYTES, INDEX_DIM, ROPE_DIM
from dsa_kernels.projection.call import (
    IndexInputs,
    IndexQueries,
    KeyValues,
)
from dsa_kernels.runtime import checks, dispatch

_FLOATS = (torch.bfloat16, torch.float32)
_KERNELS = dispatch.Implementations("write_caches", "projection", portable="portable.launch")


def write_caches(
    index: IndexInputs | None, kv: KeyValues | None, *, implementation: str | None = None
) -> IndexQueries | None:
    """Cache the new tokens' index keys, keys and values in one launch; return the index queries.

    The index key is normalised. It and the queries are then rotated, half-split, on their first 64
    channels at every (head width / 64)-th frequency. Both steps compute in FP32 and round once to
    the projection's type, before FP8 quantisation. A slot outside its pages, like -1, is skipped.

    Args:
        index, kv: either may be None. Without `index` there is no result.
        implementation: "reference" or "portable"; by default the device decides.
    """
    if index is not None:
        device = checks.leading("projected", index.projected, (None, None), _FLOATS)
        tokens = len(index.projected)
        _check_index(index, tokens, device)
    elif kv is not None:
        device, tokens = checks.leading("k", kv.k, (None, None, None), _FLOATS), len(kv.k)
    else:
        raise ValueError("give index, kv or both")
    if kv is not None:
        _check_key_values(kv, tokens, device)
    _check_disjoint(index, kv)

    out = None
    if index is not None:
        shape = (tokens, index.heads, INDEX_DIM)
        out = IndexQueries(
            torch.empty(shape, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(shape[:2], dtype=torch.float32, device=device),
        )
    if tokens:
        _KERNELS.choose(device, implementation).write_caches(index, kv, out)
    return out


def _check_index(index: IndexInputs, tokens: int, device: torch.device) -> None:
    projected, angles, pages, heads = index.projected, index.angles, index.pages, index.heads
    if heads < 1 or projected.shape[1] != (heads + 1) * INDEX_DIM + heads:
        raise ValueError(f"projected must be (H + 1) * 128 + H wide, not {projected.shape[1]}")
    checks.tensor("norm_weight", index.norm_weight, (INDEX_DIM,), _FLOATS, device)
    checks.tensor("norm_bias", index.norm_bias, (INDEX_DIM,), _FLOATS, device)
    checks.tensor("angles", angles, (None, None), _FLOATS, device)
    if angles.numel() == 0 or angles.shape[1] % ROPE_DIM:
        raise ValueError(f"angles must have rows of a multiple of 64, not {list(angles.shape)}")
    checks.tensor("positions", index.positions, (tokens,), checks.INTEGERS, device)
    checks.tensor("index slots", index.slots, (tokens,), checks.INTEGERS, device)
    checks.tensor("index pages", pages, (None, None, FP8_INDEX_BYTES), (torch.uint8,), device)
    if not pages[:1].is_contiguous() or (pages.stride(0) | pages.storage_offset()) % 4:
        raise ValueError("each index page must be contiguous, and aligned to 4 bytes")


def _check_key_values(kv: KeyValues, tokens: int, device: torch.device) -> None:
    k, k_pages, v_pages = kv.k, kv.k_pages, kv.v_pages
    checks.tensor("k", k, (tokens, None, None), _FLOATS, device)
    checks.tensor("v", kv.v, k.shape, (k.dtype,), device)
    dtypes = (k.dtype, torch.float8_e4m3fn)
    checks.tensor("k_pages", k_pages, (None, None, *k.shape[1:]), dtypes, device)
    checks.tensor("v_pages", v_pages, k_pages.shape, (k_pages.dtype,), device)
    if k_pages.stride(3) != 1 or k_pages.stride() != v_pages.stride():
        raise ValueError("k_pages and v_pages must have the same strides, of which the last is 1")
    checks.tensor("slots", kv.slots, (tokens,), checks.INTEGERS, device)
    for name, scale in (("k_scale", kv.k_scale), ("v_scale", kv.v_scale)):
        if (scale is None) != (k_pages.dtype == k.dtype):
            raise ValueError(f"{name} must be given for E4M3 pages, and only for them")
        if scale is not None:
            shape = scale.shape if scale.numel() == 1 else k.shape[1:2]
            checks.tensor(name, scale, shape, (torch.float32,), device)


def _check_disjoint(index: IndexInputs | None, kv: KeyValues | None) -> None:
    pages: dict[str, Tensor | None] = {}
    inputs: dict[str, Tensor | None] = {}
    if index is not None:
        pages["index pages"], inputs["projected"] = index.pages, index.projected
    if kv is not None:
        for name, value in (("k_pages", kv.k_pages), ("v_pages", kv.v_pages)):
            # The check takes the first axis for the outermost.
            pages[name] = value.movedim(2, 0) if value.stride(2) > value.stride(0) else value
        inputs |= {"k": kv.k, "v": kv.v}
    checks.disjoint(pages, **inputs)

"""Launches the cache writer."""

import torch
from torch import Tensor

from dsa_kernels.formats import INDEX_DIM
from dsa_kernels.portable import gpu
from dsa_kernels.projection.call import IndexInputs, IndexQueries, KeyValues
from dsa_kernels.projection.portable.write import dsa_write_caches
from dsa_kernels.verdict import Verdict

_NO_INDEX = (None,) * 9 + (0,) * 3, (0, 0, 0, 0, 0.0)
_NO_KEY_VALUES = (None,) * 7 + (0,) * 6, (0,) * 7


def can_implement() -> Verdict:
    return True


def write_caches(index: IndexInputs | None, kv: KeyValues | None, out: IndexQueries | None) -> None:
    parts = [part[0] for part in (index, kv) if part is not None]
    index_values, index_sizes = _index(index, out) if index and out else _NO_INDEX
    kv_values, kv_sizes = _key_values(kv) if kv else _NO_KEY_VALUES
    card = gpu.describe(parts[0].device)
    starts_early = card.capability >= 90 and parts[0].is_cuda
    with torch.cuda.device_of(parts[0]):
        dsa_write_caches[len(parts[0]), len(parts)](
            *index_values,
            *kv_values,
            *index_sizes,
            *kv_sizes,
            card.rounds_to_fp8,
            starts_early,
            launch_pdl=starts_early,
            num_warps=4,
        )


def _index(index: IndexInputs, out: IndexQueries) -> tuple[tuple[object, ...], tuple[float, ...]]:
    """The kernel's arguments, and then its constants."""
    heads, pages, angles = index.heads, index.pages, index.angles
    inputs = (*index[:5], index.slots)
    values = (
        *(tensor.contiguous() for tensor in inputs),
        *(pages, out.q.view(torch.uint8), out.weights),
        *(pages.stride(0), len(pages) * pages.shape[1], len(angles)),
    )
    head_scale = (heads * INDEX_DIM) ** -0.5
    return values, (heads, _padded(heads), angles.shape[1], pages.shape[1], head_scale)


def _key_values(kv: KeyValues) -> tuple[tuple[object, ...], tuple[int, ...]]:
    k, v, k_pages, v_pages = _dense_tokens(kv.k), _dense_tokens(kv.v), kv.k_pages, kv.v_pages
    pages, page_size, heads, width = k_pages.shape
    scale_strides = [0, 0]
    if kv.k_scale is not None and kv.v_scale is not None:
        k_pages, v_pages = k_pages.view(torch.uint8), v_pages.view(torch.uint8)
        scale_strides = [s.stride(0) if s.numel() > 1 else 0 for s in (kv.k_scale, kv.v_scale)]
    values = (
        *(k, v, kv.slots.contiguous(), k_pages, v_pages, kv.k_scale, kv.v_scale),
        *(k.stride(0), v.stride(0), *k_pages.stride()[:3], pages * page_size),
    )
    return values, (heads, _padded(heads), width, _padded(width), page_size, *scale_strides)


def _dense_tokens(rows: Tensor) -> Tensor:
    return rows if rows.stride()[1:] == (rows.shape[2], 1) else rows.contiguous()


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()

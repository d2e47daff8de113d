"""Sizing the cache from the options, before anything is allocated."""

from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor

from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.model import PagedModel
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.errors import InputError

_CPU_CACHE_BYTES = 2 << 30


def build_cache(model: Any, options: Options, page_size: int, max_length: int) -> Cache:
    """Return the largest useful cache that the options allow, if the model's device can hold it."""
    device = model.device

    def cache(pages: int, device: torch.device) -> Cache:
        return Cache(
            pages,
            page_size,
            dtype=torch.float8_e4m3fn if options.kv_cache_dtype.startswith("fp8") else model.dtype,
            device=device,
            max_sequences=options.max_num_seqs,
            max_step_tokens=min(options.max_num_batched_tokens, pages * page_size),
            fp8_indexer=options.fp8_indexer,
        )

    def rehearse(pages: int) -> Cache:
        return PagedModel(model, cache(pages, torch.device("meta"))).cache

    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[0]
        budget = options.kv_cache_memory_bytes or memory // 2
    else:
        memory = psutil.virtual_memory().total
        budget = options.kv_cache_memory_bytes or min(_CPU_CACHE_BYTES, memory // 2)
    page_bytes = _bytes(rehearse(1).paged)
    if budget < page_bytes:
        raise InputError(
            f"the cache has {budget} bytes, but one page takes {page_bytes}; "
            "raise kv_cache_memory_bytes or lower block_size"
        )
    pages = min(budget // max(page_bytes, 1), options.max_num_seqs * -(-max_length // page_size))
    if pages * page_bytes > memory:
        raise InputError(f"kv_cache_memory_bytes is {budget}, but {device} has {memory} bytes")
    fixed, left = _bytes(rehearse(pages).fixed), memory - pages * page_bytes
    if fixed > left:
        raise InputError(
            f"windows and states would take {fixed} bytes, but {device} has {left} beside the "
            "cache; lower max_num_seqs or max_num_batched_tokens"
        )
    return cache(pages, device)


def _bytes(tensors: list[Tensor]) -> int:
    # Some pages are padded.
    return sum(len(tensor) * tensor.stride(0) * tensor.itemsize for tensor in tensors)

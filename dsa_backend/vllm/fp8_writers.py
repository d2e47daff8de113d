"""Ours in place of the conversions to E4M3 in V3.2's cache writer, on cards before Hopper.

SM80 has no such instruction, and Triton's conversion on SM89 rounds twice.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_backend.vllm.internals import fused_norm_rope
from dsa_backend.vllm.support import FP8_PAGES
from dsa_kernels.formats import INDEX_DIM
from dsa_kv_cache import write_index_keys, write_latent


def normalise_then_write(positions: Tensor, *inputs: Any, **options: Any) -> Tensor:
    """V3.2's `fused_norm_rope` hands over the rows for FP8 pages in FP32, to be rounded once."""
    key_pages, tokens = options.get("indexer_k_cache"), len(positions)
    pages: Any = options.get("mla_kv_cache")
    latent_out, rope_out = options["kv_c_out"], options["k_pe_out"]
    writes_latent = pages is not None and options["mla_kv_cache_dtype"] == FP8_PAGES
    if key_pages is not None:
        keys = positions.new_empty((tokens, INDEX_DIM), dtype=torch.float32)
        options |= {"indexer_k_cache": None, "index_k_out": keys}
    if writes_latent:
        latent, rope = (torch.empty_like(x, dtype=torch.float32) for x in (latent_out, rope_out))
        options |= {"mla_kv_cache": None, "kv_c_out": latent, "k_pe_out": rope}
    q_residual = fused_norm_rope(positions, *inputs, **options)
    if key_pages is not None:
        write_index_keys(key_pages, keys, options["indexer_slot_mapping"][:tokens])
    if writes_latent:
        write_latent(pages.view(torch.uint8), latent, rope, options["slot_mapping"][:tokens])
        latent_out.copy_(latent)
        rope_out.copy_(rope)
    return q_residual

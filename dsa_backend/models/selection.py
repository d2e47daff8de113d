"""Selecting, without pages, what serving selects."""

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_kernels import Selection

_SLOT_TILE = 64
# Rounding makes FP32 copies of the queries, so it takes only this many at a time.
_PART_TOKENS = 4096


def whole_tiles(slots: int) -> int:
    return max(1, -(-slots // _SLOT_TILE)) * _SLOT_TILE


@torch.no_grad()
def select_in_fp8(
    q: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k: int, max_keys: int
) -> Selection:
    """`indexer_topk`, with queries and keys rounded as for the FP8 cache."""
    parts = [dsa_kv_cache.quantize_index_queries(part.float()) for part in q.split(_PART_TOKENS)]
    q = torch.cat([part.view(torch.uint8) for part, _ in parts]).view(torch.float8_e4m3fn)
    weights = weights * torch.cat([scales for _, scales in parts])
    # The cache rounds a key just as it does one head of a query.
    keys, scales = (x[:, 0] for x in dsa_kv_cache.quantize_index_queries(keys[:, None].float()))
    return dsa_kernels.indexer_topk(
        q, keys, weights, starts, ends, k, key_scales=scales, max_keys=max_keys
    )

"""Selecting, without pages, what serving selects."""

from typing import NamedTuple

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend.models.layout import Ranges
from dsa_kernels import Selection

_SLOT_TILE = 64
# Rounding makes FP32 copies of the queries, so it takes only this many at a time.
_PART_TOKENS = 4096


class IndexInputs(NamedTuple):
    q: Tensor  # [T, heads, 128]
    keys: Tensor  # [N, 128]
    weights: Tensor  # FP32 [T, heads]


def whole_tiles(slots: int) -> int:
    return max(1, -(-slots // _SLOT_TILE)) * _SLOT_TILE


@torch.no_grad()
def select(
    inputs: IndexInputs, visible: Ranges, k: int, *, fp8: bool = True, softmax: bool = False
) -> Selection:
    """`indexer_topk`. With `fp8`, queries and keys are rounded as for the FP8 cache.

    There is then no softmax, since the loss can reuse only the scores of unrounded inputs.
    """
    (q, keys, weights), (starts, ends, longest) = inputs, visible
    if not fp8:
        return dsa_kernels.indexer_topk(
            q, keys, weights, starts, ends, k, max_keys=longest, return_softmax=softmax
        )
    parts = [dsa_kv_cache.quantize_index_queries(part.float()) for part in q.split(_PART_TOKENS)]
    q = torch.cat([part.view(torch.uint8) for part, _ in parts]).view(torch.float8_e4m3fn)
    weights = weights * torch.cat([scales for _, scales in parts])
    # The cache rounds a key just as it does one head of a query.
    keys, scales = (x[:, 0] for x in dsa_kv_cache.quantize_index_queries(keys[:, None].float()))
    return dsa_kernels.indexer_topk(
        q, keys, weights, starts, ends, k, key_scales=scales, max_keys=longest
    )

"""Choosing the cached keys that each token attends to."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_backend import serving
from dsa_backend.offline.embedded.batch import Batch


class Selected(NamedTuple):
    """As `serving`'s attention takes them. The segments count keys, not tokens."""

    segments: list[serving.Segment]
    indices: Tensor


def select(
    q: Tensor, weights: Tensor, pages: Tensor, batch: Batch, k: int, *, ratio: int = 1
) -> Selected:
    """The indexer's best `k`. `pages` has one key for every `ratio` tokens."""
    if pages.dtype == torch.uint8 and q.dtype != torch.float8_e4m3fn:
        q, q_scales = dsa_kv_cache.quantize_index_queries(q)
        weights = weights * q_scales
    segments = [replace(s, lengths=s.ends.clamp(max=k)) for s in _in_keys(batch, ratio)]
    indices = torch.empty(len(q), k, dtype=torch.int32, device=q.device)
    serving.select(segments, q, weights, pages, indices)
    if batch.record is not None:
        batch.record(indices)
    return Selected(segments, indices)


def select_all(batch: Batch, *, ratio: int | None = 1) -> Selected:
    """Every key that a token sees. Without a ratio there are none."""
    segments = _in_keys(batch, ratio or 1)
    count = max(segment.max_keys for segment in segments) if ratio else 0
    return Selected(segments, torch.arange(count, dtype=torch.int32, device=batch.slots.device))


def _in_keys(batch: Batch, ratio: int) -> list[serving.Segment]:
    return [
        replace(s, ends=(ends := s.ends // ratio), lengths=ends, max_keys=s.max_keys // ratio)
        for s in batch.segments
    ]

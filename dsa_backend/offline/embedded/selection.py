"""Choosing the cached keys that each token attends to."""

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend.offline.embedded.batch import Batch


def select(
    q: Tensor, weights: Tensor, pages: Tensor, batch: Batch, k: int, *, ratio: int = 1
) -> Tensor:
    """Return the indexer's best `k`, [T, k]. `pages` has one key for every `ratio` tokens."""
    if pages.dtype == torch.uint8:
        q, q_scales = dsa_kv_cache.quantize_index_queries(q)
        weights = weights * q_scales
    indices = torch.empty(len(q), k, dtype=torch.int32, device=q.device)
    for phase in batch.phases:
        dsa_kernels.paged_indexer_topk(
            q[phase.rows],
            pages,
            weights[phase.rows],
            phase.block_table,
            phase.requests,
            phase.ends // ratio,
            k,
            max_keys=phase.max_keys // ratio,
            tokens_per_request=phase.tokens_per_request,
            out=dsa_kernels.Selection(indices[phase.rows]),
        )
    return indices


def select_all(batch: Batch, *, ratio: int = 1) -> Tensor:
    """Return one list, shared by all tokens, that each must cut to the keys that it sees."""
    longest = max(phase.max_keys for phase in batch.phases) // ratio
    keys = torch.arange(longest, dtype=torch.int32, device=batch.positions.device)
    return keys.expand(len(batch.positions), -1)

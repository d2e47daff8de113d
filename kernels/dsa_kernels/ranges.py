"""Builds the per-query key ranges that the indexer takes as its mask."""

import torch
from torch import Tensor

from dsa_kernels.runtime import checks


def causal_ranges(
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    total_queries: int,
    *,
    ratio: int = 1,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return int32 `(starts, ends)` for packed causal sequences, without reading the device.

    Query i of sequence b sees the first `(query_offsets[b] + i + 1) // ratio` keys of b, or all
    of them if there are fewer. Queries past `cu_seqlens_q[-1]` are padding and see none.

    Args:
        cu_seqlens_q, cu_seqlens_k: [B + 1] running totals of queries and keys, from 0.
        total_queries: the length of the results.
        ratio: how many tokens one key stands for.
        query_offsets: [B] position of each sequence's first query; 0 by default. Chunked prefill
            and decode must pass it.
    """
    device = cu_seqlens_q.device
    sequences = checks.totals("cu_seqlens_q", cu_seqlens_q, checks.INTEGERS, device)
    checks.tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, checks.INTEGERS, device)
    checks.at_least("total_queries", total_queries, 0)
    checks.at_least("ratio", ratio, 1)

    rows = torch.arange(total_queries, device=device)
    # Padding rows land in an extra sequence, B, which has no keys.
    sequence = torch.searchsorted(cu_seqlens_q[1:].contiguous(), rows, right=True)
    positions = rows - cu_seqlens_q[sequence]
    if query_offsets is not None:
        checks.tensor("query_offsets", query_offsets, (sequences,), checks.INTEGERS, device)
        positions = positions + torch.nn.functional.pad(query_offsets, (0, 1))[sequence]
    starts = cu_seqlens_k[sequence]
    limits = cu_seqlens_k[(sequence + 1).clamp(max=sequences)]
    ends = torch.minimum(starts + ((positions + 1) // ratio).clamp(min=0), limits)
    return starts.int(), ends.int()

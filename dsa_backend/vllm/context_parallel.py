"""Exact selection when decode context parallelism deals a request's keys out to several ranks.

Rank r holds the positions p with (p // interleave) % ranks == r, in order. Any of the k best keys
is among the k best of its own rank, so the ranks exchange those and all reach the same verdict.
"""

from typing import Protocol

import torch
from torch import Tensor

from dsa_kernels import top_k


class Group(Protocol):
    rank_in_group: int
    world_size: int

    def all_gather(self, tensor: Tensor, dim: int) -> Tensor: ...


def keep_global_top_k(
    indices: Tensor, scores: Tensor, group: Group, interleave: int, implementation: str | None
) -> None:
    """Reduce this rank's selection [T, k] of its own keys to those in the top k of all ranks.

    The survivors stay in order at the front of `indices`. Ties go to the lower position.
    """
    rows, k = indices.shape
    rank, ranks = group.rank_in_group, group.world_size
    positions = (indices // interleave * ranks + rank) * interleave + indices % interleave
    # FP32 holds positions up to 2**24 exactly, so one exchange carries both. NaN is never chosen.
    candidates = torch.stack((scores.masked_fill(indices < 0, torch.nan), positions.float()))
    scores, positions = group.all_gather(candidates, dim=2)
    lengths = indices.new_full((rows,), ranks * k)

    # `top_k` breaks ties by column, which here is by rank. So a first pass only finds the lowest
    # score that is kept, and a second takes all above it, then the lowest positions that equal it.
    columns = top_k(scores, lengths, k, implementation=implementation).long()
    kept = scores.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, torch.inf)
    lowest = kept.amin(dim=1, keepdim=True)
    priority = torch.where(scores == lowest, -positions, torch.nan)
    priority.masked_fill_(scores > lowest, 1.0)
    columns = top_k(priority, lengths, k, implementation=implementation).long()

    # The columns ascend, so this rank's are one run of them.
    first = ((columns >= 0) & (columns < rank * k)).sum(dim=1, keepdim=True)
    slots = first + torch.arange(k, device=indices.device)
    own = columns.gather(1, slots.clamp(max=k - 1)) - rank * k
    survives = (slots < k) & (own >= 0) & (own < k)
    indices.copy_(indices.gather(1, own.clamp(0, k - 1)).masked_fill(~survives, -1))

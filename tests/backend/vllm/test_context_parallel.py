"""The ranks' merged selections against one full sort."""

import pytest
import torch

from dsa_backend.vllm.context_parallel import keep_global_top_k
from dsa_kernels import top_k


class Exchange:
    """Stands for the process group: every rank first posts its tensor, then reads them all."""

    def __init__(self, ranks):
        self.world_size, self.rank_in_group, self.posted = ranks, 0, {}

    def all_gather(self, tensor, dim):
        self.posted[self.rank_in_group] = tensor
        return torch.cat([self.posted.get(rank, tensor) for rank in range(self.world_size)], dim)


@pytest.mark.parametrize(("ranks", "interleave"), [(2, 1), (3, 4), (8, 64)])
@pytest.mark.parametrize("levels", [1, 3, 10**6], ids=["all tied", "many ties", "distinct"])
def test_the_ranks_keep_exactly_the_global_top_k(target, ranks, interleave, levels):
    k, keys = 32, 700
    ends = torch.tensor([0, 1, 2, k - 1, k, k + 1, 2 * k, 333, keys], dtype=torch.int32)
    scores = torch.randint(levels, (len(ends), keys)).float() - levels // 2
    scores[:, 5], scores[:, 6], scores[:, 7], scores[:, 8] = torch.nan, -torch.inf, torch.inf, -0.0
    positions = torch.arange(keys)
    exchange = Exchange(ranks)

    for _ in ("post", "read"):
        kept = [[] for _ in ends]
        for rank in range(ranks):
            own = positions[positions // interleave % ranks == rank]
            own_ends = (own < ends[:, None]).sum(1, dtype=torch.int32)
            indices = top_k(scores[:, own], own_ends, k)
            selected = scores[:, own].gather(1, indices.long().clamp(min=0))
            exchange.rank_in_group = rank
            keep_global_top_k(
                indices, selected.masked_fill(indices < 0, -torch.inf), exchange, interleave, None
            )
            for row, survivors in zip(kept, indices, strict=True):
                row += own[survivors[: int((survivors >= 0).sum())].long()].tolist()

    for row, row_scores, end in zip(kept, scores.tolist(), ends.tolist(), strict=True):
        ranking = sorted((-row_scores[key], key) for key in range(end) if key != 5)
        assert sorted(row) == sorted(key for _, key in ranking[:k])

"""Lists of selected keys, and how much those of neighbouring queries overlap.

`uniform` lists are independent, and neighbouring `shared` ones have about 80% in common. `real`
ones are fitted to the selections of a converted SmolLM2 that keeps a sixteenth of its keys.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from dsa_backend.bench.workload import PAGE, Random

NEIGHBOURS = 256  # queries whose `shared` lists come from one base
Lists = Literal["uniform", "shared", "real"]

# A key's `real` score is a sum of waves along the queries, plus noise. Most of each wave is common
# to the keys of a page, so that a list touches about 41% of the pages.
_WAVES = 64
_SLOWEST_WAVE = 3e-4  # radians from one query to the next
_SPECTRAL_SLOPE = 0.32
_NOISE = 0.13
_PAGE_SHARE = 0.7


def draw_lists(random: Random, candidates: Tensor, k: int, kind: Lists, tokens: int) -> Tensor:
    """Ascending positions and then -1, as the indexer leaves them, for `tokens` a request."""
    width, lists = max(int(candidates.max()), k), []
    positions = torch.arange(width, device=candidates.device)
    draw = _real_scores if kind == "real" else _shared_scores if kind == "shared" else _noise
    first = 0
    for scores in draw(random, len(candidates), tokens, width):
        limits = candidates[first : first + len(scores), None]
        scores.masked_fill_(positions >= limits, -torch.inf)
        chosen = scores.topk(k, sorted=False).indices.sort().values
        lists.append(chosen.where(chosen < limits, -1))
        first += len(scores)
    return torch.cat(lists).int()


def draw_blocks(
    random: Random, candidates: Tensor, k: int, block: int, pool: Callable[..., Tensor]
) -> Tensor:
    """One request's best blocks, ascending, when `pool` sums up the `real` scores of their keys."""
    count, lists = int(candidates.max()), []
    blocks = torch.arange(count, device=candidates.device)
    parts = _real_scores(random, len(candidates), len(candidates), count * block)
    for scores, limits in zip(parts, candidates.split(NEIGHBOURS), strict=True):
        pooled = pool(scores.unflatten(1, (count, block)), dim=2)
        pooled.masked_fill_(blocks >= limits[:, None], -torch.inf)
        lists.append(pooled.topk(k, sorted=False).indices.sort().values)
    return torch.cat(lists).int()


def union_growth(lists: Tensor, neighbours: int) -> float:
    """How many times one query's keys that many neighbouring queries list together."""
    groups = lists[: len(lists) // neighbours * neighbours].reshape(-1, neighbours * lists.shape[1])
    ordered = groups.sort().values
    distinct = (ordered >= 0) & (ordered != ordered.roll(1, 1))
    return float(neighbours * distinct.sum() / (groups >= 0).sum())


def waves(places: Tensor, slope: float) -> Tensor:
    """Unit vectors, whose products fall as a power of the distance between their `places`."""
    bounds = math.log10(_SLOWEST_WAVE), math.log10(math.pi)
    speeds = torch.logspace(*bounds, _WAVES, device=places.device)
    amplitudes = torch.nn.functional.normalize(speeds ** (-slope / 2), dim=0)
    angles = places[:, None] * speeds
    return torch.cat([angles.cos() * amplitudes, angles.sin() * amplitudes], 1)


def _noise(random: Random, queries: int, tokens: int, width: int) -> Iterator[Tensor]:
    step = NEIGHBOURS - NEIGHBOURS % min(tokens, NEIGHBOURS)
    for first in range(0, queries, step):
        yield random.normal(min(step, queries - first), width)


def _shared_scores(random: Random, queries: int, tokens: int, width: int) -> Iterator[Tensor]:
    group = min(tokens, NEIGHBOURS)
    for scores in _noise(random, queries, tokens, width):
        bases = random.normal(-(-len(scores) // group), width)
        yield scores + 6 * bases.repeat_interleave(group, 0)[: len(scores)]


def _real_scores(random: Random, queries: int, tokens: int, width: int) -> Iterator[Tensor]:
    for _ in range(queries // tokens):
        pages = random.normal(2 * _WAVES, -(-width // PAGE)).repeat_interleave(PAGE, 1)[:, :width]
        keys = _PAGE_SHARE**0.5 * pages + (1 - _PAGE_SHARE) ** 0.5 * random.normal(*pages.shape)
        for places in torch.arange(tokens, device=random.device).split(NEIGHBOURS):
            noise = random.normal(len(places), width)
            yield waves(places, _SPECTRAL_SLOPE) @ keys + _NOISE * noise

"""Split-KV: how to split queries' keys among thread blocks so that a small batch fills the GPU.

Times are estimates in units of one tile's time, fitted on an H200.
"""

import functools
from typing import NamedTuple

from dsa_kernels.attention.sm90.parameters import BLOCK_UNION_SLOTS, TILE
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div

MOST_SPLITS = 32
_START_UP, _COMBINING, _COMBINED_ROWS = 3.0, 1.5, 2500
_SECOND_LAUNCH = 2.0
_MOST_WAVES = 4  # after more, blocks of unequal lengths no longer end in waves


class Launch(NamedTuple):
    first: int
    tokens: int
    splits: int


@functools.lru_cache(maxsize=4096)
def plan(tokens: int, heads: int, tiles: int, multiprocessors: int) -> tuple[Launch, ...]:
    """One launch, or one of whole waves of blocks and a second that splits the rest finely."""
    time, splits = _fastest(tokens, heads, tiles, multiprocessors)
    head_blocks = ceil_div(heads, TILE)
    waves = tokens * head_blocks // multiprocessors
    whole = waves * multiprocessors // head_blocks
    if 0 < whole < tokens and waves <= _MOST_WAVES:
        rest_time, rest_splits = _fastest(tokens - whole, heads, tiles, multiprocessors)
        if waves * (tiles + _START_UP) + _SECOND_LAUNCH + rest_time < time:
            return Launch(0, whole, 1), Launch(whole, tokens - whole, rest_splits)
    return (Launch(0, tokens, splits),)


@functools.lru_cache(maxsize=4096)
def splits_of_unions(
    blocks: int, queries: int, heads: int, tiles: int, multiprocessors: int
) -> int | None:
    """For blocks that each unite `queries` lists. None if no number of splits lets them fit."""
    fewest = ceil_div(tiles, BLOCK_UNION_SLOTS // TILE // queries)
    times = _times(blocks, blocks * queries * heads, tiles, multiprocessors)[fewest - 1 :]
    return min(times)[1] if times else None


def _fastest(tokens: int, heads: int, tiles: int, multiprocessors: int) -> tuple[float, int]:
    blocks, partial_rows = tokens * ceil_div(heads, TILE), tokens * ceil_div(heads, 8) * 8
    return min(_times(blocks, partial_rows, tiles, multiprocessors))


def _times(
    blocks: int, partial_rows: int, tiles: int, multiprocessors: int
) -> list[tuple[float, int]]:
    """The time of one launch, with each possible number of splits from 1."""

    def time(splits: int) -> float:
        waves = ceil_div(blocks * splits, multiprocessors)
        combine = _COMBINING + splits * partial_rows / _COMBINED_ROWS if splits > 1 else 0
        return waves * (ceil_div(tiles, splits) + _START_UP) + combine

    fitting = workspace.BYTES // (partial_rows * (LATENT_DIM + 1) * 4)
    return [(time(n), n) for n in range(1, max(min(fitting, tiles, MOST_SPLITS), 1) + 1)]

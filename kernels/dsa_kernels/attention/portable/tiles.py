"""How the portable kernels divide a call on each GPU. This rests on arithmetic, not timings."""

import functools
from typing import NamedTuple

from dsa_kernels.formats import LATENT_DIM, ROPE_DIM
from dsa_kernels.portable.gpu import Gpu
from dsa_kernels.portable.split_kv import MOST_SPLITS
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div

_ROW_BYTES = 2 * (LATENT_DIM + ROPE_DIM)
_WARPS = 8  # that a multiprocessor's registers hold, at up to 255 for each thread


class Tiles(NamedTuple):
    """Each warp scores 8 rows, and each thread holds 64 of the results."""

    rows: int
    heads: int
    buffers: int = 1  # of rows, in shared memory

    @property
    def warps(self) -> int:
        return self.rows // 8

    def resident(self, card: Gpu) -> int:
        """The forward blocks that fit a multiprocessor."""
        shared_bytes = (self.buffers * self.rows + self.heads) * _ROW_BYTES + 4096
        return min(_WARPS // self.warps, card.shared_bytes // shared_bytes)


BACKWARD = Tiles(rows=32, heads=16)


@functools.cache
def for_forward(card: Gpu, heads: int, fp8: bool) -> Tiles:
    """Wide tiles gather and convert a row half as often. FP8 rows have registers as a buffer."""
    wide = Tiles(64, 32, 1 if fp8 else 2)
    if heads > 16 and wide.resident(card):
        return wide
    single, double = Tiles(32, 16, 1), Tiles(32, 16, 2)
    return single if fp8 or double.resident(card) < single.resident(card) else double


@functools.lru_cache(maxsize=4096)
def splits(at_once: int, blocks: int, tiles: int, results: int) -> int:
    """The number of splits of each list with the least time, in units of one tile's time."""
    start_up, combining, parts_per_unit = 3.0, 3.0, 500

    def time(count: int) -> float:
        combine = combining + count * results / parts_per_unit if count > 1 else 0
        return ceil_div(blocks * count, at_once) * (ceil_div(tiles, count) + start_up) + combine

    fitting = workspace.BYTES // (results * (LATENT_DIM + 1) * 4)
    return min(range(1, max(min(fitting, tiles, MOST_SPLITS), 1) + 1), key=time)

"""What the two blocks of heads in a unit of `two_step.py` are, and which tiles they list.

They are 128 heads of one query, or else a *pair* of neighbouring queries. A pair's tiles are those
in common, then the first query's own, then the second's. So no tile needs a mask for each query, no
product is wasted, and neither query can spoil the other.
"""

from typing import NamedTuple

from cutlass import Int32, Int64

from dsa_kernels.attention.sm90.parameters import Attend, Backward
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, with_length, work_of_unit
from dsa_kernels.sm90 import memory


def common_tiles(chunk: Backward, pair: Int32) -> Int32:
    return memory.load(chunk.common_tiles + Int64(pair) * 4, when=chunk.common_tiles != 0)


class Units(NamedTuple):
    pairs: bool

    def work(self, p: Attend, unit: Int32, head_block: Int32) -> WorkTile:
        if not self.pairs:
            return work_of_unit(p, unit, head_block)
        token = 2 * unit + head_block
        return WorkTile(token, token)

    def runs(self) -> list[tuple[int, ...]]:
        """The blocks of heads that list each run of tiles."""
        return [(0, 1), (0,), (1,)] if self.pairs else [(0, 1)]

    def ends(self, chunk: Backward, unit: Int32) -> list[Int32]:
        """Of those runs."""
        first = with_length(chunk.call, self.work(chunk.call, unit, Int32(0))).tiles
        if not self.pairs:
            return [first]
        second = with_length(chunk.call, self.work(chunk.call, unit, Int32(1))).tiles
        common = common_tiles(chunk, unit)
        return [common, first, first + second - common]

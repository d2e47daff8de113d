"""Where the backward kernels send dKV: to its rows atomically, or to `partial_dkv`."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_kernels.attention.sm90.parameters import TILE, Backward
from dsa_kernels.sm90 import scatter


def first_slot(p: Backward, unit: Int32, tile: Int32) -> Int64:
    """Of a tile, in `targets` and `partial_dkv`."""
    return (Int64(unit) * Int64(p.call.split_tiles) + Int64(tile)) * TILE


class DkvEpilogue(NamedTuple):
    width: int
    deterministic: bool

    def targets(
        self, p: Backward, slot: Int64, first_block: Int32, rows: list[Int32], warp: Int32
    ) -> list[scatter.Target]:
        """For the channels from `first_block` on."""
        channel = Int64(first_block) * 64
        if self.deterministic:
            partial_dkv = p.partial_dkv + (slot * self.width + channel) * 2
            return scatter.partial_targets(partial_dkv, self.width, rows, warp)
        return scatter.targets(p.dkv + channel * 4, self.width, rows, None)

    def send(self, targets: list[scatter.Target], block: int, total: list[Float32]) -> None:
        if self.deterministic:
            scatter.store(targets, block, scatter.rounded(total))
        else:
            scatter.add(targets, block, scatter.trade(total))

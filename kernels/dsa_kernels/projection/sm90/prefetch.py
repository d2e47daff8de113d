"""Weights do not depend on the step, so a kernel fetches its successors' while memory is idle."""

from cutlass import Int32, Int64, cute

from dsa_kernels.projection.sm90.parameters import Ahead
from dsa_kernels.sm90 import memory, ptx


def start(ahead: Ahead) -> None:
    block, row, _ = (Int32(index) for index in cute.arch.block_idx())
    warp = ptx.warp() * Int32(cute.arch.grid_dim()[0]) + block
    for region in ahead:
        at = warp * region.share
        size = ptx.imin(region.size - at, region.share)
        wanted = (size > 0) & (row == 0) & (ptx.lane() == 0)
        memory.prefetch_bulk(region.start + Int64(at), size, when=wanted)

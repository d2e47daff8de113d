"""A launch takes 2 us to reach its first load, so its predecessor starts on its weights."""

from cutlass import Int32, Int64, cute

from dsa_kernels.projection.sm90.parameters import Prefetch
from dsa_kernels.sm90 import memory, policies, ptx


def start(p: Prefetch) -> None:
    block, row, _ = (Int32(index) for index in cute.arch.block_idx())
    at = (ptx.warp() * Int32(cute.arch.grid_dim()[0]) + block) * p.share
    size = ptx.imin(p.size - at, p.share)
    wanted = (size > 0) & (row == 0) & (ptx.lane() == 0)
    memory.prefetch_bulk(p.start + Int64(at), size, policy=policies.READ_ONCE, when=wanted)

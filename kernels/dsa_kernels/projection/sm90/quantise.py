"""Quantises the layer's input.

The first GEMM takes 2 us from its launch to its first load, so this kernel also brings the start of
its weights into the L2 cache.
"""

import cutlass
from cutlass import Int64, cute

from dsa_kernels.projection.sm90 import vectors
from dsa_kernels.projection.sm90.parameters import QUANTISED_GROUPS, Quantise
from dsa_kernels.sm90 import memory, policies, ptx, sync


class Kernel:
    threads = 16 * QUANTISED_GROUPS

    @cute.kernel
    def run(self, p: Quantise) -> None:
        block, blocks = ptx.block_index(), ptx.grid_size()
        at = (ptx.warp() * blocks + block) * p.warp_share
        size = ptx.imin(p.prefetched - at, p.warp_share)
        wanted = (size > 0) & (ptx.lane() == 0)
        memory.prefetch_bulk(p.weights + Int64(at), size, policy=policies.READ_ONCE, when=wanted)
        sync.griddepcontrol_wait()
        x, count = p.x, p.x.tokens * (p.x.width >> 3)
        for start in cutlass.range(block * self.threads, count, blocks * self.threads, unroll=1):
            index = start + ptx.thread()
            token = index // (x.width >> 3)
            values = vectors.load_bf16(x.values + Int64(index) * 16, index < count)
            vectors.store_codes(x, token, index * 8 - token * x.width, values, index < count)

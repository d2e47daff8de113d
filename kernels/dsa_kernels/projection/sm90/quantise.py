"""Quantises the layer's input, in the time that the first GEMM's weights take to arrive."""

import cutlass
from cutlass import Int32, Int64, cute

from dsa_kernels.projection.sm90 import prefetch, vectors
from dsa_kernels.projection.sm90.parameters import QUANTISED_GROUPS, Quantise
from dsa_kernels.sm90 import ptx, sync


class Kernel:
    Parameters = Quantise
    threads = 16 * QUANTISED_GROUPS
    resident_blocks = 1
    shared_bytes = 0

    @cute.kernel
    def run(self, p: Quantise) -> None:
        prefetch.start(p.prefetch)
        sync.griddepcontrol_wait()
        x, step = p.x, Int32(cute.arch.grid_dim()[0]) * self.threads
        first, count = Int32(cute.arch.block_idx()[0]) * self.threads, x.tokens * (x.width >> 3)
        for start in cutlass.range(first, count, step, unroll=1):
            index = start + ptx.thread()
            token = index // (x.width >> 3)
            values = vectors.load_bf16(x.values + Int64(index) * 16, index < count)
            vectors.store_codes(x, token, index * 8 - token * x.width, values, index < count)

"""dQ and dKV for more than 64 heads. A thread block runs `p_ds.py` or `gemms.py`.

`fused.py` has room for 64 heads, so it would add to each row twice. In two steps, 128 heads add
once, for the price of passing 512 bytes of P and dS a key from one step to the other.

The first is limited by the tensor cores and the second by the L2 cache's inputs, which half of the
multiprocessors can nearly fill. So a launch mixes the first step of one chunk of queries evenly
with the second step of the chunk before.
"""

from cutlass import Int32, cute

from dsa_kernels.attention.sm90.backward.gemms import Gemms
from dsa_kernels.attention.sm90.backward.p_ds import PdS
from dsa_kernels.attention.sm90.parameters import HEAD_BLOCKS, TwoStep
from dsa_kernels.sm90 import sync


class Kernel:
    Parameters = TwoStep
    threads = 384
    resident_blocks = 1

    def __init__(self, rope: bool, deterministic: bool) -> None:
        self.p_ds, self.gemms = PdS(rope), Gemms(rope, deterministic)
        self.shared_bytes = max(self.p_ds.shared_bytes, self.gemms.shared_bytes)

    @cute.kernel
    def run(self, p: TwoStep) -> None:
        sync.griddepcontrol_wait()
        block, blocks = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
        p_ds_blocks = p.p_ds.units * HEAD_BLOCKS
        before = (block * p_ds_blocks + blocks - 1) // blocks
        if before * blocks < (block + 1) * p_ds_blocks:
            self.p_ds.run(p.p_ds, before)
        else:
            self.gemms.run(p.gemms, block - before)

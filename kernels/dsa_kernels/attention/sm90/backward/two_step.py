"""dQ and dKV for 128 rows of heads. A thread block runs `p_ds.py` or `gemms.py`.

`fused.py` has room for 64 heads, so it would add to each row twice. In two steps, 128 heads add
once, for the price of passing 512 bytes of P and dS a key from one step to the other. So do two
neighbours with 64 heads, at the keys that they have in common (`pairs`). Summing two neighbours
with 128 heads across a cluster costs as much as it saves.

The first is limited by the tensor cores and the second by the L2 cache's inputs, which half of the
multiprocessors can nearly fill. So a launch mixes the first step of one chunk of queries evenly
with the second step of the chunk before.
"""

from cutlass import Boolean, Int32, cute

from dsa_kernels.attention.sm90.backward.gemms import Gemms
from dsa_kernels.attention.sm90.backward.p_ds import PdS
from dsa_kernels.attention.sm90.backward.units import Units, common_tiles
from dsa_kernels.attention.sm90.parameters import HEAD_BLOCKS, Backward, TwoStep
from dsa_kernels.sm90 import ptx, sync


class Kernel:
    threads = 384

    def __init__(self, rope: bool, deterministic: bool, pairs: bool) -> None:
        self.pairs = pairs
        self.p_ds = PdS(rope, Units(pairs))
        self.gemms = Gemms(rope, deterministic, Units(pairs))
        self.shared_bytes = max(self.p_ds.shared_bytes, self.gemms.shared_bytes)

    @cute.kernel
    def run(self, p: TwoStep) -> None:
        sync.griddepcontrol_wait()
        block, blocks = ptx.block_index(), ptx.grid_size()
        p_ds_blocks = p.p_ds.units * HEAD_BLOCKS
        before = (block * p_ds_blocks + blocks - 1) // blocks
        if before * blocks < (block + 1) * p_ds_blocks:
            if self.takes(p.p_ds, before // HEAD_BLOCKS):
                self.p_ds.run(p.p_ds, before)
        else:
            unit, part = (block - before) // self.gemms.slices, (block - before) % self.gemms.slices
            if self.takes(p.gemms, unit):
                self.gemms.run(p.gemms, unit, part)

    def takes(self, chunk: Backward, unit: Int32) -> Boolean:
        """A pair without common tiles is left to `fused.py`."""
        return ptx.shuffle(common_tiles(chunk, unit), 0) > 0 if self.pairs else Boolean(True)

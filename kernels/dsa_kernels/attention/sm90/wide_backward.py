"""The gradients for more than 64 heads. A thread block runs `factors.py` or `products.py`.

`backward.py` has room for 64 heads, so it would add to each row twice. In two steps, 128 heads
add once, for the price of passing 512 bytes a key from one step to the other.

The first is limited by the tensor cores and the second by the L2 cache's inputs, which half of the
multiprocessors can nearly fill. So a launch mixes the factors of one chunk of queries evenly with
the products of the chunk before.
"""

from cutlass import Int32, cute

from dsa_kernels.attention.sm90.factors import Factors
from dsa_kernels.attention.sm90.parameters import HEAD_BLOCKS, WideBackward
from dsa_kernels.attention.sm90.products import Products
from dsa_kernels.sm90 import sync


class Kernel:
    Parameters = WideBackward
    threads = 384
    resident_blocks = 1

    def __init__(self, rope: bool, pieces: bool) -> None:
        self.factors, self.products = Factors(rope), Products(rope, pieces)
        self.shared_bytes = max(self.factors.shared_bytes, self.products.shared_bytes)

    @cute.kernel
    def run(self, p: WideBackward) -> None:
        sync.griddepcontrol_wait()
        block, blocks = Int32(cute.arch.block_idx()[0]), Int32(cute.arch.grid_dim()[0])
        factoring = p.factored.units * HEAD_BLOCKS
        before = (block * factoring + blocks - 1) // blocks
        if before * blocks < (block + 1) * factoring:
            self.factors.run(p.factored, before)
        else:
            self.products.run(p.multiplied, block - before)

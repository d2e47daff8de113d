"""The split-KV combine. Latency is the limit, so all loads are issued at once.

Partial outputs are FP32 and stay in the order of the accumulators that produced them, which makes
both kernels' accesses contiguous: [token, split, head // 8, channel // 16, head % 8, 4 lanes, 4],
where lane c holds channels 2c, 2c + 1, 2c + 8 and 2c + 9. Partial LSEs are base 2.
"""

from cutlass import Int64, cute

from dsa_kernels.attention.sm90.forward.epilogue import normaliser
from dsa_kernels.attention.sm90.parameters import Combine
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.sm90 import memory, ptx, softmax, sync


class Kernel:
    """The grid is (groups of 8 heads x 8 ranges of 64 channels, tokens)."""

    threads = 128

    def __init__(self, splits: int) -> None:
        self.splits = splits

    @cute.kernel(preprocess=False)
    def run(self, p: Combine) -> None:
        sync.griddepcontrol_wait()
        block, token = ptx.block_index(), ptx.block_index(1)
        lane, step = ptx.lane(), (block & 7) * 4 + (ptx.thread() >> 5)
        head, padded_heads = (block & ~7) + (lane >> 2), (p.heads + 7) & ~7
        real = head < p.heads
        sink = memory.load(p.sink + head * 4, "f", when=real & (p.sink != 0), otherwise=-ptx.INF)
        lses, parts = [], []
        for split in range(self.splits):
            row, used = (token * p.splits + split) * padded_heads, real & (split < p.splits)
            lse_at = p.partial_lse + Int64((row + head) * 4)
            lses.append(memory.load(lse_at, "f", when=used, otherwise=-ptx.INF))
            offset = (row + (block & ~7)) * (4 * LATENT_DIM) + step * 512 + lane * 16
            parts.append(memory.load_vector(p.partial_out + Int64(offset), "ffff", when=used))

        maximum, total, values = softmax.combine(lses, parts)
        factor = normaliser(total, maximum, sink)

        row = Int64(token * p.heads + head)
        address = p.out + row * (2 * LATENT_DIM) + Int64(step * 32 + (lane & 3) * 4)
        for half in range(2):
            pair = ptx.pack_bf16(values[2 * half] * factor, values[2 * half + 1] * factor)
            memory.store(address + 16 * half, pair, when=real)
        lse = (maximum + ptx.log2(total)) * ptx.LN_2
        memory.store(p.lse + row * 4, lse, when=real & (step == 0) & (lane & 3 == 0))

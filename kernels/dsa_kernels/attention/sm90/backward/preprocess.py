"""The backward preprocess: each head's `stats` and part of the sink's gradient, a warp for each.

Reading O and dO once is the limit. A query whose gradients cannot be finite is kept out of its
index union, for `postprocess.py`.
"""

from operator import add

from cutlass import Float32, Int64, cute

from dsa_kernels.attention.sm90.parameters import PREPROCESS_ROWS, Preprocess
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.sm90 import memory, ptx, sync


class Kernel:
    threads = 32 * PREPROCESS_ROWS
    resident_blocks = 4

    @cute.kernel
    def run(self, p: Preprocess) -> None:
        sync.griddepcontrol_wait()
        _write_stats(p)


def _write_stats(p: Preprocess) -> None:
    row, lane = ptx.block_index() * PREPROCESS_ROWS + (ptx.thread() >> 5), ptx.lane()
    real, flat = row < p.rows, Int64(row)
    lse = memory.load(p.lse + flat * 4, "f", when=real)
    dlse = memory.load(p.dlse + flat * 4, "f", when=real)
    head = Int64(row % p.heads)
    sink = memory.load(p.sink + head * 4, "f", when=p.sink != 0, otherwise=-ptx.INF)
    delta = Float32(0)
    for half in range(2):
        offset = flat * (2 * LATENT_DIM) + Int64(half * LATENT_DIM + lane * 16)
        outs, grads = (memory.load_vector(x + offset, "rrrr", when=real) for x in (p.out, p.dout))
        delta = ptx.add_products(delta, outs, grads)
    delta = ptx.across_lanes(add, delta, ptx.WARP)

    def sigmoid(x: Float32) -> Float32:
        return ptx.reciprocal(1.0 + ptx.exp2(x * -ptx.LOG2_E))

    share = sigmoid(lse - sink)
    values = [lse * ptx.LOG2_E, share, share * p.scale, (share * delta - dlse) * p.scale]
    values.append(-sigmoid(sink - lse) * delta)
    *stats, sink_part = (ptx.choose(lse == -ptx.INF, 0.0, value) for value in values)
    # Every input that is not finite shows in b, since O and the LSE have met Q and the rows.
    apart = (p.shared_lengths != 0) & (ptx.bits(stats[3]) & 0x7F800000 == 0x7F800000)
    stats = [ptx.choose(apart, 0.0, value) for value in stats]
    memory.store(p.shared_lengths + Int64(row // p.heads) * 4, -1, when=real & apart & (lane == 0))
    memory.store(p.stats + flat * 16, *stats, when=real & (lane == 0))
    memory.store(p.sink_parts + flat * 4, sink_part, when=real & (lane == 0))

"""Swap-AB attention over FP8 rows for 8 or 16 heads.

On an H200 a multiprocessor's share of the memory bandwidth brings a tile in 1.4 us, and padding the
heads to 64 and dequantising into shared memory takes 1.9. So here the operands are swapped: keys,
and then channels, are the rows of the products and heads their columns. The cache rows stay as they
arrived, one bulk copy each, and are dequantised in registers, at four instructions a pair.

Issuing those is the limit: 1.2 us a tile for 16 columns, and 1.5 for 32. So four warpgroups share
them. Two take tiles in turn for QK and the softmax, and two run PV for half the channels each.

With several `queries`, a request's speculative tokens fill up to 32 columns and share the rows of
`block_union.py`. A value is finite whatever its row holds, so P = 0 hides it from the other tokens.

A `cluster` of two blocks splits the keys, and combines through distributed shared memory. Only 30
clusters of four fit an H200, so more splits go through `combine.py`.
"""

from cutlass import const_expr, cute

from dsa_kernels.attention.sm90.forward import transposed
from dsa_kernels.attention.sm90.forward.swap_ab.layout import PV_WARPS, QK_WARPS, STAGES
from dsa_kernels.attention.sm90.forward.swap_ab.producer import Producer
from dsa_kernels.attention.sm90.forward.swap_ab.pv import Pv
from dsa_kernels.attention.sm90.forward.swap_ab.qk_softmax import QkSoftmax
from dsa_kernels.attention.sm90.parameters import Attend
from dsa_kernels.attention.sm90.tile_scheduler import decode_work, with_split_length
from dsa_kernels.sm90 import ptx, sync
from dsa_kernels.sm90.memory import shared


class Kernel(Producer, QkSoftmax, Pv):
    threads = 32 * (PV_WARPS + QK_WARPS + 4)

    @cute.kernel
    def run(self, p: Attend) -> None:
        warp = ptx.warp()
        sync.initialise_each(shared(self.full_at), 2 * STAGES, arrivals=4)
        sync.initialise_each(shared(self.empty_at), STAGES + 2, arrivals=PV_WARPS)
        if const_expr(self.cluster > 1):
            sync.initialise_each(shared(self.got_lses_at), 2, arrivals=1)
            sync.publish_barriers()
        work, count = decode_work(p, self.queries, self.cluster)
        transposed.prefetch_lookups(p, work)
        sync.block()
        # Each role waits in its own branch, so that its first instructions are fetched by then.
        if warp >= PV_WARPS + QK_WARPS:
            sync.set_registers(40, grow=False)
            sync.griddepcontrol_wait()
            self.produce(p, with_split_length(p, work), warp & 3)
            self.wait_for_cluster()
        elif warp >= PV_WARPS:
            sync.griddepcontrol_wait()
            self.qk_softmax(p, with_split_length(p, work), count, warp - PV_WARPS)
        else:
            sync.set_registers(120, grow=True)
            sync.griddepcontrol_wait()
            self.accumulate(p, with_split_length(p, work), count, warp)

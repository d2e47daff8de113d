"""Give NaN gradients to the queries that the preprocess kept out of the index unions.

Their gradients are not finite, and in a shared tile 0 x NaN would reach their neighbours' rows.
Here they reach only their own dQ and the dKV of the rows that they name. A warp takes a query.
"""

import cutlass
from cutlass import Int32, Int64, cute

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.parameters import PREPROCESS_ROWS, Postprocess
from dsa_kernels.sm90 import memory, ptx, sync

NAN_PAIR = 0x7FC07FC0


class Kernel:
    threads = 32 * PREPROCESS_ROWS
    resident_blocks = 8

    @cute.kernel
    def run(self, parameters: Postprocess) -> None:
        sync.griddepcontrol_wait()
        p, row_bytes = parameters.call, parameters.width * 2
        token = ptx.block_index() * PREPROCESS_ROWS + ptx.warp()
        if memory.load(parameters.shared_lengths + Int64(token) * 4, when=token < p.tokens) < 0:
            _fill(parameters.dq + Int64(token) * Int64(p.heads * row_bytes), p.heads * row_bytes)
            for slot in cutlass.range(rows.row_length(p, token), unroll=1):
                row = memory.load(p.indices.at(token) + Int64(slot * 4))
                if (row >= 0) & (row < p.cache.pages):
                    _fill(parameters.dkv + Int64(row) * Int64(row_bytes), row_bytes)


@cute.jit
def _fill(start: Int64, size: Int32) -> None:
    for offset in cutlass.range(ptx.lane() * 16, size, 32 * 16, unroll=1):
        memory.store(start + Int64(offset), *[NAN_PAIR] * 4)

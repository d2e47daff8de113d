"""The selected scores, their softmax and the LSE over all visible keys. One thread block a row.

Only the LSE reads a whole row, and memory bandwidth limits it. Sums run in an order that is fixed
relative to the row's first key, so their bits do not depend on the batch.
"""

from operator import add

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.indexer.sm90.parameters import MAX_K, Summarise
from dsa_kernels.indexer.sm90.rows import View, view_of
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import shared

THREADS = 256
BATCH = MAX_K // THREADS  # loads that a thread has in flight


class Kernel:
    threads = THREADS
    resident_blocks = 4
    shared_bytes = THREADS // 32 * 4

    @cute.kernel
    def run(self, p: Summarise) -> None:
        sync.griddepcontrol_wait()
        row = ptx.block_index()
        view, pyramid = view_of(p.rows, row), p.rows.pyramids.at(row)
        maximum = _write_selected(p, row, view, pyramid)
        if p.lse != 0:
            total = Float32(0)
            for first in cutlass.range(view.start + ptx.thread(), view.end, BATCH * THREADS):
                total += sum(_weights(_stretch(view, pyramid, first), maximum))
            lse = maximum + ptx.log2(_over_block(total, "sum")) * ptx.LN_2
            memory.store(p.lse + Int64(row) * 4, lse, when=ptx.thread() == 0)


def _score_of(view: View, pyramid: Int64, key: Int32, visible: cutlass.Boolean) -> Float32:
    address = pyramid + Int64(key - view.origin) * 4
    return memory.load(address, "f", when=visible, otherwise=-ptx.INF)


def _stretch(view: View, pyramid: Int64, first: Int32) -> list[Float32]:
    keys = [first + i * THREADS for i in range(BATCH)]
    return [_score_of(view, pyramid, key, key < view.end) for key in keys]


def _weights(scores: list[Float32], maximum: Float32) -> list[Float32]:
    """exp(score - maximum), where -inf and NaN weigh nothing and +inf equals itself."""
    gaps = [ptx.choose(score == maximum, 0.0, score - maximum) for score in scores]
    return [
        ptx.choose(score > -ptx.INF, ptx.exp2(gap * ptx.LOG2_E), 0.0)
        for score, gap in zip(scores, gaps, strict=True)
    ]


def _write_selected(p: Summarise, row: Int32, view: View, pyramid: Int64) -> Float32:
    """Returns the row's highest score."""
    slots = [ptx.thread() + i * THREADS for i in range(BATCH)]
    indices = p.indices.at(row)
    keys = [memory.load(indices + Int64(s) * 4, when=s < p.k, otherwise=-1) for s in slots]
    scores = [_score_of(view, pyramid, key, key >= 0) for key in keys]
    maximum = _over_block(ptx.largest(scores), "max")
    weights = _weights(scores, maximum)
    total = _over_block(sum(weights), "sum")
    share = ptx.choose(total > 0.0, ptx.reciprocal(total), 0.0)
    for slot, score, weight in zip(slots, scores, weights, strict=True):
        offset = (Int64(row) * Int64(p.k) + Int64(slot)) * 4
        memory.store(p.scores + offset, score, when=(p.scores != 0) & (slot < p.k))
        memory.store(p.softmax + offset, weight * share, when=(p.softmax != 0) & (slot < p.k))
    return maximum


def _over_block(value: Float32, operation: str) -> Float32:
    combine = ptx.fmax if operation == "max" else add
    value = ptx.across_lanes(combine, value, ptx.WARP)
    sync.block()  # the previous reduction has been read
    memory.store(shared((ptx.thread() >> 5) * 4), value, when=ptx.lane() == 0)
    sync.block()
    value = memory.load(shared((ptx.lane() & 7) * 4), "f")
    return ptx.across_lanes(combine, value, (1, 2, 4))

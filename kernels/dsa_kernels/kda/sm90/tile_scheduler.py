"""The segment and head of a thread block.

With an output, there is a block for the segment after each cut, then one for each sequence's first.
Without, there are two for the segment before each cut. A segment maps the state S to M S + B, and
they find B from a zero state, and M from the identity with zero values. A sequence's first segment
starts from the true state instead, and needs no M.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from dsa_kernels.kda.sm90.parameters import STATE_BYTES, Prefill
from dsa_kernels.sm90 import memory, ptx


class Segment(NamedTuple):
    head: Int32
    first: Int32
    tokens: Int32  # negative if the block has nothing to do
    source: Int64  # the state to start from; null for zeros or the identity
    target: Int64  # null if nobody wants the last state
    is_transition: Boolean


def find_segment(p: Prefill) -> Segment:
    block = ptx.block_index()
    item, cuts, summarises = block // p.heads, p.cuts, p.out == 0
    head, cut = block - item * p.heads, ptx.choose(summarises, item >> 1, item)
    at_cut, position = cut < cuts.count, (cut + 1) * cuts.span
    sequence = _search(
        p,
        position,
        ptx.choose(at_cut, 0, cut - cuts.count),
        ptx.choose(at_cut, p.sequences - 1, cut - cuts.count),
    )
    start, end = _boundary(p, sequence), _boundary(p, sequence + 1)
    first = ptx.imax(start, ptx.choose(at_cut, position - ptx.choose(summarises, cuts.span, 0), 0))
    last = ptx.imin(end, (first // cuts.span + 1) * cuts.span)
    opens, is_transition = first == start, summarises & (item & 1 == 1)
    idle = (at_cut & (start == position)) | (is_transition & opens)
    leads = summarises & (head == 0) & (item & 1 == 0) & (ptx.thread() == 0)
    memory.store(cuts.continues + Int64(cut * 4), ptx.choose(opens, 0, 1), when=leads)

    def state(states: Int64, index: Int32) -> Int64:
        address = states + Int64(index * p.heads + head) * STATE_BYTES
        return ptx.choose(states == 0, 0, address)

    carried = ptx.choose(summarises, 0, state(cuts.states, cut))
    summary = state(ptx.choose(is_transition, cuts.transitions, cuts.states), cut)
    final = ptx.choose(last == end, state(p.final_states, sequence), 0)
    return Segment(
        head,
        first,
        ptx.shuffle(ptx.choose(idle, -1, last - first), 0),
        ptx.choose(opens, state(p.initial_states, sequence), carried),
        ptx.choose(summarises, summary, final),
        is_transition,
    )


def _boundary(p: Prefill, index: Int32) -> Int32:
    """Clamped, since a CUDA graph may be replayed with boundaries that the host never saw."""
    return ptx.clamp(memory.load(p.cu_seqlens + Int64(index) * p.cu_seqlens_stride), p.tokens)


@cute.jit
def _search(p: Prefill, position: Int32, low: Int32, high: Int32) -> Int32:
    """The last sequence from `low` to `high` that starts at or before `position`."""
    while low < high:
        middle = (low + high + 1) >> 1
        before = _boundary(p, middle) <= position
        low, high = ptx.choose(before, middle, low), ptx.choose(before, high, middle - 1)
    return low

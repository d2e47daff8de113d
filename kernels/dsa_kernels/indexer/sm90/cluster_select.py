"""Exact top-k for a small batch: a cluster of thread blocks shares each row.

One block spends its time issuing instructions for two levels of the pyramid. A cluster holds all
the scores in registers, so it needs one round, of three exchanges through distributed shared
memory: the extremes, the histograms, and the values in the deciding bin, which every block then
ranks. The limit is the latency of those steps.

A row that is too long, that one block holds at once, or that one histogram cannot decide, falls to
the first block's `select.py`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from dsa_kernels.indexer.sm90 import select, threshold
from dsa_kernels.indexer.sm90.parameters import GROUP, PER_THREAD, SPAN, Select
from dsa_kernels.indexer.sm90.rows import view_of
from dsa_kernels.indexer.sm90.threshold import FINALISTS, EvenBins
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

THREADS, WARPS, MOST_BLOCKS = 512, 16, 8
TURNS = PER_THREAD // GROUP

EXTREMES = select.Kernel.shared_bytes  # [block, warp]
COARSE = EXTREMES + MOST_BLOCKS * WARPS * 8  # [block, 32]: the sizes of 64 bins together
RIVALS = COARSE + MOST_BLOCKS * 32 * 4  # each finalist's score and column
DECISION = RIVALS + FINALISTS * 8
NEXT_SLOT = DECISION + 24  # in RIVALS
LAST_KEPT = DECISION + 32
GOT_EXTREMES, GOT_COARSE, GOT_RIVALS = (LAST_KEPT + at for at in (8, 16, 24))  # mbarriers


class Share(NamedTuple):
    """A warp has adjacent groups of the row, and its lanes take 32 of them in each turn."""

    scores: Int64
    first: Int32  # column of this thread's first turn
    turns: Int32
    values: list[list[Float32]]  # NaN past the row's end


class Decision(NamedTuple):
    bin: Int32
    wanted: Int32  # of its values
    size: Int32
    kept: Int32  # in the whole row
    ahead: Int32  # values in higher bins that earlier blocks hold
    rivals_ahead: Int32  # and values in this bin


class Kernel(select.Kernel):
    shared_bytes = GOT_RIVALS + 8

    def __init__(self, blocks: int) -> None:
        super().__init__(THREADS)
        self.cluster = blocks

    @cute.kernel
    def run(self, p: Select) -> None:
        block = ptx.block_index()
        row, rank = block // self.cluster, block & (self.cluster - 1)
        threshold.clear_histogram(THREADS)
        sync.initialise_each(shared(GOT_EXTREMES), 3, arrivals=1)
        sync.publish_barriers()
        sync.block()
        view = view_of(p.rows, row)  # safe already: the scorer waited for these before we started
        scores, count = p.rows.pyramids.at(row), view.spans * SPAN
        turns = (count + (self.cluster * THREADS * GROUP - 1)) // (self.cluster * THREADS * GROUP)
        turns, done = ptx.shuffle(turns, 0), Boolean(False)
        sync.cluster_wait()  # every block has started, so its shared memory may be written
        sync.griddepcontrol_wait()
        if (count > THREADS * PER_THREAD) & (turns <= TURNS):
            share = _read(scores, count, rank, turns)
            bins = self.count_values(share, rank)
            decision = self.decide(p.k, rank)
            done = (decision.kept == p.k) & (decision.size <= FINALISTS)
            sync.cluster_arrive(release=False)
            if done:
                self.announce_finalists(share, bins, decision.bin)
                _receive(shared(GOT_RIVALS), decision.size)
                indices = p.indices.at(row)
                _write_kept(share, decision, indices, view.origin)
            sync.warp()
            sync.cluster_wait()  # no block still reads this one's histogram
        if ~done & (rank == 0):
            threshold.clear_histogram(THREADS)
            kept = self.descend(p, scores, count)
            self.write_indices(p, row, shared(select.KEPT), kept, view.origin)

    def all_gather(self, table: Int32, barrier: Int32, rank: Int32, *pair: Int32) -> None:
        """Every warp of the cluster puts two words in each block's table."""
        own, lane = table + (rank * WARPS + (ptx.thread() >> 5)) * 8, ptx.lane()
        memory.send(own, barrier, lane & (self.cluster - 1), *pair, when=lane < self.cluster)
        _receive(barrier, self.cluster * WARPS)

    @cute.jit
    def count_values(self, share: Share, rank: Int32) -> EvenBins:
        """Fill this block's histogram. It may stay empty.

        The bins reach down to the least of the lane pairs' maxima, which nearly always leaves k
        values above and spares most of a long row its conflicting atomics.
        """
        high = Float32(-ptx.INF)
        for turn in range_constexpr(TURNS):
            if turn < share.turns:
                high = ptx.largest([high, *share.values[turn]])
        high = ptx.across_lanes(ptx.fmax, high, (1,))
        own = threshold.warp_extremes(ptx.choose(high > -ptx.INF, high, ptx.INF), high)
        self.all_gather(shared(EXTREMES), shared(GOT_EXTREMES), rank, *own)
        bins = threshold.even_bins(
            *threshold.joined_extremes(shared(EXTREMES), self.cluster * WARPS)
        )
        for turn in range_constexpr(TURNS):
            if bins.usable & (turn < share.turns):
                threshold.count_evenly(share.values[turn], bins)
        sync.block()
        return bins

    @cute.jit
    def decide(self, k: Int32, rank: Int32) -> Decision:
        """Blocks exchange coarse histograms, and then read 64 bins of each other's fine ones."""
        own, lower = sum(threshold.own_sizes(THREADS)), ptx.lane() < 16
        halves = [ptx.warp_reduce("add", ptx.choose(mine, own, 0)) for mine in (lower, ~lower)]
        self.all_gather(shared(COARSE), shared(GOT_COARSE), rank, *halves)
        if ptx.warp() == 0:
            self.find_bin(k, rank)
        sync.block()
        words = memory.load_vector(shared(DECISION), "rrrr")
        return Decision(*words, *memory.load_vector(shared(DECISION) + 16, "rr"))

    def find_bin(self, k: Int32, rank: Int32) -> None:
        lane, blocks = ptx.lane(), range(self.cluster)
        size, ahead = _totals(
            [memory.load(shared(COARSE) + b * 128 + lane * 4) for b in blocks], rank
        )
        reached = ptx.warp_running_sum(size)
        kept = ptx.imin(k, ptx.shuffle(reached, 31))
        coarse = ptx.count_bits(ptx.ballot(reached < kept))
        wanted = kept - ptx.shuffle(reached - size, coarse)
        passed = ptx.choose(lane < coarse, ahead, 0)

        first = coarse * 64 + 2 * lane
        sources = [memory.in_block(threshold.bin_at(first), b) for b in blocks]
        pairs = [memory.load_in_cluster(source, "rr") for source in sources]
        sizes, aheads = zip(
            *(_totals(part, rank) for part in zip(*pairs, strict=True)), strict=True
        )
        reached = ptx.warp_running_sum(sum(sizes))
        above = [reached - sizes[1] < wanted, reached < wanted]
        passed += sum(ptx.choose(x, own, 0) for x, own in zip(above, aheads, strict=True))
        passed = ptx.warp_reduce("add", passed)
        size, rivals = (ptx.choose(above[0], both[1], both[0]) for both in (sizes, aheads))
        left = wanted - (reached - sizes[1]) + ptx.choose(above[0], 0, sizes[0])
        decides = lane == ptx.count_bits(ptx.ballot(above[1]))
        memory.store(shared(DECISION), first + Int32(above[0]), left, size, kept, when=decides)
        memory.store(shared(DECISION) + 16, passed, rivals, rivals, 0, when=decides)

    @cute.jit
    def announce_finalists(self, share: Share, bins: EvenBins, number: Int32) -> None:
        inside = Int32(0)
        for turn in range_constexpr(TURNS):
            if turn < share.turns:
                inside |= _mask(_in_bin(share.values[turn], bins, number)) << GROUP * turn
        while inside != 0:
            bit = ptx.lowest_bit(inside)
            column = _column(share, bit >> 3) + (bit & 7)
            score = memory.load(share.scores + Int64(column) * 4)
            place = shared(RIVALS) + memory.atomic("add.u32", shared(NEXT_SLOT), 1) * 8
            for block in range_constexpr(self.cluster):
                memory.send(place, shared(GOT_RIVALS), block, score, column)
            inside &= inside - 1


def _receive(barrier: Int32, pairs: Int32) -> None:
    sync.warp()  # no lane spins while another has yet to send
    sync.arrive_expecting(barrier, pairs * 8, when=ptx.thread() == 0)
    sync.wait(barrier, 0)


def _read(scores: Int64, count: Int32, rank: Int32, turns: Int32) -> Share:
    first = ((rank * WARPS + (ptx.thread() >> 5)) * turns * 32 + ptx.lane()) * GROUP
    share = Share(scores, first, turns, [])
    for turn in range(TURNS):
        column = _column(share, turn)
        at, real = scores + Int64(column) * 4, (turn < turns) & (column < count)
        share.values.append(memory.load_vector(at, "f" * GROUP, when=real, otherwise=ptx.NAN))
    return share


def _column(share: Share, turn: Int32) -> Int32:
    return share.first + turn * (32 * GROUP)


def _totals(counts: Sequence[Int32], rank: Int32) -> tuple[Int32, Int32]:
    """Over all the blocks, and over those before this one."""
    return sum(counts), sum(ptx.choose(block < rank, x, 0) for block, x in enumerate(counts))


def _in_bin(values: list[Float32], bins: EvenBins, number: Int32) -> list[Boolean]:
    return [rounded == threshold.as_rounded(number) for rounded in threshold.rounded(values, bins)]


def _mask(conditions: list[Boolean]) -> Int32:
    word = Int32(0)
    for bit, condition in enumerate(conditions):
        word = ptx.add_if(condition, word, 1 << bit)
    return word


def _precedes(score: Float32, column: Int32, other: Float32, other_column: Int32) -> Boolean:
    """Ties go to the lower index. A key precedes itself."""
    return (score > other) | ((score == other) & (column <= other_column))


def _rival(address: Int32) -> tuple[Float32, Int32]:
    score, column = memory.load_vector(address, "rr")
    return ptx.from_bits(score), column


@cute.jit
def _rank_finalists(decision: Decision) -> Boolean:
    """Store the last key that is kept. Returns whether this thread's finalist is kept."""
    place = Int32(FINALISTS + 1)
    if ptx.thread() < decision.size:
        (score, column), place = _rival(shared(RIVALS) + ptx.thread() * 8), Int32(0)
        for other in cutlass.range(decision.size, unroll=8):
            place += Int32(_precedes(*_rival(shared(RIVALS) + other * 8), score, column))
        memory.store(shared(LAST_KEPT), ptx.bits(score), column, when=place == decision.wanted)
    sync.block()
    return place <= decision.wanted


@cute.jit
def _write_kept(share: Share, decision: Decision, indices: Int64, origin: Int32) -> None:
    is_ahead = _rank_finalists(decision) & (ptx.thread() < decision.rivals_ahead)
    last, in_warp = _rival(shared(LAST_KEPT)), Int32(0)
    chosen, places = [Int32(0)] * TURNS, [Int32(0)] * TURNS
    for turn in range_constexpr(TURNS):
        word, place = Int32(0), Int32(0)
        if turn < share.turns:
            word = _chosen(share, turn, last)
            reached = in_warp + ptx.warp_running_sum(ptx.count_bits(word))
            place, in_warp = reached - ptx.count_bits(word), ptx.shuffle(reached, 31)
        chosen[turn], places[turn] = word, place
    # The upper half counts the finalists that earlier blocks keep.
    both = in_warp + (ptx.count_bits(ptx.ballot(is_ahead)) << 16)
    earlier, total = scan.sums_of_warps(both, shared(select.KEPT_TOTALS), THREADS)
    first = decision.ahead + (total >> 16) + (earlier & 0xFFFF)
    for turn in range_constexpr(TURNS):
        word, target = chosen[turn], indices + Int64((first + places[turn]) * 4)
        while word != 0:
            memory.store(target, origin + _column(share, turn) + ptx.lowest_bit(word))
            word, target = word & (word - 1), target + 4


def _chosen(share: Share, turn: int, last: tuple[Float32, Int32]) -> Int32:
    reach = last[1] - _column(share, turn)
    return _mask([_precedes(x, i, last[0], reach) for i, x in enumerate(share.values[turn])])

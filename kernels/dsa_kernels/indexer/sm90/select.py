"""Exact top-k of a row's pyramid, in ascending order of index. One thread block a row.

The k best scores lie in the k best groups, where groups rank by their maximum and ties go to the
lower index. So the block starts at the first level of the pyramid that fits its registers, keeps
k entries, loads the 8k entries under them, and repeats down to the scores. A row of 128K keys
costs two rounds over 16K values, and three quarters of its scores are never read. The limit is the
latency of the scattered reads and of the barriers between steps.

The first round is *hasty*: it may keep fewer than k groups, since some hold two of the k best, and
it cuts at a histogram's bin. That is still exact if k entries of the next round exceed the cut.
They do unless the best avoid each other's groups, and then the row starts again without haste.
"""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels.indexer.sm90 import holding, threshold
from dsa_kernels.indexer.sm90.holding import Held, Source
from dsa_kernels.indexer.sm90.parameters import GROUP, MAX_K, PER_THREAD, SPAN, Select
from dsa_kernels.indexer.sm90.rows import view_of
from dsa_kernels.indexer.sm90.threshold import Cut
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

KEPT = threshold.SHARED_BYTES  # two lists: the level above, and the one being written
TIE_TOTALS = KEPT + 2 * MAX_K * 4
KEPT_TOTALS = TIE_TOTALS + scan.SHARED_BYTES
SPARE_GROUPS = threshold.ROUGHNESS + 64  # chance has a standard deviation of at most 15 groups


def _hasty_groups(k: Int32, groups: Int32) -> Int32:
    """Enough groups for the k best entries if those fall at random. Clustered ones need fewer."""
    missed = 1 - Float32(k) * ptx.reciprocal(Float32(groups * GROUP))
    for _ in range(GROUP.bit_length() - 1):  # to the power of GROUP
        missed *= missed
    return ptx.imin(Int32(Float32(groups) * (1 - missed)) + SPARE_GROUPS, MAX_K)


class Kernel:
    shared_bytes = KEPT_TOTALS + scan.SHARED_BYTES

    def __init__(self, threads: int) -> None:
        """Fewer than 512 threads cannot hold 8k entries, so their rows must fit at once."""
        self.threads, self.resident_blocks = threads, 1024 // threads

    @cute.kernel
    def run(self, p: Select) -> None:
        threshold.clear_histogram(self.threads)
        row = ptx.block_index()
        view = view_of(p.rows, row)  # safe already: the scorer waited for these before we started
        sync.griddepcontrol_wait()
        kept = self.descend(p, p.rows.pyramids.at(row), view.spans * SPAN)
        self.write_indices(p, row, shared(KEPT), kept, view.origin)

    @cute.jit
    def descend(self, p: Select, entries: Int64, count: Int32) -> Int32:
        """List the best of `count` scores at KEPT, and return how many that is."""
        level = Int32(0)
        while count > self.threads * PER_THREAD:
            above = entries + Int64(p.rows.width >> 3 * level) * 4
            if level > 0:  # the scorer wrote level 1
                self.write_maxima(entries, count, above)
            entries, level, count = above, level + 1, ((count >> 3) + (GROUP - 1)) & -GROUP

        top, top_entries, top_count = level, entries, count
        kept, hasty = Int32(0), top > 0
        low, high = Float32(0), Float32(0)
        while level >= 0:
            parents = shared(KEPT) + (~level & 1) * (MAX_K * 4)
            held = holding.read(Source(entries, parents, level < top), count)
            if level == top:
                low, high = threshold.extremes(held, self.threads)
            roughly = hasty & (level == top)
            aim = ptx.choose(roughly, _hasty_groups(p.k, count), p.k)
            cut = threshold.find_cut(held, low, high, p.k, aim, roughly, self.threads)
            chosen = self.choose(held, cut)
            earlier, kept = scan.sums(ptx.count_bits(chosen), shared(KEPT_TOTALS), self.threads)
            if held.any:
                target = shared(KEPT) + (level & 1) * (MAX_K * 4) + earlier * 4
                holding.list_entries(held.source, chosen, target)
            sync.block()
            if hasty & (level < top) & ~((kept == p.k) & (cut.value > low)):
                level, entries, count, hasty = top, top_entries, top_count, Boolean(False)
            else:
                hasty = roughly & (kept < p.k)
                # With k groups kept, k scores reach the cut. Otherwise nothing bounds them.
                low = ptx.choose(hasty | (kept >= p.k), cut.value, -ptx.INF)
                level, count = level - 1, kept * GROUP
                entries -= Int64(p.rows.width >> 3 * ptx.imax(level, 0)) * 4
        return kept

    @cute.jit
    def write_maxima(self, entries: Int64, count: Int32, above: Int64) -> None:
        groups = count >> 3
        for group in cutlass.range(ptx.thread(), (groups + 7) & -GROUP, self.threads, unroll=4):
            address, real = entries + Int64(group) * 32, group < groups
            values = memory.load_vector(address, "f" * GROUP, when=real, otherwise=ptx.NAN)
            memory.store(above + Int64(group) * 4, ptx.largest(values))
        sync.block()

    @cute.jit
    def choose(self, held: Held, cut: Cut) -> Int32:
        """Which of this thread's positions are kept."""
        chosen = Int32(0)
        if held.any:
            chosen = holding.positions_where(held.values, "ge", cut.value)
        if cut.ties > cut.ties_kept:
            late = holding.positions_where(held.values, "eq", cut.value)
            ties = ptx.count_bits(late)
            earlier, _ = scan.sums(ties, shared(TIE_TOTALS), self.threads)
            for _tie in cutlass.range(ptx.clamp(cut.ties_kept - earlier, ties), unroll=1):
                late &= late - 1
            chosen ^= late
        return chosen

    def write_indices(
        self, p: Select, row: Int32, columns: Int32, kept: Int32, origin: Int32
    ) -> None:
        thread = ptx.thread()
        indices = p.indices.at(row) + Int64(thread * 4)
        for first in range(0, MAX_K, self.threads):
            index = memory.load(columns + (first + thread) * 4) + origin
            index = ptx.choose(thread < kept - first, index, -1)
            memory.store(indices + first * 4, index, when=thread < p.k - first)

"""Exact top-k of a row's pyramid, in ascending order of index. One thread block a row.

The k best scores lie in the k best groups, where groups rank by their maximum and ties go to the
lower index. So the block starts at the first level of the pyramid that fits its registers, keeps
k entries, loads the 8k entries under them, and repeats down to the scores. A row of 128K keys
costs two rounds over 16K values, and three quarters of its scores are never read. No step guesses,
so rising, crowded or tied scores take the same route. The limit is instruction issue.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute, range_constexpr

from dsa_kernels.indexer.sm90 import threshold
from dsa_kernels.indexer.sm90.parameters import CAPACITY, GROUP, MAX_K, Select
from dsa_kernels.indexer.sm90.rows import pyramid_of, view_of
from dsa_kernels.indexer.sm90.threshold import Cut, Held
from dsa_kernels.sm90 import memory, ptx, scan, sync

KEPT = threshold.SHARED_BYTES  # two lists: the level above, and the one being written
TIE_TOTALS = KEPT + 2 * MAX_K * 4
KEPT_TOTALS = TIE_TOTALS + scan.SHARED_BYTES


class Kernel:
    Parameters = Select
    shared_bytes = KEPT_TOTALS + scan.SHARED_BYTES

    def __init__(self, threads: int) -> None:
        self.threads, self.resident_blocks = threads, 1024 // threads
        self.rounds = CAPACITY // (4 * threads)

    @cute.kernel
    def run(self, p: Select) -> None:
        shared, thread, warp = memory.shared_base(), ptx.thread(), ptx.warp()
        threshold.clear_histogram(shared, self.threads)
        sync.follow_previous_kernel()
        row = Int32(cute.arch.block_idx()[0])
        view = view_of(p.rows, row)
        entries, level, count = pyramid_of(p.rows, row), Int32(0), view.spans * 256
        while count > CAPACITY:
            above = entries + Int64(p.rows.width >> 3 * level) * 4
            if level > 0:  # the scorer wrote level 1
                self.write_maxima(entries, count, above)
            entries, level, count = above, level + 1, (count // GROUP + (GROUP - 1)) & -GROUP

        top, kept = level, Int32(0)
        low, high = Float32(0), Float32(0)
        while level >= 0:
            parents = shared + KEPT + (~level & 1) * (MAX_K * 4)
            rounds = (count + (4 * self.threads - 1)) // (4 * self.threads)
            first = warp * rounds * 128 + ptx.lane() * 4
            held = Held(self.read(entries, parents, level < top, first, rounds, count), rounds)
            if level == top:
                low, high = threshold.extremes(held, shared, self.threads)
            cut = threshold.find_cut(held, low, high, p.k, shared, self.threads)
            if cut.ties > cut.ties_kept:
                held = self.drop_late_ties(held, cut, shared)
            places, kept = self.places(held, cut.value, shared + KEPT_TOTALS, equal=False)
            target = shared + KEPT + (level & 1) * (MAX_K * 4)
            for index in range_constexpr(self.rounds):
                if index < rounds:
                    entry = _entry_at(parents, level < top, first + 128 * index, count)
                    _list_kept(held.values[index], cut.value, entry, target + places[index] * 4)
            sync.block()
            # With k groups kept, k scores reach the cut. Otherwise nothing bounds them.
            low = ptx.choose(kept == p.k, cut.value, -ptx.INF, "f")
            level, count = level - 1, kept * GROUP
            entries -= Int64(p.rows.width >> 3 * ptx.imax(level, 0)) * 4

        indices = p.indices + Int64(row) * p.indices_stride
        for slot in cutlass.range(thread, p.k, self.threads):
            column = memory.load(shared + KEPT + slot * 4)
            memory.store(
                indices + Int64(slot) * 4, ptx.choose(slot < kept, column + view.origin, -1)
            )

    @cute.jit
    def write_maxima(self, entries: Int64, count: Int32, above: Int64) -> None:
        groups = count // GROUP
        for group in cutlass.range(ptx.thread(), (groups + 7) & -GROUP, self.threads, unroll=4):
            address, real = entries + Int64(group) * 32, group < groups
            left = memory.load_vector(address, "ffff", when=real, otherwise=ptx.NAN)
            right = memory.load_vector(address + 16, "ffff", when=real, otherwise=ptx.NAN)
            memory.store(above + Int64(group) * 4, ptx.largest(left + right))
        sync.block()

    def read(
        self,
        entries: Int64,
        parents: Int32,
        nested: cutlass.Boolean,
        first: Int32,
        rounds: Int32,
        count: Int32,
    ) -> list[list[Float32]]:
        """A warp holds adjacent values, 128 a round, and a lane four adjacent ones of each."""
        values = []
        for index in range(self.rounds):
            position = first + 128 * index
            address = entries + Int64(_entry_at(parents, nested, position, count)) * 4
            real = (index < rounds) & (position < count)
            values.append(memory.load_vector(address, "ffff", when=real, otherwise=ptx.NAN))
        return values

    def places(
        self, held: Held, value: Float32, totals: Int32, *, equal: bool
    ) -> tuple[list[Int32], Int32]:
        """For each round, how many earlier entries reach (or equal) `value`; and the total."""
        places, reached = [], Int32(0)
        for first in range(0, self.rounds, 4):  # a round's count fits a byte: scan four at once
            counts = Int32(0)
            for byte, values in enumerate(held.values[first:][:4]):
                for x in values:
                    counts = ptx.add_if(x == value if equal else x >= value, counts, 1 << 8 * byte)
            running = ptx.warp_running_sum(counts)
            before, whole = running - counts, ptx.shuffle(running, 31)
            for byte in range(4):
                places.append(reached + (before >> 8 * byte & 255))
                reached += whole >> 8 * byte & 255
        earlier, total = scan.sums_of_warps(reached, totals, self.threads)
        return [place + earlier for place in places], total

    def drop_late_ties(self, held: Held, cut: Cut, shared: Int32) -> Held:
        places, _ = self.places(held, cut.value, shared + TIE_TOTALS, equal=True)
        rounds = []
        for place, values in zip(places, held.values, strict=True):
            survivors = []
            for x in values:
                late = (x == cut.value) & (place >= cut.ties_kept)
                place += Int32(x == cut.value)
                survivors.append(ptx.choose(late, ptx.NAN, x, "f"))
            rounds.append(survivors)
        return Held(rounds, held.rounds)


def _entry_at(parents: Int32, nested: cutlass.Boolean, position: Int32, count: Int32) -> Int32:
    """Which entry of the level is held at `position`."""
    group = position >> 3
    group = memory.load(parents + group * 4, when=nested & (position < count), otherwise=group)
    return group * GROUP + (position & 4)


def _list_kept(values: list[Float32], cut: Float32, entry: Int32, target: Int32) -> None:
    for index, x in enumerate(values):
        memory.store(target, entry + index, when=x >= cut)
        target = ptx.add_if(x >= cut, target, 4)

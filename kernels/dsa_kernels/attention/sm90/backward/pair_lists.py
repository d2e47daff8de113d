"""Reorder the lists of two neighbouring queries, so that both begin with the same tiles.

Those tiles hold only keys that both name, and their dKV is summed before any atomic. Keys are
matched by bisection, which finds all in ascending lists. In others it finds fewer, and the rest
count as each query's own. Entries that name no row are dropped.

Sharing has a price, which it repays from an overlap of about 9/16. Below that, no tile is common.
"""

from cutlass import Boolean, Int32, Int64, cute

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.parameters import LEAST_COMMON, TILE, UNION_SLOTS, Attend, PairLists
from dsa_kernels.sm90 import memory, ptx, scan, sync
from dsa_kernels.sm90.memory import shared

THREADS = 512
EACH = UNION_SLOTS // THREADS  # adjacent entries of a thread
NOWHERE = 2**31 - 1

SECOND = 0  # that query's list
CLAIMS = SECOND + UNION_SLOTS * 4  # for each of its entries: 1 if matched, 2 if in a common tile
COUNTING = CLAIMS + UNION_SLOTS * 4
SCRATCH = COUNTING + scan.SHARED_BYTES


class Kernel:
    threads = THREADS
    resident_blocks = 3
    shared_bytes = SCRATCH + 3 * scan.SHARED_BYTES

    @cute.kernel
    def run(self, parameters: PairLists) -> None:
        sync.griddepcontrol_wait()
        _reorder(parameters)


def _reorder(parameters: PairLists) -> None:
    p, pair = parameters.call, ptx.block_index()
    own = shared(ptx.thread() * (4 * EACH))
    first, second = (_read(p, 2 * pair + query) for query in range(2))
    memory.store(own + SECOND, *second)
    memory.store(own + CLAIMS, *[0] * EACH)
    sync.block()
    places, matched = zip(*(_claim(key) for key in first), strict=True)
    ranks, matches = _ranks(list(matched), shared(SCRATCH))
    _, listed = _ranks([key != NOWHERE for key in first + second], shared(COUNTING))
    pays = (matches >= LEAST_COMMON) & (32 * matches >= 9 * listed)
    common = ptx.choose(pays, matches & -TILE, 0)
    in_common = [found & (rank < common) for found, rank in zip(matched, ranks, strict=True)]
    lists = [parameters.lists + Int64(2 * pair + query) * Int64(4 * p.slots) for query in range(2)]
    for key, place, rank, counts in zip(first, places, ranks, in_common, strict=True):
        memory.store(shared(CLAIMS) + place, 2, when=counts)
        for start in lists:
            memory.store(start + Int64(4 * rank), key, when=counts)
    sync.block()
    taken = in_common, [claim == 2 for claim in memory.load_vector(own + CLAIMS, "r" * EACH)]
    for query, keys in enumerate((first, second)):
        left = [(key != NOWHERE) & ~gone for key, gone in zip(keys, taken[query], strict=True)]
        ranks, count = _ranks(left, shared(SCRATCH) + (1 + query) * scan.SHARED_BYTES)
        for key, rank, counts in zip(keys, ranks, left, strict=True):
            memory.store(lists[query] + Int64(4 * (common + rank)), key, when=counts)
        length = parameters.lengths + Int64(2 * pair + query) * 4
        memory.store(length, common + count, when=ptx.thread() == 0)
    memory.store(parameters.common_tiles + Int64(pair) * 4, common >> 6, when=ptx.thread() == 0)


def _read(p: Attend, token: Int32) -> list[Int32]:
    last = ptx.imin(token, p.tokens - 1)
    length = ptx.choose(token == last, rows.row_length(p, last), 0)
    start, keys = p.indices.at(last), []
    for index in range(EACH):
        slot = ptx.thread() * EACH + index
        keys.append(memory.load(start + Int64(4 * slot), when=slot < length, otherwise=-1))
    return [ptx.choose((key >= 0) & (key < p.cache.pages), key, NOWHERE) for key in keys]


def _claim(key: Int32) -> tuple[Int32, Boolean]:
    """The offset of `key` in the second list, and whether it is there and was still free."""
    place = Int32(0)
    for bit in reversed(range(UNION_SLOTS.bit_length() - 1)):
        below = memory.load(shared(SECOND) + place + (4 << bit) - 4) < key
        place += ptx.choose(below, 4 << bit, 0)
    found = (memory.load(shared(SECOND) + place) == key) & (key != NOWHERE)
    return place, found & (memory.atomic("or.b32", shared(CLAIMS) + place, 1, when=found) == 0)


def _ranks(flags: list[Boolean], scratch: Int32) -> tuple[list[Int32], Int32]:
    """How many of the block's flags are set before each of these, and in all."""
    counts = [Int32(0)]
    for flag in flags:
        counts.append(counts[-1] + ptx.choose(flag, 1, 0))
    earlier, total = scan.sums(counts[-1], scratch, THREADS)
    return [earlier + count for count in counts[:-1]], total

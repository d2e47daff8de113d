"""How the selector keeps a level of a pyramid in registers.

The entries being ranked have consecutive *positions*, and thread t answers for the 32 from 32t.
Their values are held differently, so that one load covers neighbouring groups, which often share a
cache line: a warp reads its 128 groups in eight rounds of 16, half a group to a lane.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.indexer.sm90.parameters import GROUP, MAX_K, PER_THREAD
from dsa_kernels.sm90 import memory, ptx


class Source(NamedTuple):
    entries: Int64
    parents: Int32  # the list of groups to read, if `nested`; otherwise all are read
    nested: Boolean


class Held(NamedTuple):
    source: Source
    values: list[Float32]  # NaN past the last position
    any: Boolean  # whether this warp holds a position


def _group_at(source: Source, place: Int32) -> Int32:
    return memory.load(
        source.parents + (place & (MAX_K - 1)) * 4, when=source.nested, otherwise=place
    )


def _four_groups(source: Source, first: Int32) -> list[Int32]:
    text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    in_order = [first + i for i in range(4)]
    address = source.parents + (first & (MAX_K - 1)) * 4
    return ptx.emit(text, "rrrr", "r", address, when=source.nested, initial=in_order)


def read(source: Source, count: Int32) -> Held:
    thread = ptx.pinned(ptx.thread())  # or addresses are computed early and spilled
    first = (thread >> 5) * 128 + (thread >> 1 & 15)
    half, left = source.entries + Int64((thread & 1) * 16), (count >> 3) - first
    groups = [_group_at(source, first + 16 * turn) for turn in range(8)]
    values = []
    for turn, group in enumerate(groups):
        address = half + Int64(group) * (4 * GROUP)
        values += memory.load_vector(address, "ffff", when=16 * turn < left, otherwise=ptx.NAN)
    return Held(source, values, ptx.warp() * (32 * PER_THREAD) < count)


def positions_where(values: list[Float32], relation: str, bound: Float32) -> Int32:
    """A bit for each of this thread's positions whose value is ge or eq to `bound`."""
    words = [Int32(0), Int32(0)]  # a byte for each round
    for index, value in enumerate(values):
        # One piece of text, so that the compiler does not try to keep 32 predicates for reuse.
        bit = 1 << index // 4 % 4 * GROUP + index % 4
        text = f"{{ .reg .pred p; setp.{relation}.f32 p, $1, $2; @p add.s32 $0, $0, {bit}; }}"
        half = index // 16
        (words[half],) = ptx.emit(text, "r", "ff", value, bound, initial=[words[half]])
    odd = ptx.thread() & 1 == 1
    received = ptx.exchange(ptx.choose(odd, words[0] << 4, words[1]), 1)
    whole = ptx.choose(odd, words[1] << 4, words[0]) | received  # odd lanes: the later rounds
    lane = ptx.lane()
    owner, shift = (lane & 3) * 8 + (lane >> 4), (lane & 12) * 2
    return sum((ptx.shuffle(whole, owner + 2 * i) >> shift & 255) << 8 * i for i in range(4))


def reread(source: Source, bit: Int32) -> Float32:
    """The value at one of this thread's positions."""
    group = _group_at(source, ptx.thread() * 4 + (bit >> 3))
    return memory.load(source.entries + Int64(group * GROUP + (bit & 7)) * 4, "f")


def list_entries(source: Source, chosen: Int32, target: Int32) -> None:
    """Write the level's index of each chosen position."""
    for number, group in enumerate(_four_groups(source, ptx.thread() * 4)):
        for member in range(GROUP):
            wanted = chosen & Int32(1) << number * GROUP + member != 0
            memory.store(target, group * GROUP + member, when=wanted)
            target = ptx.add_if(wanted, target, 4)

"""How the selector keeps a level of a pyramid in registers.

The entries being ranked have consecutive *positions*, and thread t answers for the 32 from 32t.
Their values are held differently, so that every load covers whole sectors: two neighbouring
lanes share eight groups, and each holds one half of every group.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.indexer.sm90.parameters import GROUP, PER_THREAD
from dsa_kernels.sm90 import memory, ptx


class Source(NamedTuple):
    entries: Int64
    parents: Int32  # the list of groups to read, if `nested`; otherwise all are read
    nested: Boolean


class Held(NamedTuple):
    source: Source
    values: list[Float32]  # NaN past the last position
    any: Boolean  # whether this warp holds a position


def _four_groups(source: Source, first: Int32) -> list[Int32]:
    text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    in_order = [first + i for i in range(4)]
    address = source.parents + first * 4
    return ptx.emit(text, "rrrr", "r", address, when=source.nested, initial=in_order)


def read(source: Source, count: Int32) -> Held:
    thread = ptx.pinned(ptx.thread(), "r")  # or addresses are computed early and spilled
    first, half = (thread >> 1) * 8, source.entries + Int64((thread & 1) * 16)
    left = (count >> 3) - first
    values = []
    for index, group in enumerate(_four_groups(source, first) + _four_groups(source, first + 4)):
        address = half + Int64(group) * (4 * GROUP)
        values += memory.load_vector(address, "ffff", when=index < left, otherwise=ptx.NAN)
    return Held(source, values, ptx.warp() * (32 * PER_THREAD) < count)


def positions_where(values: list[Float32], relation: str, bound: Float32) -> Int32:
    """A bit for each of this thread's positions whose value is ge or eq to `bound`."""
    words = [Int32(0), Int32(0)]  # of the even and of the odd lane
    for index, value in enumerate(values):
        # One piece of text, so that the compiler does not try to keep 32 predicates for reuse.
        bit = 1 << index // 4 % 4 * GROUP + index % 4
        text = f"{{ .reg .pred p; setp.{relation}.f32 p, $1, $2; @p add.s32 $0, $0, {bit}; }}"
        (words[index // 16],) = ptx.emit(
            text, "r", "ff", value, bound, initial=[words[index // 16]]
        )
    odd = ptx.thread() & 1 == 1
    received = ptx.shuffle(ptx.choose(odd, words[0] << 4, words[1]), 1, mode="bfly")
    return ptx.choose(odd, words[1] << 4, words[0]) | received


def reread(source: Source, bit: Int32) -> Float32:
    """The value at one of this thread's positions."""
    group = ptx.thread() * 4 + (bit >> 3)
    group = memory.load(source.parents + group * 4, when=source.nested, otherwise=group)
    return memory.load(source.entries + Int64(group * GROUP + (bit & 7)) * 4, "f")


def list_entries(source: Source, chosen: Int32, target: Int32) -> None:
    """Write the level's index of each chosen position."""
    for number, group in enumerate(_four_groups(source, ptx.thread() * 4)):
        for member in range(GROUP):
            wanted = chosen & Int32(1) << number * GROUP + member != 0
            memory.store(target, group * GROUP + member, when=wanted)
            target = ptx.add_if(wanted, target, 4)

"""Finds hazards in disassembled Hopper code. Both searches read it in order, ignoring branches."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(
    r"/\*(\w{4,})\*/\s+(?:@!?\w+ )?(\S+) ?([^;]*);\s*/\* \w+ \*/\s*/\* (\w+) \*/"
)


class Instruction(NamedTuple):
    address: str
    name: str
    operands: str
    control: int

    @property
    def scoreboard(self):
        """The one that stays busy until the result is in its registers; 7 is none."""
        return self.control >> 46 & 7

    def waits_for(self, scoreboard):
        return (self.control >> 52 & 63) >> scoreboard & 1


def parse(code):
    return [Instruction(*found[:3], int(found[3], 16)) for found in _INSTRUCTION.findall(code)]


def _is_bulk_copy(x):
    return x.name.startswith(("UBLKCP.S", "UTMALDG", "STAS"))


def _barrier(x):
    """Its number, unless that is in a register."""
    return x.operands[:3] if x.name.startswith("BAR") and x.operands.startswith("0x") else None


def loads_in_flight_at_barriers(instructions):
    """Loads from shared memory that a bulk copy may overtake; see `sm90/loads.py`.

    A named barrier counts if a warp that uses it starts such copies, and an mbarrier if any does.
    """
    roles = [[]]
    for x in instructions:
        roles[-1].append(x)
        if x.name.startswith("USETMAXREG"):
            roles.append([])
    copying = [x for role in roles if any(map(_is_bulk_copy, role)) for x in role]
    named, found, flying = set(map(_barrier, copying)) - {None}, [], []
    for x in instructions if copying else ():
        # A warp's loads and shuffles return in order.
        done = [i for i, load in enumerate(flying) if x.waits_for(load.scoreboard)]
        flying = flying[max(done, default=-1) + 1 :]
        if x.name.startswith(("LDS", "SHFL")) and not x.operands.startswith("RZ"):
            flying.append(x)
        elif x.name.startswith("MEMBAR"):
            flying = []
        elif x.name.startswith("SYNCS.ARRIVE") or _barrier(x) in named or _is_bulk_copy(x):
            found += [(load.address, x.address) for load in flying if load.name.startswith("LDS")]
            flying = []
    return found


def products_partly_lost(instructions):
    """Products that overwrite an accumulator of which only a part was read.

    The assembler can move a reader past such a product, and then gives it the new values.
    """
    found, unread = [], {}
    for x in instructions:
        numbers = [int(number) for number in re.findall(r"\bR(\d+)", x.operands)]
        if shape := re.match(r"\wGMMA\.64x(\d+)", x.name):
            whole = set(range(numbers[0], numbers[0] + int(shape[1]) // 2))
            replaces = re.search(r"UP[T\d]", x.operands)
            if replaces and set() < unread.get(numbers[0], whole) < whole:
                found.append(x.address)
            unread[numbers[0]] = whole
        else:
            size = 4 if re.search(r"128|x4|\.4\b", x.name) else 2 if ".64" in x.name else 1
            for registers in unread.values():
                registers -= {number + i for number in numbers for i in range(size)}
    return found

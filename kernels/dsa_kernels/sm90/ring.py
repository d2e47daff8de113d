"""A place in a ring of shared-memory stages that barriers guard."""

from typing import NamedTuple

from cutlass import Int32

from dsa_kernels.sm90 import ptx


class Ring(NamedTuple):
    stage: Int32
    parity: Int32


def start() -> Ring:
    return Ring(Int32(0), Int32(0))


def advance(ring: Ring, stages: int) -> Ring:
    wraps = ring.stage == stages - 1
    return Ring(ptx.choose(wraps, 0, ring.stage + 1), ring.parity ^ Int32(wraps))

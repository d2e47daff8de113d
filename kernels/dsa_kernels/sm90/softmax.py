"""Online softmax in base 2 over the two accumulator rows of a thread, and the split-KV combine."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from cutlass import Float32

from dsa_kernels.sm90 import ptx, wgmma


class State(NamedTuple):
    maxima: list[Float32]
    sums: list[Float32]  # of this thread's columns alone


def start() -> State:
    return State([Float32(ptx.NO_MAXIMUM)] * 2, [Float32(0)] * 2)


def update(
    state: State, scores: Sequence[Float32], scale_log2: Float32
) -> tuple[State, list[Float32], list[Float32]]:
    """Return the new state, the probabilities, and the factors by which earlier rows shrink."""
    tops = [row_top(ptx.largest(wgmma.row_of(scores, half))) for half in (0, 1)]
    maxima = [ptx.fmax(old, top * scale_log2) for old, top in zip(state.maxima, tops, strict=True)]
    factors = [ptx.exp2(old - new) for old, new in zip(state.maxima, maxima, strict=True)]
    weights = exponentials(scores, scale_log2, maxima)
    sums = [sum(wgmma.row_of(weights, h), state.sums[h] * factors[h]) for h in (0, 1)]
    return State(maxima, sums), weights, factors


def exponentials(
    scores: Sequence[Float32], scale_log2: Float32, offsets: Sequence[Float32]
) -> list[Float32]:
    return [ptx.exp2(ptx.fma(s, scale_log2, -offsets[i >> 1 & 1])) for i, s in enumerate(scores)]


def finish(state: State) -> tuple[list[Float32], list[Float32]]:
    """Each row's normalising factor and base-2 LSE: 0 and -inf for a row without keys."""
    sums = [ptx.across_lanes(add, value, ptx.QUAD) for value in state.sums]
    lses = [maximum + ptx.log2(total) for maximum, total in zip(state.maxima, sums, strict=True)]
    return [normaliser(total) for total in sums], lses


def normaliser(total: Float32) -> Float32:
    return ptx.choose(total == 0.0, 0.0, ptx.reciprocal(total))


def row_top(own: Float32) -> Float32:
    return ptx.across_lanes(ptx.fmax, own, ptx.QUAD)


def combine(
    lses: Sequence[Float32], parts: Sequence[Sequence[Float32]]
) -> tuple[Float32, Float32, list[Float32]]:
    """The largest base-2 LSE, the splits' summed weights relative to it, and their weighted sum."""
    maximum = ptx.fmax(ptx.largest(lses), -3e38)
    total, values = Float32(0), [Float32(0)] * len(parts[0])
    for lse, part in zip(lses, parts, strict=True):
        weight = ptx.exp2(lse - maximum)
        total += weight
        values = [ptx.fma(weight, x, value) for x, value in zip(part, values, strict=True)]
    return maximum, total, values

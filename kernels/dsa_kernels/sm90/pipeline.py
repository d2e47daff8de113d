"""A producer's or consumer's place among the shared-memory stages that mbarriers guard."""

from typing import NamedTuple

from cutlass import Int32

from dsa_kernels.sm90 import ptx


class PipelineState(NamedTuple):
    stage: Int32
    parity: Int32


def start() -> PipelineState:
    return PipelineState(Int32(0), Int32(0))


def advance(state: PipelineState, stages: int) -> PipelineState:
    wraps = state.stage == stages - 1
    return PipelineState(ptx.choose(wraps, 0, state.stage + 1), state.parity ^ Int32(wraps))

"""Times calls as serving runs them: from CUDA graphs, with nothing useful in the L2 cache."""

import functools
import math
import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

_FLUSH_BYTES = 128 << 20
_HEAD_START_FLUSHES = 40  # keep the GPU busy while the host queues the first timed calls

Runnable = Callable[[], object]
_Result = TypeVar("_Result")


def captured(call: Runnable) -> Runnable:
    """Return the replay of a CUDA graph of `call`, which must have run once already."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()

    # The default argument keeps alive the tensors whose addresses the graph holds.
    def replay(_owner: Runnable = call) -> None:
        graph.replay()

    return replay


def gpu_microseconds(calls: Mapping[str, Runnable], repeats: int = 15) -> dict[str, float]:
    """Return each call's median time.

    The calls take turns, in a rotating order, so that all meet the same clocks and power limit.
    """
    names = list(calls)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    event = functools.partial(torch.cuda.Event, enable_timing=True)
    spans = [
        (names[(turn + at) % len(names)], event(), event())
        for turn in range(repeats)
        for at in range(len(names))
    ]
    for call in calls.values():
        call()
    for _ in range(_HEAD_START_FLUSHES):
        flush.zero_()
    for name, start, end in spans:
        flush.zero_()
        start.record()
        calls[name]()
        end.record()
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(a.elapsed_time(b) for owner, a, b in spans if owner == name)
        for name in names
    }


def gpu_busy_microseconds(call: Callable[[], _Result]) -> tuple[_Result, float]:
    """The call's result, and for how long the GPU ran anything. The call must wait for it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = call()
    events = (x for x in profile.events() if x.device_type.name == "CUDA")
    if not (busy := covered((x.time_range.start, x.time_range.end) for x in events)):
        raise RuntimeError("the profiler saw no work on the GPU")
    return result, busy


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union: kernels that overlap count once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def cpu_microseconds(calls: Mapping[str, Runnable], repeats: int = 15) -> dict[str, float]:
    return {
        name: 1e6 * statistics.median(timeit.repeat(call, repeat=repeats, number=1))
        for name, call in calls.items()
    }

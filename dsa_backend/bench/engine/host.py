"""Where the host's time goes. Profiling slows Python, so compare the sides, not with the clock."""

import collections
import cProfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath

_MOST_LINES = 70


def profile(work: Callable[[], object], steps: int) -> dict[str, float]:
    """Each function's microseconds a step, with all that it calls."""
    with cProfile.Profile() as profiler:
        work()
    times = collections.defaultdict[str, float](float)
    for entry in profiler.getstats():
        name = code = entry.code
        if not isinstance(code, str):
            name = f"{'/'.join(PurePath(code.co_filename).parts[-2:])} {code.co_qualname}"
        times[str(name)] += 1e6 * entry.totaltime / steps
    return times


def lines(ours: Mapping[str, float], stock: Mapping[str, float]) -> Iterator[str]:
    """The functions that take the longest on either side, the longest first."""
    both = {name: (ours.get(name, 0), stock.get(name, 0)) for name in (*ours, *stock)}
    for name in sorted(both, key=lambda name: -max(both[name]))[:_MOST_LINES]:
        yield f"{both[name][0]:14.0f}{both[name][1]:10.0f}  {name}"

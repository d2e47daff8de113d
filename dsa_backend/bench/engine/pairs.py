"""Runs each engine as a pair of processes, which start together and are timed in turns.

If the GPU cannot hold both, one side follows the other.
"""

import contextlib
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dsa_backend.bench.engine.cases import CASES, Case, Engine

_PATIENCE = 900  # seconds


class Times(NamedTuple):
    """One side's medians, in microseconds, of a prompt or of a decode step."""

    wall: float
    gpu: float
    remarks: str


def measure(
    wanted: Mapping[str, Engine], free_bytes: int
) -> Iterator[tuple[str, list[Times] | RuntimeError]]:
    """Yield each case as it ends, with our times and stock vLLM's, or with what went wrong."""
    fitted = {name: engine.fitted(free_bytes) for name, engine in wanted.items()}
    engines = [x for at, x in enumerate(fitted.values()) if x not in list(fitted.values())[:at]]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(_Worker(engine, is_ours))
            for engine in engines
            for is_ours in (True, False)
        ]
        for wave in _waves(engines, free_bytes):
            times: dict[str, list[Times]] = {name: [] for name in fitted if fitted[name] in wave}
            together = 2 * sum(engine.gpu_bytes for engine in wave) <= free_bytes
            for sides in [(True, False)] if together else [(True,), (False,)]:
                running = [w for w in workers if w.engine in wave and w.is_ours in sides]
                with _started(running):
                    for name in list(times):
                        pair = [worker for worker in running if worker.engine == fitted[name]]
                        try:
                            times[name] += _time_in_turns(CASES[name], pair)
                        except RuntimeError as error:
                            del times[name]
                            yield name, error
                        if len(times.get(name, ())) == 2:
                            yield name, times[name]


def _waves(engines: list[Engine], free_bytes: int) -> list[list[Engine]]:
    """Group the engines so that each group's pairs fit on the GPU together, or one is alone."""
    waves: list[list[Engine]] = []
    for engine in sorted(engines, key=lambda engine: -engine.gpu_bytes):
        for wave in waves:
            if 2 * sum(other.gpu_bytes for other in (*wave, engine)) <= free_bytes:
                wave.append(engine)
                break
        else:
            waves.append([engine])
    return waves


@contextlib.contextmanager
def _started(workers: list["_Worker"]) -> Iterator[None]:
    for worker in workers:
        worker.send("start")
    for worker in workers:
        with contextlib.suppress(RuntimeError):  # it comes back with each of the engine's cases
            worker.receive()
    yield
    for worker in workers:
        worker.close()


def _time_in_turns(case: Case, workers: list["_Worker"]) -> list[Times]:
    case = replace(case, engine=None)  # which each worker has

    def in_turns(method: str, rounds: int) -> list[tuple[Any, ...]]:
        results = [[worker.call(method, case) for worker in workers] for _ in range(rounds)]
        return list(zip(*results, strict=True)) or [()] * len(workers)

    remarks, walls = in_turns("prepare", 1), in_turns("wall_time", case.rounds)
    times = []
    for at, profiled in enumerate(in_turns("both_times", case.profiled_rounds)):
        profiled_walls, gpu = zip(*profiled, strict=True)
        wall = statistics.median(walls[at] or profiled_walls)
        times.append(Times(wall, statistics.median(gpu), remarks[at][0]))
    return times


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    """A `Runner` in another process, which imports vLLM at once and takes the GPU on `start`."""

    def __init__(self, engine: Engine, is_ours: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.engine, self.is_ours = engine, is_ours
        self._failure: str | None = None
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, engine, is_ours))
        self._process.start()
        far_end.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def call(self, *call: object) -> Any:
        self.send(*call)
        return self.receive()

    def send(self, *call: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a dead process
            self._pipe.send(call)

    def receive(self) -> Any:
        """A case that raises leaves the engine for the next; one that could not start does not."""
        failure = self._failure
        if failure is None:
            try:
                if not self._pipe.poll(_PATIENCE):
                    raise TimeoutError(f"no answer in {_PATIENCE} s")
                result, failure, is_fatal = self._pipe.recv()
            except (EOFError, OSError) as error:
                failure, is_fatal = repr(error), True
            if is_fatal:
                self._failure = failure
                self.close()
        if failure is not None:
            raise RuntimeError(f"{'our engine' if self.is_ours else 'stock vLLM'}: {failure}")
        return result


def _serve(pipe: Connection, engine: Engine, is_ours: bool) -> None:
    os.dup2(2, 1)  # vLLM logs to standard output, which is the caller's
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

    def report(error: Exception, is_fatal: bool) -> None:
        traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {error}", is_fatal))

    try:
        from dsa_backend.bench.engine.runner import Runner
    except Exception as error:
        return report(error, True)
    runner = Runner(engine, is_ours)
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send((getattr(runner, method)(*arguments), None, False))
        except Exception as error:  # vLLM can raise anything
            report(error, method == "start")

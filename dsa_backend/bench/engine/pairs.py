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

from dsa_backend.bench.engine.cases import CASES, Engine

_PATIENCE = 900  # seconds


class Times(NamedTuple):
    """One side's medians, in microseconds, of a prompt or of a decode step."""

    wall: float
    gpu: float
    remarks: str
    host: dict[str, float]  # by function, if that was asked for


def measure(
    wanted: Mapping[str, Engine], free_bytes: int, profiles_host: bool = False
) -> Iterator[tuple[str, list[Times] | RuntimeError]]:
    """Yield each case as it ends, with our times and stock vLLM's, or with what went wrong."""
    engines = [x for at, x in enumerate(wanted.values()) if x not in list(wanted.values())[:at]]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(_Worker(engine, is_ours))
            for engine in engines
            for is_ours in (True, False)
        ]
        for wave in _waves(engines, free_bytes):
            times: dict[str, list[Times]] = {name: [] for name in wanted if wanted[name] in wave}
            together = 2 * sum(engine.gpu_bytes for engine in wave) <= free_bytes
            for sides in [(True, False)] if together else [(True,), (False,)]:
                running = [w for w in workers if w.engine in wave and w.is_ours in sides]
                pairs = {name: [w for w in running if w.engine == wanted[name]] for name in times}
                with _started(running):
                    for name, found in _time_cases(pairs, profiles_host):
                        if isinstance(found, RuntimeError):
                            del times[name]
                            yield name, found
                            continue
                        times[name] += found
                        if len(times[name]) == 2:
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


def _time_cases(
    pairs: Mapping[str, list["_Worker"]], profiles_host: bool
) -> Iterator[tuple[str, list[Times] | RuntimeError]]:
    """The GPU's profiler slows a process's later launches, so every wall clock is read first."""

    def in_turns(name: str, method: str, rounds: int) -> list[tuple[Any, ...]]:
        case = replace(CASES[name], engine=None)  # which each worker has
        results = [[worker.call(method, case) for worker in pairs[name]] for _ in range(rounds)]
        return list(zip(*results, strict=True)) or [()] * len(pairs[name])

    clocked = {}
    for name in pairs:
        rounds = {"prepare": 1, "wall_time": CASES[name].rounds, "host_times": int(profiles_host)}
        try:
            clocked[name] = [in_turns(name, *work) for work in rounds.items()]
        except RuntimeError as error:
            yield name, error
    for name, (remarks, walls, hosts) in clocked.items():
        try:
            in_turns(name, "prepare", 1)
            sides = in_turns(name, "both_times", CASES[name].profiled_rounds)
        except RuntimeError as error:
            yield name, error
            continue
        times = []
        for at, profiled in enumerate(sides):
            profiled_walls, gpu = zip(*profiled, strict=True)
            wall = statistics.median(walls[at] or profiled_walls)
            times.append(Times(wall, statistics.median(gpu), remarks[at][0], dict(*hosts[at])))
        yield name, times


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
    # DeepGEMM takes minutes to compile for every batch size, and to requantise the experts.
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", VLLM_MOE_USE_DEEP_GEMM="0")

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

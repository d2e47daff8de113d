"""Runs the chosen cases, printing and saving each result as it arrives."""

import argparse
import functools
import os
import traceback

import torch

from dsa_backend.bench import cases, results, targets
from dsa_backend.bench.runner import OURS, Measurement, Runner, describe
from dsa_kernels.runtime import dispatch

_LINE = "{:46}{:>11}{:>11}{:>9}{:>7}{:>7}  {}"
_say = functools.partial(print, flush=True)


def list_cases(args: argparse.Namespace) -> None:
    wanted = targets.load(args.targets) if args.targets else {}
    for name in cases.matching(args.cases) if args.cases else cases.NAMES:
        _say(f"{name:46}{wanted.get(name, '')}".rstrip())


class Suite:
    def __init__(self, args: argparse.Namespace) -> None:
        """Raise `ValueError` for anything that would waste the run."""
        self._names, self._tiny, self._file = cases.matching(args.cases), args.tiny, args.json
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._commit = args.commit or results.current_commit() or ""
        self._targets = targets.load(args.targets) if args.targets else {}
        if args.repeats < 1:
            raise ValueError("--repeats must be at least 1")
        if self._tiny and (self._file or set(self._names) & set(cases.ENGINE_CASES)):
            raise ValueError("--tiny measures nothing real, so it takes no --json or engine case")
        if self._file:
            if self._file.exists():
                results.load(self._file)
            if not os.access(self._file.parent, os.W_OK):
                raise ValueError(f"cannot write to the folder {self._file.parent}")
            if not self._commit:
                raise ValueError("--json needs --commit outside a git checkout")
        try:
            self._implementation, reason = dispatch.explain(self._device)
        except dispatch.UnavailableError as error:
            raise ValueError(error) from error
        if self._implementation == "reference" and not self._tiny:
            raise ValueError(f"only the reference runs here ({reason}); --tiny tries small cases")
        # Peers have no CPU kernels, and do not all take the shrunken sizes.
        peers = [] if args.no_peers or self._tiny else args.peer or ["*"]
        self._runner = Runner(self._device, peers, args.repeats)
        self._hardware = torch.cuda.get_device_name() if self._device.type == "cuda" else "CPU"

    def run(self) -> bool:
        """Return whether our operators ran, and were right, in every case."""
        _say(
            f"{self._implementation} on {self._hardware}{', tiny cases' * self._tiny}; times in us"
        )
        _say(_LINE.format("case", "ours", "peer", "floor", "ratio", "target", "peers"))
        passed = [self._run_case(name) for name in self._names]
        for peer, reason in self._runner.missing.items():
            _say(f"{peer} was left out: {reason}")
        return all(passed)

    def _run_case(self, name: str) -> bool:
        try:
            measurement, floor = self._measure(name)
        except Exception as error:  # the other cases may still work
            _say(f"{name:46}failed: {describe(error)}")
            return False
        times, peer = measurement.times, measurement.fastest_peer()
        row = results.Row(
            case=name,
            gpu=self._hardware,
            commit=self._commit,
            us=round(times[OURS], 2),
            peer=peer,
            peer_us=round(times[peer], 2) if peer else None,
            floor_us=floor and round(floor, 1),
        )
        self._show(row, measurement)
        if OURS in measurement.faults:
            return False
        if self._file:
            results.save(self._file, row)
        return True

    def _measure(self, name: str) -> tuple[Measurement, float | None]:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # the last case's inputs and graphs
        if name in cases.ENGINE_CASES:
            if isinstance(self._engine_times, Exception):
                raise self._engine_times
            us, stock_us = self._engine_times[name]
            return Measurement({OURS: us, "stock vLLM": stock_us}), None
        shape = cases.SHAPES[name].shrunk() if self._tiny else cases.SHAPES[name]
        implementation = cases.implementation_for(name, self._implementation)
        workload = cases.build(shape, self._device, implementation)
        return self._runner.measure(workload), None if self._tiny else workload.floor_us

    @functools.cached_property
    def _engine_times(self) -> dict[str, tuple[float, float]] | Exception:
        """All the engine cases run together, since starting vLLM takes most of their time."""
        try:
            from dsa_backend.vllm import bench

            return bench.measure_many([name for name in self._names if name in cases.ENGINE_CASES])
        except Exception as error:
            traceback.print_exc()
            return error

    def _show(self, row: results.Row, measurement: Measurement) -> None:
        times = [f"{us:.1f}" if us else "-" for us in (row["us"], row["peer_us"], row["floor_us"])]
        ratio = f"{row['peer_us'] / row['us']:.2f}" if row["peer_us"] else "-"
        target = self._targets.get(row["case"], "-")
        ranked = sorted(measurement.times.items(), key=lambda item: item[1])
        peers = ", ".join(f"{name} {us:.1f}" for name, us in ranked if name != OURS)
        _say(_LINE.format(row["case"], *times, ratio, target, peers).rstrip())
        for name, fault in measurement.faults.items():
            _say(f"    {name} does not count; {fault}")

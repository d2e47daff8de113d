"""Runs the chosen cases, printing and saving each result as it arrives."""

import argparse
import functools
import os
from typing import Any

import torch

from dsa_backend.bench import cases, results
from dsa_backend.bench.engine import host, pairs
from dsa_backend.bench.engine.cases import CASES, engine_of
from dsa_backend.bench.runner import OURS, Measurement, Runner, describe
from dsa_kernels.runtime import dispatch

_LINE = "{:46}{:>11}{:>11}{:>9}{:>7}  {}"
_say = functools.partial(print, flush=True)


class Suite:
    def __init__(self, args: argparse.Namespace) -> None:
        """Raise `ValueError` for anything that would waste the run."""
        self._names, self._tiny, self._file = cases.matching(args.cases), args.tiny, args.json
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._commit = args.commit or results.current_commit() or ""
        self._profiles_host = args.profile_host
        if args.repeats < 1:
            raise ValueError("--repeats must be at least 1")
        if self._tiny and (self._file or set(self._names) & set(CASES)):
            raise ValueError("--tiny measures nothing real, so it takes no --json or engine case")
        if not (args.model or args.data):  # a glob passes over the cases that need them
            needy = {name for name in CASES if CASES[name].engine is None} - set(args.cases)
            self._names = [name for name in self._names if name not in needy] or self._names
        self._engines = {
            name: engine_of(name, args.model, args.data) for name in self._names if name in CASES
        }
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
        _say(_LINE.format("case", "ours", "peer", "floor", "ratio", "peers"))
        passed = [self._run_kernel_case(name) for name in self._names if name in cases.SHAPES]
        if self._engines:  # they run together, since starting vLLM takes most of their time
            torch.cuda.empty_cache()
            found = pairs.measure(self._engines, torch.cuda.mem_get_info()[0], self._profiles_host)
            passed += [self._record_engines(name, sides) for name, sides in found]
        for peer, reason in self._runner.missing.items():
            _say(f"{peer} was left out: {reason}")
        return all(passed)

    def _run_kernel_case(self, name: str) -> bool:
        torch.cuda.empty_cache()  # the last case's inputs and graphs
        try:
            shape = cases.SHAPES[name].shrunk() if self._tiny else cases.SHAPES[name]
            implementation = cases.implementation_for(name, self._implementation)
            workload = cases.build(shape, self._device, implementation)
            measurement = self._runner.measure(workload)
        except Exception as error:  # the other cases may still work
            return _failed(name, error)
        return self._record(name, measurement, None if self._tiny else round(workload.floor_us, 1))

    def _record_engines(self, name: str, sides: list[pairs.Times] | RuntimeError) -> bool:
        if isinstance(sides, RuntimeError):
            return _failed(name, sides)
        wall, gpu = [round(x.wall, 2) for x in sides], [round(x.gpu, 2) for x in sides]
        ours, stock = wall if CASES[name].batch is None else gpu
        self._record(name, Measurement({OURS: ours, "stock vLLM": stock}), gpu_us=gpu, wall_us=wall)
        _say(f"    ours and stock: GPU {gpu}, wall clock {wall}; {sides[0].remarks}")
        for line in host.lines(sides[0].host, sides[1].host):
            _say(line)
        return True

    def _record(
        self, name: str, measurement: Measurement, floor: float | None = None, **clocks: Any
    ) -> bool:
        """Show the result. If ours was right, save it and return True."""
        times, peer = measurement.times, measurement.fastest_peer()
        us, peer_us = round(times[OURS], 2), round(times[peer], 2) if peer else None
        figures = [f"{x:.1f}" if x else "-" for x in (us, peer_us, floor)]
        ratio = f"{peer_us / us:.2f}" if peer_us else "-"
        ranked = [f"{x} {times[x]:.1f}" for x in sorted(times, key=times.__getitem__) if x != OURS]
        _say(_LINE.format(name, *figures, ratio, ", ".join(ranked)).rstrip())
        for culprit, fault in measurement.faults.items():
            _say(f"    {culprit} does not count; {fault}")
        if self._file and OURS not in measurement.faults:
            run = {"case": name, "gpu": self._hardware, "commit": self._commit}
            row: Any = run | {"us": us, "peer": peer, "peer_us": peer_us, "floor_us": floor}
            results.save(self._file, row | clocks)
        return OURS not in measurement.faults


def _failed(name: str, error: Exception) -> bool:
    _say(f"{name:46}failed: {describe(error)}")
    return False

"""Runs the chosen cases, printing and saving each result as it arrives."""

import argparse
import functools
import os
from collections.abc import Iterator

import torch

from dsa_backend.bench import cases, results, targets
from dsa_backend.bench.engine import host, pairs
from dsa_backend.bench.engine.cases import CASES, engine_of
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
        _say(_LINE.format("case", "ours", "peer", "floor", "ratio", "target", "peers"))
        passed = [self._run_kernel_case(name) for name in self._names if name in cases.SHAPES]
        if self._engines:
            passed += self._run_engine_cases()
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
            _say(f"{name:46}failed: {describe(error)}")
            return False
        floor = None if self._tiny else round(workload.floor_us, 1)
        return self._record(self._row(name, measurement, floor), measurement)

    def _run_engine_cases(self) -> Iterator[bool]:
        """They run together, since starting vLLM takes most of their time."""
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info()[0]
        for name, found in pairs.measure(self._engines, free_bytes, self._profiles_host):
            if isinstance(found, RuntimeError):
                _say(f"{name:46}failed: {describe(found)}")
                yield False
                continue
            wall, gpu = [round(x.wall, 2) for x in found], [round(x.gpu, 2) for x in found]
            ours, stock = wall if CASES[name].batch is None else gpu
            measurement = Measurement({OURS: ours, "stock vLLM": stock})
            row = self._row(name, measurement, None)
            row["gpu_us"], row["wall_us"] = gpu, wall
            passed = self._record(row, measurement)
            _say(f"    ours and stock: GPU {gpu}, wall clock {wall}; {found[0].remarks}")
            for line in host.lines(found[0].host, found[1].host):
                _say(line)
            yield passed

    def _row(self, name: str, measurement: Measurement, floor: float | None) -> results.Row:
        times, peer = measurement.times, measurement.fastest_peer()
        return results.Row(
            case=name,
            gpu=self._hardware,
            commit=self._commit,
            us=round(times[OURS], 2),
            peer=peer,
            peer_us=round(times[peer], 2) if peer else None,
            floor_us=floor,
        )

    def _record(self, row: results.Row, measurement: Measurement) -> bool:
        self._show(row, measurement)
        if OURS in measurement.faults:
            return False
        if self._file:
            results.save(self._file, row)
        return True

    def _show(self, row: results.Row, measurement: Measurement) -> None:
        times = [f"{us:.1f}" if us else "-" for us in (row["us"], row["peer_us"], row["floor_us"])]
        ratio = f"{row['peer_us'] / row['us']:.2f}" if row["peer_us"] else "-"
        target = self._targets.get(row["case"], "-")
        ranked = sorted(measurement.times.items(), key=lambda item: item[1])
        peers = ", ".join(f"{name} {us:.1f}" for name, us in ranked if name != OURS)
        _say(_LINE.format(row["case"], *times, ratio, target, peers).rstrip())
        for name, fault in measurement.faults.items():
            _say(f"    {name} does not count; {fault}")

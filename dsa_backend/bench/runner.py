"""Checks and times one workload, carrying on when a peer is missing, broken or wrong."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dsa_backend.bench import timing
from dsa_backend.bench.workload import Call, Workload, WrongResultError

OURS = "ours"


@dataclass
class Measurement:
    times: dict[str, float] = field(default_factory=dict)  # microseconds, of OURS and each peer
    faults: dict[str, str] = field(default_factory=dict)  # the times of these do not count

    def fastest_peer(self) -> str | None:
        sound = [name for name in self.times if name != OURS and name not in self.faults]
        return min(sound, key=self.times.__getitem__, default=None)


class Runner:
    def __init__(
        self, device: torch.device, peer_patterns: Sequence[str] = ("*",), repeats: int = 15
    ) -> None:
        self.missing: dict[str, str] = {}  # the peers that could not be imported, and why
        self._on_gpu = device.type == "cuda"
        self._patterns = [pattern.lower() for pattern in peer_patterns]
        self._repeats = repeats

    def measure(self, workload: Workload) -> Measurement:
        result, calls = Measurement(), {}

        def enter(name: str, call: Call, capture: bool, check: Callable[[Any], None]) -> None:
            output = call()
            try:
                check(torch.cat(output) if isinstance(output, list) else output)
            except WrongResultError as error:
                result.faults[name] = f"wrong: {error}"
            calls[name] = timing.captured(call) if capture and self._on_gpu else call

        enter(OURS, workload.ours, workload.capturable, workload.check)
        for peer in workload.peers:
            wanted = any(fnmatch.fnmatch(peer.name.lower(), glob) for glob in self._patterns)
            if not wanted or peer.name in self.missing:
                continue
            try:
                enter(peer.name, peer.prepare(), peer.capturable, peer.check or workload.check)
            except ImportError as error:
                self.missing[peer.name] = describe(error)
            except Exception as error:  # another library can raise anything
                result.faults[peer.name] = f"failed: {describe(error)}"
        clock = timing.gpu_microseconds if self._on_gpu else timing.cpu_microseconds
        result.times = clock(calls, self._repeats)
        return result


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]

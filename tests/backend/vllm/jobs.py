"""Starts engines in processes of their own, and keeps each one's log and results in a folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "INFO",  # tests read the log, and importing TRL silences it
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}
# vLLM otherwise spends minutes compiling kernels for features that these tests do not use.
NO_WARM_UP = {
    "enable_jit_warmup": False,
    "enable_cutedsl_warmup": False,
    "enable_flashinfer_autotune": False,
}


class Process:
    """A Python process and its children, which are all gone by `seconds` or by `stop`."""

    def __init__(self, arguments, log: Path, seconds: float, environment=None):
        variables = os.environ | _ENVIRONMENT | (environment or {})
        paths = (str(ROOT), (environment or {}).get("PYTHONPATH"), os.environ.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.log = log
        self.deadline = time.monotonic() + seconds
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=variables,
                process_group=0,
            )

    def wait_until(self, is_done) -> bool:
        while not is_done() and self._process.poll() is None and time.monotonic() < self.deadline:
            time.sleep(0.1)
        return is_done()

    def succeeds(self) -> bool:
        return self.wait_until(lambda: self._process.poll() == 0)

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    return f"the end of {log}:\n" + "\n".join(line[:300] for line in lines[-40:])


class Job:
    """One engine's work; `engine.py` describes the settings."""

    def __init__(self, folder: Path, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
        (folder / "job.json").write_text(json.dumps(settings, default=str))
        self.folder, self.settings, self.process = folder, settings, None

    @property
    def log(self) -> str:
        return (self.folder / "log.txt").read_text(errors="replace")

    def failure(self) -> str:
        assert self.process.wait_until((self.folder / "ended").exists), tail(self.process.log)
        assert "engine started" not in self.log
        return self.log[self.log.index("Traceback") :]

    def result(self, phase: str):
        path, ended = self.folder / f"{phase}.pt", self.folder / "ended"
        self.process.wait_until(lambda: path.exists() or ended.exists())
        log = self.folder / "log.txt"
        log = log if log.exists() else self.process.log
        assert path.exists(), f"{self.folder.name} did not finish {phase!r}; {tail(log)}"
        return torch.load(path)


def launch(jobs: list[Job], seconds: float, environment=None) -> Process:
    """Run the jobs two at a time, forked from one process so that they import vLLM once."""
    arguments = ["-m", "tests.backend.vllm.engine", *(job.folder for job in jobs)]
    process = Process(arguments, jobs[0].folder / "launch.txt", seconds, environment)
    for job in jobs:
        job.process = process
    return process

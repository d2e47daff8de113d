"""Ends vLLM's engine process if ours is killed. It would keep the GPUs that a rerun needs."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil  # type: ignore[import-untyped]

_SECONDS = 0.5


@contextlib.contextmanager
def watching() -> Iterator[None]:
    # With -P, the modules beside this file hide none of the standard library's.
    command = [sys.executable, "-P", __file__, str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _watch(parent: psutil.Process) -> None:
    engines: set[psutil.Process] = set()
    while os.getppid() == parent.pid:
        with contextlib.suppress(psutil.Error):
            engines.update(child for child in parent.children() if "::Engine" in child.name())
        time.sleep(_SECONDS)
    for engine in engines:
        with contextlib.suppress(psutil.Error):
            engine.terminate()  # its workers follow it


if __name__ == "__main__":
    _watch(psutil.Process(int(sys.argv[1])))

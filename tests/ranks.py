"""Runs a function in real `torch.distributed` ranks on the CPU, with gloo over loopback."""

import contextlib
import datetime
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def run_ranks(job, directory, count=2):
    """Call `job()`, a module-level function, in each rank. Return what the ranks returned."""
    root = Path(__file__).parents[1]
    module = Path(job.__code__.co_filename).relative_to(root).with_suffix("")
    command = [sys.executable, "-m", "tests.ranks", ".".join(module.parts), job.__name__]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launcher = subprocess.Popen(
        [*command, directory, str(count)], cwd=root, env=environment, process_group=0
    )
    try:
        assert launcher.wait(600) == 0, "a rank failed; see its stderr"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    return [torch.load(directory / f"result{rank}.pt") for rank in range(count)]


def _main(module, name, directory, count):
    """The ranks are forked, so that the job's module is imported once."""
    arguments = getattr(importlib.import_module(module), name), directory, int(count)
    torch.multiprocessing.start_processes(_rank, arguments, int(count), start_method="fork")


def _rank(rank, job, directory, count):
    dist.init_process_group(
        "gloo",
        init_method=f"file://{directory}/store",
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=120),
    )
    torch.save(job(), f"{directory}/result{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])

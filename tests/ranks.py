"""Runs a function in real `torch.distributed` ranks on the CPU, with gloo over loopback."""

import datetime
import importlib
import os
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
    ranks = [
        subprocess.Popen([*command, directory, str(rank), str(count)], cwd=root, env=environment)
        for rank in range(count)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * count, "a rank failed; see its stderr"
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(directory / f"result{rank}.pt") for rank in range(count)]


def _main(module, name, directory, rank, count):
    job = getattr(importlib.import_module(module), name)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{directory}/store",
        rank=int(rank),
        world_size=int(count),
        timeout=datetime.timedelta(seconds=120),
    )
    torch.save(job(), f"{directory}/result{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""How the engine benchmark shares a GPU among its engines. The engines are stand-ins."""

import contextlib

import pytest
import torch

from dsa_backend.vllm import bench


@pytest.mark.parametrize("free_gib", [44, 78, 139])
def test_every_case_gets_both_times_within_the_free_memory(monkeypatch, free_gib):
    running, depths = set(), []

    class Worker(contextlib.nullcontext):
        def __init__(self, engine, backend):
            super().__init__(self)
            self.engine, self.backend = engine, backend
            depths.append(engine.layers)

        def start(self):
            running.add(self)
            assert sum(worker.engine.gpu_bytes for worker in running) <= free_gib << 30

        def close(self):
            running.remove(self)

        def time(self, case):
            assert self in running and self.engine.batch == case.engine.batch
            return {"DSA": 1.0, None: 2.0}[self.backend]

        wait_until_started = send = receive = lambda *_: None

    monkeypatch.setattr(bench, "_Worker", Worker)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib << 30,))
    assert bench.measure_many(bench.CASES) == dict.fromkeys(bench.CASES, (1.0, 2.0))
    assert min(depths) == 8 and not running

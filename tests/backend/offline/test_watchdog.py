import select
import shutil
import subprocess
import sys

import psutil

JOB = """
import subprocess, sys
from dsa_backend.offline import watchdog
with watchdog.watching():
    engine = subprocess.Popen(["sleep", "600"], executable=sys.argv[1])
    other = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
    print(engine.pid, other.pid, flush=True)
    engine.wait()
"""


def test_a_killed_job_takes_its_engine_along_and_nothing_else(tmp_path):
    path = shutil.copy(shutil.which("sleep"), tmp_path / "VLLM::EngineCore")
    with subprocess.Popen([sys.executable, "-c", JOB, path], stdout=subprocess.PIPE) as job:
        engine, other = (psutil.Process(int(pid)) for pid in job.stdout.readline().split())
        (watcher,) = set(psutil.Process(job.pid).children()) - {engine, other}
        try:
            looks = 0
            while looks < 10:  # until it has started, and rests between its rounds
                looks = looks + 1 if watcher.status() == psutil.STATUS_SLEEPING else 0
                assert not select.select([job.stdout], [], [], 0.08)[0]
            job.kill()
            # The engine is the last to hold this pipe.
            assert select.select([job.stdout], [], [], 60)[0] and job.stdout.read() == b""
            assert other.status() == psutil.STATUS_SLEEPING
        finally:
            job.kill()
            for process in filter(psutil.Process.is_running, (engine, other)):
                process.kill()

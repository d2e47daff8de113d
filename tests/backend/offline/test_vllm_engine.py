"""`dsa-backend generate` on the real vLLM engine, with the test platform that runs it on a CPU."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys

import pytest

from dsa_backend.offline import Generator, Sampling
from dsa_backend.offline.small_model import save_checkpoint
from tests.backend.vllm import jobs, plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

COMMAND = (
    "import sys, tests.backend.vllm.cpu_worker, dsa_backend.cli; sys.exit(dsa_backend.cli.main())"
)
ENGINE_FLAGS = [
    "--dtype=float32",
    "--max-model-len=16",
    "--max-num-batched-tokens=16",
    "--max-num-seqs=2",
    "--tensor-parallel-size=1",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={4 << 20}",
    '--compilation-config={"custom_ops": ["none"]}',
    f"--kernel-config={json.dumps(jobs.NO_WARM_UP)}",
]
RECORDS = [{"prompt": "Nearly full: "}, {"prompt": "Hi"}, {"prompt_token_ids": [9, 8, 7]}]


def test_vllm_gives_the_embedded_runners_results(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    model = save_checkpoint(tmp_path / "model", num_hidden_layers=1, index_topk=128)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(map(json.dumps, RECORDS)))
    with Generator(model, engine="embedded", dtype="float32", max_model_len=16) as generator:
        expected = generator.generate(prompts, Sampling(max_tokens=3), progress=False)
    assert [len(result.token_ids) for result in expected] == [2, 3, 3]

    arguments = ["generate", "--engine=vllm", "--prompts", prompts, "--model", model]
    environment = plugin.environment(tmp_path / "plugin") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    run = subprocess.run(
        [sys.executable, "-c", COMMAND, *arguments, "--max-tokens=3", *ENGINE_FLAGS],
        env=os.environ | environment,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    assert "'attention_backend': 'DSA'" in run.stderr and "'max_num_seqs': 2" in run.stderr
    # vLLM logs to standard output, where only results may appear.
    results = sorted(map(json.loads, run.stdout.splitlines()), key=lambda result: result["index"])
    assert results == [dataclasses.asdict(result) for result in expected]

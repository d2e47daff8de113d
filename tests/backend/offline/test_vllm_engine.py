"""`dsa-backend generate` on the real vLLM engine, with the test platform that runs it on a CPU."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from dsa_backend.offline import Completion, Generator, Sampling
from dsa_backend.offline.small_model import save_checkpoint
from tests.backend.offline import conversations
from tests.backend.vllm import jobs, plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

# One process does both jobs, as importing vLLM takes longer than either.
COMMAND = """
import sys, tests.backend.vllm.cpu_worker, dsa_backend.cli
from tests.backend.offline import conversations
status = dsa_backend.cli.main(sys.argv[2:])
conversations.save_vllms_texts(sys.argv[1])
sys.exit(status)
"""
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    save_checkpoint(folder / "model", num_hidden_layers=1, index_topk=128)
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return folder


@pytest.fixture(scope="module")
def run(folder, pytestconfig):
    arguments = ["generate", "--engine=vllm", "--prompts", folder / "prompts.jsonl"]
    arguments += ["--model", folder / "model", "--max-tokens=3", *ENGINE_FLAGS]
    environment = plugin.environment(folder / "plugin") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    run = subprocess.run(
        [sys.executable, "-c", COMMAND, folder, *arguments],
        env=os.environ | environment,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr
    return run


def test_vllm_gives_the_embedded_runners_results(folder, run, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    options = {"engine": "embedded", "dtype": "float32", "max_model_len": 16}
    with Generator(folder / "model", **options) as generator:
        expected = generator.generate(RECORDS, Sampling(max_tokens=3), progress=False)
    assert [len(result.token_ids) for result in expected] == [2, 3, 3]
    assert "'attention_backend': 'DSA'" in run.stderr and "'max_num_seqs': 2" in run.stderr
    # vLLM logs to standard output, where only results may appear.
    results = [Completion(**json.loads(line)) for line in run.stdout.splitlines()]
    assert sorted(results, key=lambda result: result.index) == expected


@pytest.mark.parametrize("template", conversations.TEMPLATES)
def test_conversations_get_the_tokens_of_vllms_server(folder, run, template):
    served = json.loads((folder / "texts.json").read_text())[template]
    assert conversations.texts(folder, template, "embedded") == served
    assert "city=Zürich" in served[1] and "Be brief" in served[3]

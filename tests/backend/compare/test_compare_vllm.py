"""The command on real vLLM engines. On a CPU that takes minutes, so it needs DSA_TEST_SLOW=1."""

import importlib.util
import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend.offline.small_model import save_checkpoint
from tests.backend.compare.files import write_prompts
from tests.backend.models import tiny
from tests.backend.vllm import jobs, plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


def compare(module, model, prompts, flags, environment=None):
    output, log = prompts.with_name("figures.json"), prompts.with_name("log.txt")
    arguments = ["-m", module, "compare", "--engine=vllm", "--attention-backend=DSA", *flags]
    arguments += [f"--model={model}", f"--prompts={prompts}", f"--json={output}"]
    arguments += [f"--kernel-config={json.dumps(jobs.NO_WARM_UP)}", "--max-num-seqs=4"]
    process = jobs.Process(arguments, log, 1800, environment)
    try:
        assert process.succeeds(), jobs.tail(log)
    finally:
        process.stop()
    print(jobs.tail(log))
    baseline_log, our_log = log.read_text().split("Starting vLLM with DSA")
    assert "DSA took over" in our_log and "DSA took over" not in baseline_log
    return json.loads(output.read_text())


@pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="needs DSA_TEST_SLOW=1")
def test_a_converted_model_is_its_original_only_within_top_k(tmp_path):
    sizes = {"top_k": 16, "num_hidden_layers": 1, "dtype": torch.float32}
    model = tiny.save_converted(tmp_path / "model", **sizes)
    prompts = write_prompts(tmp_path, [6, 34])
    flags = ["--max-tokens=2", "--dtype=float32", "--enforce-eager", "--max-model-len=64"]
    flags += ['--compilation-config={"custom_ops": ["none"]}', "--max-num-batched-tokens=24"]
    flags += [f"--kv-cache-memory-bytes={4 << 20}", "--block-size=64"]
    environment = plugin.environment(tmp_path / "plugin") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    figures = compare("tests.backend.compare.on_cpu", model, prompts, flags, environment)

    assert figures["verdict"] == "unjudged" and len(figures["agreement"]) == 4
    for row in figures["agreement"]:
        assert row["max_difference"] > 0.1 if row["beyond_top_k"] else row["max_difference"] < 1e-3
    dense = AutoModelForCausalLM.from_pretrained(f"{model}-dense")
    scores = []
    for line in prompts.read_text().splitlines():
        text = torch.tensor([json.loads(line)["prompt_token_ids"]])
        text = dense.generate(text, max_new_tokens=2, do_sample=False)[:, :17]
        scores.append(dense(text).logits[0, :-1].log_softmax(1).gather(1, text[0, 1:, None]))
    expected = torch.cat(scores).mean().neg().exp().item()
    assert figures["agreement"][0]["baseline_perplexity"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
def test_a_native_model_agrees_with_stock_vllm(tmp_path):
    model = save_checkpoint(tmp_path / "model")
    flags = ["--max-model-len=8192", f"--kv-cache-memory-bytes={512 << 20}"]
    flags += ["--gpu-memory-utilization=0.02"]  # only checked against the free memory
    figures = compare("dsa_backend.cli", model, write_prompts(tmp_path, [500, 3000, 7000]), flags)
    assert figures["verdict"] == "agrees"
    assert all(row["baseline_difference"] > 0 for row in figures["agreement"])

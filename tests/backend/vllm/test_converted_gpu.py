"""Converted models on a GPU, compiled and in CUDA graphs. All the engines start at once.

Against transformers in FP32, an engine may err about as much as transformers does in BF16.
"""

import contextlib
import functools
import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend.models.converted.attention import SparseAttention
from tests.backend.models import tiny
from tests.backend.vllm import gpu_checks as checks
from tests.backend.vllm import jobs
from tests.backend.vllm.checkpoints import random_tokens

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

DEVICE, TOP_K, NEW_TOKENS = "cuda", 256, 48
# The first two stay within top-k, and the third outgrows it while it decodes.
PROMPTS = random_tokens((5, 150, 240, 1500, 3000, 9000), seed=0)
SHORT, LONG = range(2), range(2, len(PROMPTS))
FLAG = {"attention_backend": "DSA"}
DRAFT = checks.TWO_DRAFTS | {"method": "draft_model", "synthetic_acceptance_rates": [0.8, 0.5]}
ONE_STREAM = {"dsa_backend.vllm.converted.attention.SELECTS_ON_SIDE_STREAM": False}
RUNS = {
    "llama": FLAG,
    "mistral": {"patches": ONE_STREAM},
    "qwen2": FLAG | {"speculative_config": DRAFT},
    "qwen3": {"kv_cache_dtype": "fp8"},
    "qwen3_moe": {},
}


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    logs, engines = Path(os.environ.get("DSA_TEST_LOGS") or folder / "logs").absolute(), {}
    items = [item for item in request.session.items if item.module is request.module]
    with contextlib.ExitStack() as stack:
        for name in {item.callspec.params["name"] for item in items}:
            options = checks.ENGINE | RUNS[name] | {"kernel_config": jobs.NO_WARM_UP}
            options["model"] = tiny.save_converted(folder / name, name, top_k=TOP_K)
            if "speculative_config" in options:
                draft = tiny.save_dense(folder / "draft", "qwen3", num_hidden_layers=1)
                options["speculative_config"] = DRAFT | {"model": draft}
            engines[name] = jobs.Job(
                logs / f"converted-{name}",
                phases=["ready", "fresh", "cached", "profile", "compilations", "wrong"],
                patches=options.pop("patches", {}),
                options=options,
                prompts=PROMPTS,
                new_tokens=NEW_TOKENS,
            )
            stack.callback(jobs.launch([engines[name]], checks.SECONDS).stop)
        yield engines
    load.cache_clear()


@functools.cache
def load(folder, dtype):
    options = {"dtype": dtype, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def with_fp8_cache(module, *arguments, project=SparseAttention.project):
    q, *cached = project(module, *arguments)
    return q, *(x.to(torch.float8_e4m3fn).to(q.dtype) for x in cached)


@torch.no_grad()
@tiny.reference_operators()
def figures(model, prompt, tokens):
    logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE), use_cache=False).logits
    logprobs = logits[0].float().log_softmax(1).cpu()
    scored = logprobs[range(len(prompt) - 1), prompt[1:]]
    return {"prompt": scored, "decode": logprobs[len(prompt) - 1 :]}


def error_ratios(job, phase, requests, suffix=""):
    """The engine's mean errors over those of BF16, for the prompts and for the new tokens."""
    options, results = job.settings["options"], job.result(phase)
    exact = load(f"{options['model']}{suffix}", torch.float32)
    rounded = load(str(options["model"]), torch.bfloat16)
    project = with_fp8_cache if "kv_cache_dtype" in options else SparseAttention.project
    errors = {part: torch.zeros(2) for part in (["decode"] + ["prompt"] * (phase != "cached"))}
    for request in requests:
        inputs = PROMPTS[request], results[request]["tokens"]
        assert len(inputs[1]) == NEW_TOKENS
        expected = figures(exact, *inputs)
        with mock.patch.object(SparseAttention, "project", project):
            both = results[request], figures(rounded, *inputs)
        for part, sums in errors.items():
            sums += torch.stack([(side[part] - expected[part]).abs().sum() for side in both])
    ratios = {part: float(ours / yardstick) for part, (ours, yardstick) in errors.items()}
    print(f"{job.folder.name} {phase}, requests {list(requests)}: {ratios}")
    return list(ratios.values())


@pytest.mark.parametrize("name", RUNS)
def test_errs_no_more_than_bf16(engines, name):
    job = engines[name]
    ratios = error_ratios(job, "fresh", LONG) + error_ratios(job, "fresh", SHORT, "-dense")
    assert all(ratio <= checks.ALLOWED_RATIO for ratio in ratios)
    assert f"with its {checks.IMPLEMENTATION} kernels" in job.log


@pytest.mark.parametrize("name", RUNS)
def test_prefix_cache_hits_err_no_more(engines, name):
    for prompt, result in zip(PROMPTS, engines[name].result("cached"), strict=True):
        assert result["cached_tokens"] >= len(prompt) - 128
    assert error_ratios(engines[name], "cached", LONG)[0] <= checks.ALLOWED_RATIO


@pytest.mark.parametrize("name", RUNS)
def test_a_wrong_selection_fails(engines, name):
    assert min(error_ratios(engines[name], "wrong", LONG)) > checks.ALLOWED_RATIO


@pytest.mark.parametrize("name", RUNS)
def test_our_kernels_run_in_graphs_and_none_compiles_late(engines, name):
    kept = {"qwen2": "flash", "qwen3_moe": "topk_?gating|moe"}.get(name, "^$")
    checks.check_profile(engines[name], f"converted {checks.IMPLEMENTATION}", kept)
    checks.check_compilations(engines[name])

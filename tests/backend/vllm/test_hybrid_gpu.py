"""The models with KDA layers on Hopper, beside stock vLLM. GLM needs tilelang and nvcc."""

import functools
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.backend.offline.oracle import plain_pytorch
from tests.backend.vllm import glm_next, jobs, kimi, oracle, test_models_gpu
from tests.backend.vllm import gpu_checks as checks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

MODELS = {"glmnext": (glm_next, {"hidden_size": 1024}), "kimi": (kimi, {})}
PLAIN = ["glmnext-bf16", "glmnext-fp8", "kimi-fp8"]
SPECULATIVE = "glmnext-bf16-mtp"
PORTABLE = "glmnext-bf16-portable"
OPTIONS = {"language_model_only": True, "enable_prefix_caching": True}
LARGEST_BLOCK = 2048  # of the cache, which is as large as a recurrent state


@functools.cache
def reference_model(model):
    module, config = MODELS[model]
    return module.Text(**config).cuda()


def start_fleet(stack, logs, models, needed):
    stack.enter_context(mock.patch.object(checks, "reference_model", reference_model))
    stack.callback(reference_model.cache_clear)
    stock = {"-".join([*name.split("-")[:2], "stock"]) for name in needed - {PORTABLE}}
    for model in {name.split("-")[0] for name in needed}:
        module, config = MODELS[model]
        module.save(models / model, **config)
        stack.enter_context(plain_pytorch(reference_model(model).model))
        if model == "glmnext":
            glm_next.Draft(**config).add_to(models / model)
    engines = {
        name: checks.describe_job(name, logs, models, **OPTIONS) for name in sorted(needed | stock)
    }
    for job in engines.values():
        stack.callback(jobs.launch([job], checks.SECONDS).stop)
    return SimpleNamespace(engines=engines)


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    yield from checks.running(start_fleet, request, tmp_path_factory)


@pytest.mark.parametrize("name", [*PLAIN, SPECULATIVE])
def test_errs_no_more_than_stock_vllm(fleet, name):
    assert not checks.excess_errors(fleet, name, "fresh")


@pytest.mark.parametrize("name", PLAIN)
def test_prefix_cache_hits_err_no_more(fleet, name):
    for prompt, result in zip(checks.PROMPTS, fleet.engines[name].result("cached"), strict=True):
        assert result["cached_tokens"] >= len(prompt) - LARGEST_BLOCK
    assert not checks.excess_errors(fleet, name, "cached")


@pytest.mark.parametrize("name", PLAIN)
def test_a_wrong_selection_fails_every_long_comparison(fleet, name):
    assert len([what for what in checks.excess_errors(fleet, name, "wrong") if ">" in what]) == 4


@pytest.mark.parametrize("name", [SPECULATIVE])
def test_drafts_match_transformers(fleet, name):
    model, draft = reference_model("glmnext"), glm_next.Draft(**MODELS["glmnext"][1]).cuda()
    regrets = [
        oracle.draft_regrets(model, draft, prompt, result["tokens"], 3, False)
        for prompt, result in zip(checks.PROMPTS, fleet.engines[name].result("fresh"), strict=True)
        if len(prompt) <= checks.SHORT
    ]
    assert float(torch.cat(regrets).mean()) < checks.ALLOWED_REGRET


@pytest.mark.parametrize("name", [*PLAIN, SPECULATIVE])
def test_only_our_kernels_run_in_graphs_and_none_compiles_late(fleet, name):
    job = fleet.engines[name]
    checks.check_profile(job, checks.IMPLEMENTATION, test_models_gpu.KEPT_KERNELS)
    checks.check_compilations(job)
    assert any("dsa_kda" in event for event in job.result("profile")["events"])


@pytest.mark.parametrize("name", [PORTABLE])
def test_the_portable_kernels_serve(fleet, name):
    for part in ("prompt", "decode"):
        right, wrong = (checks.mean_error(fleet, name, p, part, True) for p in ("fresh", "wrong"))
        assert right < wrong / 2
    kept = f"{test_models_gpu.KEPT_KERNELS}|flash_?kda"
    checks.check_profile(fleet.engines[name], "portable", kept)
    checks.check_compilations(fleet.engines[name])

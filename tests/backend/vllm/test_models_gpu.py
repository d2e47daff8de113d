"""DeepSeek-V4, Hunyuan and Mistral on Hopper beside stock vLLM, and the models on any other card.

vLLM's V4 needs tilelang and nvcc. The tests with the target "portable" run from SM80 on, where
stock vLLM may not, so they have only transformers to compare with.
"""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from tests.backend.vllm import gpu_checks as checks
from tests.backend.vllm import jobs, oracle
from tests.backend.vllm.checkpoints import V4Draft, save_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

PLAIN = ["v4-fp8", "hunyuan-bf16", "hunyuan-fp8", "mistral-bf16"]
SPECULATIVE = "v4-fp8-mtp"
ANY_CARD = ["v32-bf16", "glm-fp8", "v4-fp8", "hunyuan-fp8", "mistral-bf16"]
# The models' cache writers, query quantisers and routers.
KEPT_KERNELS = "compress|indexer_?[qk]|fill_short_context|topk_?(gating|softplus|hash)|moe"


def start_fleet(stack, logs, models, needed):
    stock = {
        f"{name}-stock"
        for name in PLAIN
        if any(n.startswith(name) for n in needed & {*PLAIN, SPECULATIVE})
    }
    names = sorted(needed - {"portable"} | stock)
    for model in {name.split("-")[0] for name in names}:
        family, config = checks.MODELS[model]
        save_checkpoint(models / model, family, **config)
        if model == "v4":
            V4Draft(family, **config).add_to(models / model)
    engines = {name: checks.describe_job(name, logs, models) for name in names}
    for job in engines.values():
        stack.callback(jobs.launch([job], checks.SECONDS).stop)
    return SimpleNamespace(engines=engines)


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    yield from checks.running(start_fleet, request, tmp_path_factory)


@pytest.mark.parametrize("name", [*PLAIN, SPECULATIVE])
def test_errs_no_more_than_stock_vllm(fleet, name):
    assert not checks.excess_errors(fleet, name, "fresh")
    assert f"with its {checks.IMPLEMENTATION} kernels" in fleet.engines[name].log


@pytest.mark.parametrize("name", PLAIN)
def test_prefix_cache_hits_err_no_more(fleet, name):
    for prompt, result in zip(checks.PROMPTS, fleet.engines[name].result("cached"), strict=True):
        assert result["cached_tokens"] >= len(prompt) - 512
    assert not checks.excess_errors(fleet, name, "cached")


@pytest.mark.parametrize("name", PLAIN)
def test_a_wrong_selection_fails_every_long_comparison(fleet, name):
    assert len([what for what in checks.excess_errors(fleet, name, "wrong") if ">" in what]) == 4


@pytest.mark.parametrize("name", [SPECULATIVE])
def test_drafts_match_transformers(fleet, name):
    family, config = checks.MODELS["v4"]
    model, draft = checks.reference_model("v4"), V4Draft(family, **config).cuda()
    regrets = [
        oracle.draft_regrets(model, draft, prompt, result["tokens"], 3, False)
        for prompt, result in zip(checks.PROMPTS, fleet.engines[name].result("fresh"), strict=True)
        if len(prompt) <= checks.SHORT
    ]
    assert float(torch.cat(regrets).mean()) < checks.ALLOWED_REGRET


@pytest.mark.parametrize("name", [*PLAIN, SPECULATIVE])
def test_only_our_kernels_run_in_graphs_and_none_compiles_late(fleet, name):
    checks.check_profile(fleet.engines[name], checks.IMPLEMENTATION, KEPT_KERNELS)
    checks.check_compilations(fleet.engines[name])


@pytest.mark.parametrize("target", ["portable"])
@pytest.mark.parametrize("name", [f"{name}-portable" for name in ANY_CARD])
def test_the_portable_kernels_serve_on_this_card(fleet, name, target):
    job = fleet.engines[name]
    if name.startswith("v4") and torch.cuda.get_device_capability() < (9, 0):
        assert "does not support DeepSeek-V4 on SM8" in job.failure()
        return
    for part in ("prompt", "decode"):
        right, wrong = (checks.mean_error(fleet, name, p, part, True) for p in ("fresh", "wrong"))
        print(f"{name}, {part}: errs by {right:.4f}, and by {wrong:.4f} with a wrong selection")
        assert right < wrong / 2
    assert "with its portable kernels" in job.log
    checks.check_profile(job, target, KEPT_KERNELS)
    checks.check_compilations(job)

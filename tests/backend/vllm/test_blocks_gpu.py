"""MiniMax-M3 and Qwen4-Exp on Hopper beside stock vLLM, and on any other card without it."""

import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.backend.vllm import blocked, jobs
from tests.backend.vllm import gpu_checks as checks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

PLAIN = ["minimax-bf16", "minimax-fp8", "qwen-bf16", "qwen-fp8"]
SPECULATIVE = ["minimax-bf16-ngram", "qwen-bf16-ngram"]
ANY_CARD = ["minimax-bf16-portable", "qwen-bf16-portable"]
OPTIONS = {"enable_prefix_caching": True}
# MiniMax's indexer and dense layer; Qwen's delta layer and router.
KEPT_KERNELS = {
    "minimax": "topk_index|flash|prepare_varlen",
    "qwen": "topk_?(gating|softmax)|moe|gdn|delta|flashinfer",
}


def start_fleet(stack, logs, models, needed):
    compared = needed & {*PLAIN, *SPECULATIVE}
    stock = {"-".join([*name.split("-")[:2], "stock"]) for name in compared}
    names = sorted(needed - {"portable"} | stock)
    for model in {name.split("-")[0] for name in names}:
        family, config = checks.MODELS[model]
        blocked.save_checkpoint(models / model, family, **config)
    engines = {name: checks.describe_job(name, logs, models, **OPTIONS) for name in names}
    for job in engines.values():
        stack.callback(jobs.launch([job], checks.SECONDS).stop)
    return SimpleNamespace(engines=engines)


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    # Unless it is exporting, transformers takes fla's delta rule, which is less exact than FP32.
    with mock.patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True):
        yield from checks.running(start_fleet, request, tmp_path_factory)


def check_kernels(job, implementation):
    model = job.folder.name.split("-")[0]
    checks.check_profile(job, f"{model} {implementation}", KEPT_KERNELS[model])
    assert not [event for event in job.result("profile")["events"] if "_gqa_sparse" in event]
    checks.check_compilations(job)


@pytest.mark.parametrize("name", PLAIN + SPECULATIVE)
def test_errs_no_more_than_stock_vllm(fleet, name):
    assert not checks.excess_errors(fleet, name, "fresh")
    assert f"with its {checks.IMPLEMENTATION} kernels" in fleet.engines[name].log


@pytest.mark.parametrize("name", PLAIN)
def test_prefix_cache_hits_err_no_more(fleet, name):
    assert fleet.engines[name].result("cached")[-1]["cached_tokens"] > checks.SHORT
    assert not checks.excess_errors(fleet, name, "cached")


@pytest.mark.parametrize("name", PLAIN)
def test_a_wrong_selection_fails_every_long_comparison(fleet, name):
    assert len([what for what in checks.excess_errors(fleet, name, "wrong") if ">" in what]) == 4


@pytest.mark.parametrize("name", PLAIN + SPECULATIVE)
def test_our_kernels_run_in_graphs_and_none_compiles_late(fleet, name):
    check_kernels(fleet.engines[name], checks.IMPLEMENTATION)


@pytest.mark.parametrize("target", ["portable"])
@pytest.mark.parametrize("name", ANY_CARD)
def test_the_portable_kernels_serve_on_this_card(fleet, name, target):
    for part in ("prompt", "decode"):
        right, wrong = (checks.mean_error(fleet, name, p, part, True) for p in ("fresh", "wrong"))
        print(f"{name}, {part}: errs by {right:.4f}, and by {wrong:.4f} with a wrong selection")
        assert right < wrong / 2
    check_kernels(fleet.engines[name], target)

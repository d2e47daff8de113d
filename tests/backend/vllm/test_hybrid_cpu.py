"""The models with KDA layers in the real engine on the CPU, against transformers.

All but one run of each need DSA_TEST_SLOW=1.
"""

import importlib.util
import os

import pytest
import torch

from tests.backend.vllm import (
    faults,
    glm_next,
    jobs,
    kimi,
    oracle,
    plugin,
    recorded,
    replay_latent,
    replay_pooled,
)
from tests.backend.vllm import test_engine_cpu as latent
from tests.backend.vllm.checkpoints import random_tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SMALL = latent.SMALL | {"index_topk": 16, "linear_num_heads": 2, "max_position_embeddings": 1024}
SMALL |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
SMALL["layer_types"] = ["linear_attention", "indexed_attention"]
MODELS = {
    "small": SMALL,
    "deep": SMALL | {"layer_types": SMALL["layer_types"] * 2, "index_topk": 32, "index_kpool": 16},
    "wide": SMALL | {"index_topk": 256},
    "kimi": SMALL | {"layer_types": ["linear_attention", "full_attention"]},
    "kimi_wide": SMALL | {"layer_types": ["linear_attention", "full_attention"], "index_topk": 136},
    "kimi_deep": SMALL | {"layer_types": ["linear_attention", "full_attention"] * 2},
}
# Steps of 23 tokens cut the prompts within pools, beside decodes. The last crosses a page boundary.
ENGINE = latent.ENGINE | {"max_num_batched_tokens": 23, "language_model_only": True}
ENGINE |= {"skip_tokenizer_init": True, "max_model_len": 1024}
PROMPTS = random_tokens((14, 22, 70), seed=0)
# Each prompt passes the end of a block within a step, the second beside a decode.
LONG = {"prompts": random_tokens((401, 400), seed=1), "max_num_batched_tokens": 401}
LONG |= {"block_size": 384, "enable_prefix_caching": True, "phases": ["fresh", "cached"]}
FAULTS = ["one_key", "one_token", "scale"]
KIMI = {"model": "kimi"} | latent.FP8
RUNS = {
    "plain": {"prompts": [PROMPTS[0], PROMPTS[2][:35]], "new_tokens": 3},
    "faults": {"phases": ["fresh", "wrong", *FAULTS]},
    "deep": {"model": "deep", "enable_prefix_caching": False},
    "fp8": latent.FP8 | {"phases": ["fresh", "one_code"]},
    "cached": LONG,
    "dense": {"model": "wide", "prompts": random_tokens((5, 131, 300), seed=1)}
    | {"max_num_batched_tokens": 137},
    "ngram": {"speculative_config": latent.NGRAM},
    "mtp": {"speculative_config": latent.LONG_MTP},
    "sharing_mtp": latent.SHARING_MTP,
    "token_sharded": latent.TOKEN_SHARDED,
    "kimi": KIMI | {"prompts": [PROMPTS[0][:3], PROMPTS[1]], "new_tokens": 2},
    "kimi_faults": KIMI | {"phases": ["fresh", "wrong", *FAULTS, "one_code"]},
    "kimi_cached": KIMI | LONG | {"block_size": 1024, "prefix_match_unit": 128},
    "kimi_dense": latent.V32 | {"model": "kimi_wide", "environment": {"DSA_TEST_FP32_CACHE": "1"}},
    "kimi_ngram": KIMI | {"speculative_config": latent.NGRAM},
    "kimi_token_sharded": KIMI | latent.TOKEN_SHARDED,
    "kimi_pipeline": KIMI | {"model": "kimi_deep", "pipeline_parallel_size": 2},
    "kimi_sm100": KIMI | latent.pretending(100) | {"prompts": PROMPTS[1:2]},
}
QUICK = ["plain", "kimi"]
REFUSED = {
    "options": (
        {"pipeline_parallel_size": 2, "prefix_match_unit": 2} | recorded.RECORDING,
        "with --pipeline-parallel-size above 1; GLM without RoPE with dsa_selections; "
        "GLM without RoPE with --prefix-match-unit 2 (only multiples of 4)",
    ),
    "gpu": (latent.pretending(89), "does not support GLM without RoPE on SM89"),
    "kimi_k3": (
        KIMI | {"hf_overrides": {"text_config": {"dsa_config": None}}},
        "does not support KimiK31ForConditionalGeneration unless all its attention is sparse",
    ),
}
OPTIONS = RUNS | {name: options for name, (options, _) in REFUSED.items()}
SLOW = pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="needs DSA_TEST_SLOW=1")


def each(*names):
    cases = [pytest.param(name, marks=() if name in QUICK else SLOW) for name in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("engines"), {}
    items = [item for item in request.session.items if item.module is request.module]
    selected = {item.callspec.params["name"] for item in items}
    for name in OPTIONS if os.environ.get("DSA_TEST_SLOW") else QUICK:
        if name not in selected:
            continue
        options = ENGINE | OPTIONS[name]
        model = options.pop("model", "small")
        saved, config = folder / f"{name}-model", MODELS[model] | {"dtype": torch.float32}
        if model.startswith("kimi"):
            kimi.save(saved, **config)
        else:
            glm_next.save(saved, for_stock=False, **config)
        if name.endswith("mtp"):
            glm_next.Draft(**MODELS[model]).add_to(saved)
        runs[name] = jobs.Job(
            folder / name,
            family=model,
            phases=options.pop("phases", ["fresh"]),
            environment=options.pop("environment", {}) | latent.TRACED,
            prompts=options.pop("prompts", PROMPTS),
            new_tokens=options.pop("new_tokens", 9),
            options=options | {"model": saved},
        )
    process = jobs.launch(list(runs.values()), 1800, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


def replayed(job, *phases, prompts=slice(None)):
    """The last phase's largest error, and the rows and selections that rounding does not allow."""
    family, errors = job.settings["family"], []
    module, replay = (kimi, replay_latent) if "kimi" in family else (glm_next, replay_pooled)
    model = module.Text(**MODELS[family])
    parts = ("decode",) if phases[-1] == "cached" else ("prompt", "decode")
    results = zip(job.settings["prompts"][prompts], job.result(phases[-1]), strict=True)
    trace = latent.trace_of(job, *phases)
    with replay.replaying(model, trace, latent.has_fp8_cache(job)) as wrong:
        for prompt, result in results:
            assert len(result["tokens"]) == job.settings["new_tokens"]
            expected = oracle.expected(model, prompt, result["tokens"])
            errors.append(latent.largest_error(result, expected, parts))
    print(f"{job.folder.name}, {phases[-1]}: errors {errors}, {len(wrong)} wrong")
    return float(torch.tensor(errors).max()), wrong


@each(*RUNS)
def test_every_token_selection_and_fp8_row_matches_transformers(runs, name):
    error, wrong = replayed(runs[name], "fresh")
    assert not wrong
    assert error < latent.TOLERANCE
    assert "DSA took over the indexer (16 heads) and sparse attention" in runs[name].log
    assert ("ran a KDA prefill of ours" in runs[name].log) != (name == "kimi_sm100")


@each("cached", "kimi_cached")
def test_a_prefix_cache_hit_starts_from_a_state_kept_within_a_step(runs, name):
    assert [result["cached_tokens"] for result in runs[name].result("cached")] == [384, 384]
    assert "ran a checkpoint" in runs[name].log
    error, wrong = replayed(runs[name], "fresh", "cached")
    assert not wrong
    assert error < latent.TOLERANCE


@each("faults", "kimi_faults")
def test_selecting_the_lowest_scores_is_noticed(runs, name):
    error, wrong = replayed(runs[name], "wrong")
    assert "selections" in wrong
    assert error > 100 * latent.TOLERANCE


@SLOW
@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, x) for name in RUNS for x in RUNS[name].get("phases", ()) if hasattr(faults, x)],
)
def test_a_small_fault_is_noticed(runs, name, fault):
    error, wrong = replayed(runs[name], fault, prompts=slice(1, 2))
    assert error > latent.TOLERANCE
    if culprit := {"one_key": "selections", "one_code": "rows"}.get(fault):
        assert wrong[0] == culprit


@each("mtp", "sharing_mtp")
def test_drafts_match_transformers(runs, name):
    job, model, draft = runs[name], glm_next.Text(**SMALL), glm_next.Draft(**SMALL)
    count = job.settings["options"]["speculative_config"]["num_speculative_tokens"]
    both, is_sharing = torch.nn.ModuleList([model, draft.model]), name == "sharing_mtp"
    with replay_pooled.replaying(both, latent.trace_of(job, "fresh")) as wrong:
        regrets = [
            oracle.draft_regrets(model, draft, prompt, result["tokens"], 2, is_sharing, count)
            for prompt, result in zip(PROMPTS, job.result("fresh"), strict=True)
        ]
    # A second draft that shares the first one's selection has none of its own to replay.
    assert len(wrong) <= (2 * len(PROMPTS) if is_sharing else 0)
    assert not torch.cat(regrets).any(), regrets


@SLOW
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("dense", "dense prefill"),
        ("kimi_dense", "dense prefill"),
        ("faults", "step that vLLM would fuse, with 1 tokens"),
        ("mtp", "step that vLLM would fuse, with 4 tokens"),
        ("token_sharded", "token-sharded step"),
        ("kimi_token_sharded", "token-sharded step"),
        ("kimi_faults", "FlashKDA on sequences of up to 1 tokens"),
    ],
)
def test_the_runs_take_the_paths_they_are_meant_to(runs, name, path):
    runs[name].result("fresh")
    assert f"ran a {path}" in runs[name].log


@each(*REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    assert REFUSED[name][1] in runs[name].failure()

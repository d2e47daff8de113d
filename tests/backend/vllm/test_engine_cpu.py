"""The real engine, with its CUDA model classes, on one and two CPU ranks, against transformers."""

import importlib.util

import pytest
import torch

from dsa_backend.offline.small_model import build_model, save_checkpoint
from tests.backend.vllm import jobs, oracle, plugin
from tests.backend.vllm.checkpoints import Draft, random_tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SMALL = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 128, "index_n_heads": 16}
SMALL |= {"num_attention_heads": 4, "max_position_embeddings": 512}
MODELS = {
    "v32": ("deepseek_v32", SMALL | {"index_topk": 136}),
    "glm": ("glm_moe_dsa", SMALL | {"index_topk": 16, "num_hidden_layers": 2}),
}
ENGINE = {
    "attention_backend": "DSA",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": jobs.NO_WARM_UP,
    "kv_cache_memory_bytes": 32 << 20,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
}
ACCEPT_ALL = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [1.0, 1.0]}
ACCEPT_SOME = ACCEPT_ALL | {"synthetic_acceptance_rates": [0.8, 0.5]}
MTP = {"method": "mtp", "num_speculative_tokens": 2, **ACCEPT_ALL}
# Only from the third draft on do an eager engine's rows come from updating its metadata in place.
LONG_MTP = MTP | {"num_speculative_tokens": 3, "synthetic_acceptance_rates": [1.0] * 3}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, **ACCEPT_SOME}
TWO_RANKS = {"tensor_parallel_size": 2}
CONTEXT_PARALLEL = TWO_RANKS | {"decode_context_parallel_size": 2}

# Steps of 48 tokens split the last prompt twice, beside decodes. It crosses a page boundary.
GLM_PROMPTS = random_tokens((14, 22, 70), seed=0)
# The second prompt goes dense beside a short one. So does the last one's start, beside decodes.
V32_PROMPTS = random_tokens((5, 131, 180), seed=1)
V32 = {"model": "v32", "prompts": V32_PROMPTS, "max_num_batched_tokens": 136}
RUNS = {
    "v32": V32 | {"phases": ["fresh", "cached"]},
    "v32_mtp": V32 | {"speculative_config": MTP, "prompts": V32_PROMPTS[1:2]},
    "glm": {"phases": ["fresh", "wrong"]},
    "fp8_spawned": {
        "kv_cache_dtype": "fp8",
        "environment": {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        },
    },
    "ngram": {"speculative_config": NGRAM},
    "mtp": {"speculative_config": LONG_MTP},
    "token_sharded": TWO_RANKS | {"attention_config": {"sparse_mla_shard_q_min_tokens": 20}},
    "pipeline": {"pipeline_parallel_size": 2},
    "context": CONTEXT_PARALLEL | {"dcp_comm_backend": "ag_rs"},
    "context_mtp": CONTEXT_PARALLEL
    | {"speculative_config": LONG_MTP, "cp_kv_cache_interleave_size": 4},
}
REFUSED = {
    "model": (
        {"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}},
        "does not support the model DeepseekV3ForCausalLM",
    ),
    "geometry": (
        {"hf_overrides": {"index_topk": 4096, "index_head_dim": 64}},
        "index_head_dim=64 (only 128); a model with index_topk=4096 (at most 2048)",
    ),
    "dtype": ({"dtype": "float16"}, "does not support --dtype float16"),
    "cache": ({"kv_cache_dtype": "fp8_e5m2"}, "does not support --kv-cache-dtype fp8_e5m2"),
    "per_kind": (
        {
            "attention_backend": None,
            "attention_config": {
                "backend_per_kind": {"mla_attention": "dsa"},
                "indexer_kv_dtype": "mxfp4",
            },
        },
        "does not support indexer_kv_dtype mxfp4",
    ),
    "prefill_context": (
        {"prefill_context_parallel_size": 2},
        "does not support --prefill-context-parallel-size",
    ),
    "context_pipeline": (
        CONTEXT_PARALLEL | {"pipeline_parallel_size": 2},
        "together with --pipeline-parallel-size",
    ),
    "release": ({"patches": {"vllm.__version__": "0.36.1"}}, "needs vLLM 0.35, but 0.36.1"),
    "internals": (
        {"patches": {"vllm.models.deepseek_v32.attention.sparse_attn_indexer": None}},
        "lacks vllm.models.deepseek_v32.attention.sparse_attn_indexer",
    ),
}
OPTIONS = RUNS | {name: options for name, (options, _) in REFUSED.items()}


@pytest.fixture(scope="module")
def models():
    return {
        name: build_model(family, dtype=torch.float32, **config)
        for name, (family, config) in MODELS.items()
    }


@pytest.fixture(scope="module")
def drafts():
    return {name: Draft(family, **config) for name, (family, config) in MODELS.items()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, drafts):
    folder = tmp_path_factory.mktemp("engines")
    for name, (family, config) in MODELS.items():
        save_checkpoint(folder / "models" / name, family, dtype=torch.float32, **config)
        drafts[name].add_to(folder / "models" / name, index_share_for_mtp_iteration=name == "v32")

    runs = {}
    for name in _selected_runs(request):
        options = ENGINE | OPTIONS[name]
        model = options.pop("model", "glm")
        runs[name] = jobs.Job(
            folder / name,
            family=model,
            phases=options.pop("phases", ["fresh"]),
            environment=options.pop("environment", {}),
            patches=options.pop("patches", {}),
            prompts=options.pop("prompts", GLM_PROMPTS),
            options=options | {"model": folder / "models" / model},
            new_tokens=8,
        )
    process = jobs.launch(list(runs.values()), 1200, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


def _selected_runs(request):
    """Start only the engines that the selected tests look at."""
    selected = set()
    for item in request.session.items:
        if item.module is request.module:
            parameters = item.callspec.params
            selected |= {parameters["name"], parameters.get("other")}
    return [name for name in OPTIONS if name in selected]


def agrees(actual, expected, tolerance=1e-3):
    """Most tokens must agree closely: FP8 rounding may tip a near-tie in a few selections."""
    errors = (actual - expected).abs().reshape(len(expected), -1).amax(dim=1)
    return bool(errors.isfinite().all() and (errors < tolerance).float().mean() >= 0.7)


def disagreements(job, phase, models, tolerance=1e-3, fp8_latents=False):
    model, found = models[job.settings["family"]], []
    for prompt, result in zip(job.settings["prompts"], job.result(phase), strict=True):
        assert len(result["tokens"]) == job.settings["new_tokens"]
        with oracle.rounded_like_the_caches(model, fp8_latents):
            expected = oracle.expected(model, prompt, result["tokens"])
        for part in ("decode",) if phase == "cached" else ("prompt", "decode"):
            errors = (result[part] - expected[part]).abs()
            print(f"{part} of {len(prompt)}: median {errors.median():.1e}, max {errors.max():.1e}")
            if not agrees(result[part], expected[part], tolerance):
                found.append((len(prompt), part))
    return found


@pytest.mark.parametrize("name", [name for name in RUNS if name != "fp8_spawned"])
def test_matches_transformers(runs, models, name):
    assert not disagreements(runs[name], "fresh", models)
    assert "DSA took over the indexer (16 heads) and sparse attention" in runs[name].log


@pytest.mark.parametrize("name", ["fp8_spawned"])
def test_fp8_pages_in_a_spawned_engine(runs, models, name):
    assert not disagreements(runs[name], "fresh", models, tolerance=1e-2, fp8_latents=True)
    assert disagreements(runs[name], "fresh", models, tolerance=1e-2), "nothing was quantised"


@pytest.mark.parametrize("name", ["v32"])
def test_prefix_cache_hits_match_transformers(runs, models, name):
    assert [result["cached_tokens"] for result in runs[name].result("cached")] == [0, 128, 128]
    assert not disagreements(runs[name], "cached", models)


@pytest.mark.parametrize("name", ["glm"])
def test_a_wrong_selection_is_noticed(runs, models, name):
    assert {(70, "prompt"), (70, "decode")} <= set(disagreements(runs[name], "wrong", models))


@pytest.mark.parametrize("name", ["mtp", "v32_mtp", "context_mtp"])
def test_drafts_match_transformers(runs, models, drafts, name):
    family, prompts = runs[name].settings["family"], runs[name].settings["prompts"]
    model, draft = models[family], drafts[family]
    count = runs[name].settings["options"]["speculative_config"]["num_speculative_tokens"]
    with oracle.rounded_like_the_caches(model), oracle.rounded_like_the_caches(draft):
        regrets = [
            oracle.draft_regrets(model, draft, prompt, result["tokens"], 2, family == "v32", count)
            for prompt, result in zip(prompts, runs[name].result("fresh"), strict=True)
        ]
    assert not torch.cat(regrets).any(), regrets


@pytest.mark.parametrize(
    ("name", "other"),
    [("token_sharded", "glm"), ("pipeline", "glm"), ("context", "glm"), ("context_mtp", "mtp")],
)
def test_two_ranks_match_one(runs, name, other):
    for two, one in zip(runs[name].result("fresh"), runs[other].result("fresh"), strict=True):
        assert two["tokens"] == one["tokens"]
        assert agrees(two["prompt"], one["prompt"])
        assert agrees(two["decode"], one["decode"])


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("token_sharded", "token-sharded step"),
        ("v32", "dense prefill"),
        ("v32_mtp", "dense prefill"),
    ],
)
def test_the_runs_take_the_paths_they_are_meant_to(runs, name, path):
    runs[name].result("fresh")
    assert f"ran a {path}" in runs[name].log


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    assert REFUSED[name][1] in runs[name].failure()

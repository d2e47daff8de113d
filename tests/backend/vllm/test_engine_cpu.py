"""The real engine, with its CUDA model classes, on one and two CPU ranks, against transformers."""

import importlib.util
import re
import shutil

import pytest
import torch

from tests.backend.models import tiny
from tests.backend.vllm import jobs, oracle, plugin, recorded, replay_latent
from tests.backend.vllm.checkpoints import (
    build_model,
    draft_for,
    quantise_weights,
    random_tokens,
    save_checkpoint,
)

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SMALL = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 128, "index_n_heads": 16}
SMALL |= {"num_attention_heads": 4, "max_position_embeddings": 512}
SMALL_V4 = SMALL | {"num_attention_heads": 16, "o_lora_rank": 64, "moe_intermediate_size": 32}
del SMALL_V4["intermediate_size"]
MODELS = {
    "v32": ("deepseek_v32", SMALL | {"index_topk": 136}),
    "glm": ("glm_moe_dsa", SMALL | {"index_topk": 16, "num_hidden_layers": 2}),
    "v4": ("deepseek_v4", SMALL_V4 | {"index_topk": 8, "sliding_window": 16}),
    "hunyuan": ("hy_v4", SMALL | {"index_topk": 16}),
    "mistral": ("mistral_large4", SMALL | {"index_topk": 16}),
}
DRAFTED = ("v32", "glm", "v4")
TOLERANCE = 2e-4
# The runs that go on with some of `faults`. V4's pages are FP8 too.
FAULTS = {"glm": ["one_key", "one_token", "scale"], "fp8": ["one_code"]}
FAULTS["v4"] = FAULTS["glm"] + FAULTS["fp8"]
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
DENSE_DRAFT = {"method": "draft_model", "num_speculative_tokens": 2, **ACCEPT_ALL}
DENSE_DRAFT["attention_backend"] = "TRITON_ATTN"
SHARING_MTP = {"speculative_config": MTP | {"index_share_for_mtp_iteration": True}}
PIECEWISE = {"environment": {"DSA_TEST_PIECEWISE": "1"}}
# vLLM's own part, which replaces PyTorch's operators, needs a GPU.
INVARIANT = {"environment": {"VLLM_BATCH_INVARIANT": "1"}}
INVARIANT["patches"] = {
    "vllm.model_executor.determinism.batch_invariant._batch_invariant_MODE": True
}
TRACED = {"DSA_TEST_TRACE_LATENT": "1"}
TWO_RANKS = {"tensor_parallel_size": 2}
CONTEXT_PARALLEL = TWO_RANKS | {"decode_context_parallel_size": 2}

# Steps of 48 tokens split the last prompt twice, beside decodes. It crosses a page boundary.
GLM_PROMPTS = random_tokens((14, 22, 70), seed=0)
DRAFT_PROMPTS = random_tokens((4, 36), seed=3)
# The second prompt goes dense beside a short one. So does the last one's start, beside decodes.
V32_PROMPTS = random_tokens((5, 131, 180), seed=1)
V32 = {"model": "v32", "prompts": V32_PROMPTS, "max_num_batched_tokens": 136}
# The last prompt fills a page of each compressed cache, and a decode adds its third key at ratio
# 128. vLLM selects all keys itself in the first step, and the second prompt outgrows top-k later.
V4 = {"model": "v4", "prompts": random_tokens((5, 30, 380), seed=2), "max_model_len": 512}
V4 |= {"max_num_batched_tokens": 35, "kv_cache_memory_bytes": 64 << 20}
FP8 = {"kv_cache_dtype": "fp8"}
SHORT = {"prompts": GLM_PROMPTS[::2]}
HUNYUAN = SHORT | {"model": "hunyuan"}
MISTRAL = SHORT | {"model": "mistral", "skip_tokenizer_init": True}
TOKEN_SHARDED = TWO_RANKS | {"attention_config": {"sparse_mla_shard_q_min_tokens": 20}}


def pretending(capability, **environment):
    return {"environment": {"DSA_TEST_CAPABILITY": str(capability)} | environment}


RUNS = {
    "v32": V32 | {"phases": ["fresh", "cached"]},
    "v32_mtp": V32 | PIECEWISE | {"speculative_config": MTP, "prompts": V32_PROMPTS[1:2]},
    "glm": {"phases": ["fresh", "wrong", *FAULTS["glm"]]},
    "fp8": FP8 | {"phases": ["fresh", *FAULTS["fp8"]]},
    "fp8_sm80_spawned": FP8
    | pretending(80, VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="spawn"),
    "sm100": SHORT | pretending(100),
    "ngram": {"speculative_config": NGRAM, "block_size": 64, "phases": ["fresh", "interrupted"]},
    "mtp": {"speculative_config": LONG_MTP},
    # The second stage begins with the layer that shares the first one's selection.
    "pipeline": TOKEN_SHARDED | {"pipeline_parallel_size": 2},
    "token_sharded_mtp": TOKEN_SHARDED | SHARING_MTP | {"prompts": DRAFT_PROMPTS[1:]},
    # With a separate draft model, vLLM counts the first prompt's four tokens as a decode.
    "token_sharded_draft": TOKEN_SHARDED
    | {"speculative_config": DENSE_DRAFT, "prompts": DRAFT_PROMPTS},
    "context": CONTEXT_PARALLEL | {"dcp_comm_backend": "ag_rs"},
    "context_mtp": CONTEXT_PARALLEL
    | {"speculative_config": LONG_MTP, "cp_kv_cache_interleave_size": 4},
    "v4": V4 | {"phases": ["fresh", "cached", *FAULTS["v4"]]},
    "v4_mtp": V4 | SHORT | {"speculative_config": LONG_MTP, "phases": ["fresh", "wrong"]},
    "v4_sm100": V4 | SHORT | TWO_RANKS | pretending(100),
    "hunyuan": HUNYUAN | {"phases": ["fresh", "wrong", "without_sinks", "plugged_in"]},
    "hunyuan_token_sharded": HUNYUAN | TOKEN_SHARDED | FP8,
    "mistral": MISTRAL | {"phases": ["fresh", "wrong"]},
    "mistral_sm80": MISTRAL | {"prompts": GLM_PROMPTS[1:2]} | pretending(80),
    "mistral_sm100": MISTRAL | TWO_RANKS | FP8 | pretending(100),
}
RUNS["invariant_pipeline"] = V32 | INVARIANT | {"pipeline_parallel_size": 2}
RUNS["invariant_pipeline"]["prompts"] = V32_PROMPTS[1:2]
RECORDED = ["ngram", "v32_mtp", "fp8_sm80_spawned", "v4_mtp", "hunyuan_token_sharded"]
RECORDED += ["mistral_sm100", "invariant_pipeline"]
RUNS |= {name: RUNS[name] | recorded.RECORDING for name in RECORDED}
REFUSED = {
    "model": (
        {"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}},
        "does not support the model DeepseekV3ForCausalLM",
    ),
    "geometry": (
        {"hf_overrides": {"index_topk": 4096, "index_head_dim": 64}},
        "index_head_dim=64 (only 128); GLM-5 with index_topk=4096 (at most 2048)",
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
        CONTEXT_PARALLEL | {"pipeline_parallel_size": 2} | recorded.RECORDING,
        "above 1 with --pipeline-parallel-size above 1 (stages pass on one rank's shared indices); "
        "dsa_selections with --decode-context-parallel-size",
    ),
    "gpu": (pretending(75), "does not support SM75 GPUs"),
    "v4_gpu": (V4 | pretending(89), "does not support DeepSeek-V4 on SM89"),
    "v4_options": (
        V4
        | CONTEXT_PARALLEL
        | {"kv_cache_dtype": "bfloat16", "hf_overrides": {"num_attention_heads": 24}},
        "DeepSeek-V4 with --decode-context-parallel-size above 1; DeepSeek-V4 with 12 heads a rank "
        "(only 8, 16, 32, 64, 128); --kv-cache-dtype bfloat16 (only auto, fp8,",
    ),
    "v4_internals": (
        V4 | {"patches": {"vllm.models.deepseek_v4.nvidia.model._select_dsv4_attn_cls": None}},
        "lacks vllm.models.deepseek_v4.nvidia.model._select_dsv4_attn_cls",
    ),
    "hunyuan_context": (HUNYUAN | CONTEXT_PARALLEL, "Hunyuan with --decode-context"),
    "v4_invariant": (V4 | INVARIANT, "does not support DeepSeek-V4 with VLLM_BATCH_INVARIANT=1"),
    "release": ({"patches": {"vllm.__version__": "0.37.1"}}, "vLLM 0.35 or 0.36, but 0.37.1"),
    "internals": (
        {"patches": {"vllm.models.deepseek_v32.attention.sp_all_gather": None}},
        "lacks vllm.models.deepseek_v32.attention.sp_all_gather",
    ),
}
# transformers has no such rounding, so this run is compared with itself.
BLOCK_FP8 = FP8 | {"model": "glm_fp8", "prompts": random_tokens((3, 14), seed=4)}
BLOCK_FP8["phases"] = ["fresh", "unfused", "reloaded", "connected"]
OPTIONS = RUNS | {"block_fp8": BLOCK_FP8}
OPTIONS |= {name: options for name, (options, _) in REFUSED.items()}


@pytest.fixture(scope="module")
def models():
    return {
        name: build_model(family, dtype=torch.float32, **config)
        for name, (family, config) in MODELS.items()
    }


@pytest.fixture(scope="module")
def drafts():
    return {name: draft_for(MODELS[name][0], **MODELS[name][1]) for name in DRAFTED}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, drafts):
    folder = tmp_path_factory.mktemp("engines")
    for name, (family, config) in MODELS.items():
        save_checkpoint(folder / "models" / name, family, False, dtype=torch.float32, **config)
    for name, draft in drafts.items():
        draft.add_to(folder / "models" / name, index_share_for_mtp_iteration=name == "v32")
    quantise_weights(shutil.copytree(folder / "models" / "glm", folder / "models" / "glm_fp8"))

    runs = {}
    for name in _selected_runs(request):
        options = ENGINE | OPTIONS[name]
        model = options.pop("model", "glm")
        if options.get("speculative_config") is DENSE_DRAFT:
            draft = tiny.save_dense(folder / "dense", "qwen3", num_hidden_layers=1, head_dim=64)
            options["speculative_config"] = DENSE_DRAFT | {"model": draft}
        runs[name] = jobs.Job(
            folder / name,
            family=model,
            phases=options.pop("phases", ["fresh"]),
            environment=options.pop("environment", {}) | (TRACED if name in RUNS else {}),
            patches=options.pop("patches", {}),
            prompts=options.pop("prompts", GLM_PROMPTS),
            options=options | {"model": folder / "models" / model},
            new_tokens=8,
        )
    process = jobs.launch(list(runs.values()), 1800, plugin.environment(folder / "plugin"))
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


def trace_of(job, *phases):
    job.result(phases[-1])
    return replay_latent.read_trace(*(job.folder / f"{phase}.trace" for phase in phases))


def has_fp8_cache(job):
    return job.settings["options"].get("kv_cache_dtype") == "fp8"


def largest_error(actual, expected, parts=("prompt", "decode")):
    """Over every prompt token, and the whole vocabulary at every new token."""
    return float(torch.cat([(actual[x] - expected[x]).flatten() for x in parts]).abs().max())


def replayed(job, models, *phases, prompts=slice(None)):
    """The last phase's largest error, and the rows and selections that rounding does not allow."""
    model, errors = models[job.settings["family"]], []
    parts = ("decode",) if phases[-1] == "cached" else ("prompt", "decode")
    results = zip(job.settings["prompts"][prompts], job.result(phases[-1]), strict=True)
    with replay_latent.replaying(model, trace_of(job, *phases), has_fp8_cache(job)) as wrong:
        for prompt, result in results:
            assert len(result["tokens"]) == job.settings["new_tokens"]
            expected = oracle.expected(model, prompt, result["tokens"])
            errors.append(largest_error(result, expected, parts))
    print(f"{job.folder.name}, {phases[-1]}: errors {errors}, {len(wrong)} wrong")
    return float(torch.tensor(errors).max()), wrong


@pytest.mark.parametrize("name", RUNS)
def test_every_token_selection_and_fp8_row_matches_transformers(runs, models, name):
    error, wrong = replayed(runs[name], models, "fresh")
    assert not wrong
    assert error < TOLERANCE
    assert "DSA took over the indexer (16 heads) and sparse attention" in runs[name].log
    assert "ran a stock query kernel" not in runs[name].log


@pytest.mark.parametrize(("name", "hits"), [("v32", [0, 128, 128]), ("v4", [0, 0, 256])])
def test_prefix_cache_hits_match_transformers(runs, models, name, hits):
    assert [result["cached_tokens"] for result in runs[name].result("cached")] == hits
    error, wrong = replayed(runs[name], models, "fresh", "cached")
    assert not wrong
    assert error < TOLERANCE


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_selections_are_those_that_were_attended_to(runs, models, name):
    job, model = runs[name], models[runs[name].settings["family"]]
    with replay_latent.replaying(model, trace_of(job, "fresh"), has_fp8_cache(job)):
        for prompt, result in zip(job.settings["prompts"], job.result("fresh"), strict=True):
            assert result["selections"]["token_ids"].tolist() == prompt + result["tokens"][:-1]
            assert recorded.wrong_tokens(model, result["selections"]) == []


@pytest.mark.parametrize("name", ["ngram"])
def test_selections_are_whole_after_caching_and_preemption_or_else_an_error(runs, models, name):
    result = runs[name].result("interrupted")
    cached, first, second = (sample["token_ids"].tolist() for sample in result["samples"])
    assert first != second and len(first) == len(second) == 22 + 11 and len(cached) == 70
    with replay_latent.replaying(models["glm"], trace_of(runs[name], "interrupted")):
        assert not any(recorded.wrong_tokens(models["glm"], one) for one in result["samples"])
    assert [error.split(": ")[1] for error in result["errors"]] == [
        "48 tokens between 16 and 63 have none",
        *["it did not ask for them, or they were taken before"] * 2,
    ]


@pytest.mark.parametrize("name", ["glm", "v4_mtp", "hunyuan", "mistral"])
def test_selecting_the_lowest_scores_is_noticed(runs, models, name):
    error, wrong = replayed(runs[name], models, "wrong")
    assert "selections" in wrong
    assert error > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["hunyuan"])
def test_a_missing_sink_is_noticed(runs, models, name):
    assert replayed(runs[name], models, "without_sinks")[0] > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["hunyuan"])
def test_an_engine_on_another_backend_keeps_vllms_pluggable_layer(runs, name):
    assert runs[name].result("plugged_in") == ("dsa_backend.vllm.indexer", True, 16)


@pytest.mark.parametrize(("name", "fault"), [(name, x) for name in FAULTS for x in FAULTS[name]])
def test_a_small_fault_is_noticed(runs, models, name, fault):
    error, wrong = replayed(runs[name], models, fault, prompts=slice(1, 2))
    assert error > TOLERANCE
    if culprit := {"one_key": "selections", "one_code": "rows"}.get(fault):
        assert wrong[0] == culprit


@pytest.mark.parametrize("name", ["mtp", "v32_mtp", "context_mtp", "token_sharded_mtp", "v4_mtp"])
def test_drafts_match_transformers(runs, models, drafts, name):
    family, prompts = runs[name].settings["family"], runs[name].settings["prompts"]
    model, draft = models[family], drafts[family]
    speculation = runs[name].settings["options"]["speculative_config"]
    count = speculation["num_speculative_tokens"]
    is_sharing = speculation.get("index_share_for_mtp_iteration", family == "v32")
    both = torch.nn.ModuleList([model, draft.model])
    with replay_latent.replaying(both, trace_of(runs[name], "fresh")) as wrong:
        regrets = [
            oracle.draft_regrets(model, draft, prompt, result["tokens"], 2, is_sharing, count)
            for prompt, result in zip(prompts, runs[name].result("fresh"), strict=True)
        ]
    # A second draft that shares the first one's selection has none of its own to replay.
    assert len(wrong) <= (2 * len(prompts) if is_sharing else 0)
    assert not torch.cat(regrets).any(), regrets


@pytest.mark.parametrize(
    ("name", "other"),
    [("pipeline", "glm"), ("context", "glm"), ("context_mtp", "mtp")],
)
def test_two_ranks_match_one(runs, name, other):
    for two, one in zip(runs[name].result("fresh"), runs[other].result("fresh"), strict=True):
        assert two["tokens"] == one["tokens"]
        assert largest_error(two, one) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("pipeline", "token-sharded step"),
        ("token_sharded_mtp", "token-sharded step"),
        ("token_sharded_draft", "token-sharded step"),
        ("hunyuan_token_sharded", "token-sharded step"),
        ("fp8_sm80_spawned", "write_latent of ours"),
        ("mistral_sm80", "prepare_queries of ours"),
        *((name, "fused step") for name in ("v32", "glm", "fp8", "ngram", "mtp", "block_fp8")),
        *((name, "fused step") for name in ("pipeline", "token_sharded_mtp")),
        ("v32", "dense prefill"),
        ("v32_mtp", "dense prefill"),
    ],
)
def test_the_runs_take_the_paths_they_are_meant_to(runs, name, path):
    runs[name].result("fresh")
    assert f"ran a {path}" in runs[name].log


@pytest.mark.parametrize("name", ["fp8_sm80_spawned", "sm100", "context", "v32_mtp"])
def test_other_cards_context_parallelism_and_piecewise_graphs_decode_unfused(runs, name):
    runs[name].result("fresh")
    assert "ran a fused step" not in runs[name].log


@pytest.mark.parametrize("name", ["invariant_pipeline"])
def test_batch_invariance_leaves_one_path_for_every_step(runs, name):
    runs[name].result("fresh")
    paths = set(re.findall(r"ran a (.*)", runs[name].log))
    assert paths == {"batch-invariant attention"}


@pytest.mark.parametrize("name", ["block_fp8"])
def test_block_fp8_weights_give_what_vllms_projections_do_also_after_a_reload(runs, name):
    fused, unfused = runs[name].result("fresh"), runs[name].result("unfused")
    moved, reloaded = runs[name].result("reloaded")
    for first, second, third in zip(fused, unfused, reloaded, strict=True):
        assert largest_error(first, second) < TOLERANCE
        assert largest_error(first, third) == 0
    assert not moved
    phases = runs[name].log.split(" ended after ")[:3]
    assert ["ran a fused step" in log for log in phases] == [True, False, True]


@pytest.mark.parametrize("name", ["block_fp8"])
def test_a_kv_connector_loads_and_saves_each_layer_fused_or_not(runs, name):
    layers = [f"model.layers.{number}.self_attn.attn" for number in range(2)]
    step = [(hook, layer) for layer in layers for hook in ("wait_for_layer_load", "save_kv_layer")]
    assert runs[name].result("connected") == 2 * step


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    assert REFUSED[name][1] in runs[name].failure()

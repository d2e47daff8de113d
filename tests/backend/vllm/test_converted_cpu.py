"""Converted models in the real engine on a CPU, against transformers, token by token."""

import importlib.util

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend import finetune
from tests.backend.models import tiny
from tests.backend.vllm import jobs, plugin, recorded, replay
from tests.backend.vllm.checkpoints import random_tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

TOP_K, NEW_TOKENS, TOLERANCE = 24, 6, 2e-4
# The first step fits within top-k, and the first prompt stays there. The second outgrows it while
# it decodes. Steps of 30 tokens cut the last, beside decodes, and it crosses a page boundary.
PROMPTS = random_tokens((9, 21, 75), seed=0)
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": jobs.NO_WARM_UP,
    "kv_cache_memory_bytes": 16 << 20,
    "block_size": 64,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 30,
}
FLAG = {"attention_backend": "DSA"}
DRAFT = {"method": "draft_model", "num_speculative_tokens": 2}
DRAFT |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.5]}
TRACED = {
    "custom_ops": ["none"],
    "mode": 3,
    "backend": "eager",
    "cudagraph_mode": "NONE",
    "compile_sizes": [],
}
RUNS = {
    "llama": FLAG | {"phases": ["fresh", "cached", "wrong"]},
    "mistral": {"kv_cache_dtype": "fp8", "environment": {"DSA_TEST_SIDE_STREAM": "1"}},
    "qwen2": FLAG | {"tensor_parallel_size": 2, "block_size": 128},
    "qwen3": FLAG | {"speculative_config": DRAFT, "max_num_batched_tokens": 34},
    "qwen3_moe": {
        "enforce_eager": False,
        "compilation_config": TRACED,
        "environment": {"TORCH_COMPILE_DISABLE": "0", "VLLM_DISABLE_COMPILE_CACHE": "1"},
        "patches": {"torch._dynamo.config.disable": False},
    },
}
RECORDED = ["qwen3", "qwen3_moe"]
RUNS |= {name: RUNS[name] | recorded.RECORDING for name in RECORDED}
REFUSED = {
    "options": (
        {
            "block_size": 16,
            "dtype": "float16",
            "kv_offloading_size": 1,
            "pipeline_parallel_size": 3,
        },
        ["--block-size 16", "--dtype float16", "a KV connector", "stage that begins with layer 1"],
    ),
    "draft": ({"speculative_config": DRAFT}, ["a converted model as the draft model"]),
}
OPTIONS = RUNS | {name: options for name, (options, _) in REFUSED.items()}


def save_with_merged_lora(folder):
    peft = pytest.importorskip("peft")
    source = tiny.save_converted(f"{folder}-base", folder.name, top_k=TOP_K, dtype=torch.float32)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "proj"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        peft.get_peft_model(load(source), lora).merge_and_unload().save_pretrained(folder)
    tiny.build_tokenizer().save_pretrained(folder)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("converted"), {}
    items = [item for item in request.session.items if item.module is request.module]
    for name in filter({item.callspec.params["name"] for item in items}.__contains__, OPTIONS):
        options, model = ENGINE | OPTIONS[name], folder / "models" / name
        if name == "mistral":
            save_with_merged_lora(model)
        else:
            family = name if name in RUNS else "llama"
            tiny.save_converted(model, family, top_k=TOP_K, dtype=torch.float32)
        if "speculative_config" in options:
            draft = model
            if name in RUNS:
                draft = tiny.save_dense(folder / "small", "qwen3", num_hidden_layers=1, head_dim=64)
            options["speculative_config"] = DRAFT | {"model": draft}
        runs[name] = jobs.Job(
            folder / name,
            phases=options.pop("phases", ["fresh"]),
            environment=options.pop("environment", {}) | {"VLLM_CACHE_ROOT": str(folder / "cache")},
            patches=options.pop("patches", {}),
            prompts=PROMPTS,
            options=options | {"model": model},
            new_tokens=NEW_TOKENS,
        )
    process = jobs.launch(list(runs.values()), 900, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


@torch.no_grad()
def largest_error(model, prompt, result, **options):
    """Over every prompt token that was scored, and the whole vocabulary at every new token."""
    assert len(result["tokens"]) == NEW_TOKENS
    ids = torch.tensor([prompt + result["tokens"][:-1]])
    logprobs = model(ids, **options).logits[0].log_softmax(1)
    errors = [(result["decode"] - logprobs[len(prompt) - 1 :]).flatten()]
    if not result["cached_tokens"] and len(result["prompt"]):
        errors.append(result["prompt"] - logprobs[range(len(prompt) - 1), prompt[1:]])
    return float(torch.cat(errors).abs().max())


def replayed(job, *phases):
    """The last phase's largest error for each prompt, and the selections that were wrong."""
    results, options = job.result(phases[-1]), job.settings["options"]
    model = load(options["model"])
    trace = replay.read_trace(*(job.folder / f"{phase}.trace" for phase in phases))
    with replay.replaying(trace, options.get("kv_cache_dtype") == "fp8") as wrong:
        errors = [largest_error(model, *pair) for pair in zip(PROMPTS, results, strict=True)]
    return errors, wrong


@pytest.mark.parametrize("name", RUNS)
def test_every_token_and_selection_matches_transformers(runs, name):
    errors, wrong = replayed(runs[name], "fresh")
    assert not wrong
    assert errors == pytest.approx([0] * 3, abs=TOLERANCE)
    assert [len(result["prompt"]) for result in runs[name].result("fresh")] == [8, 20, 74]
    assert "DSA took over the indexer (8 heads)" in runs[name].log


@pytest.mark.parametrize("name", ["llama"])
def test_prefix_cache_hits_match_transformers(runs, name):
    assert [result["cached_tokens"] for result in runs[name].result("cached")] == [0, 0, 64]
    errors, wrong = replayed(runs[name], "fresh", "cached")
    assert not wrong
    assert errors == pytest.approx([0] * 3, abs=TOLERANCE)


@pytest.mark.parametrize("name", RECORDED)
def test_training_with_the_recorded_selections_gives_the_engines_results(runs, name):
    results, model = runs[name].result("fresh"), load(runs[name].settings["options"]["model"])
    finetune.enable(model)
    for path, weight in model.named_parameters():
        if path.endswith("indexer.proj.weight"):
            weight.data[-8:] *= -1
    lists = [recorded.from_plain(result["selections"], TOP_K) for result in results]
    pairs = zip(PROMPTS, results, strict=True)
    assert max(largest_error(model, *pair, dsa_indices=lists) for pair in pairs) < TOLERANCE
    assert largest_error(model, PROMPTS[2], results[2]) > 0.1


@pytest.mark.parametrize("name", ["llama"])
def test_every_wrong_selection_is_noticed(runs, name):
    _, wrong = replayed(runs[name], "wrong")
    beyond_top_k = sum(max(len(prompt) + NEW_TOKENS - 1 - TOP_K, 0) for prompt in PROMPTS)
    assert len(wrong) == 3 * beyond_top_k


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_only_a_context_within_top_k_gives_the_dense_results(runs, name):
    dense = load(f"{runs[name].settings['options']['model']}-dense")
    results = runs[name].result("fresh")
    assert largest_error(dense, PROMPTS[0], results[0]) < TOLERANCE
    assert largest_error(dense, PROMPTS[2], results[2]) > 0.1


@pytest.mark.parametrize(
    ("name", "sign"),
    [("mistral", "ran a side stream"), ("qwen3_moe", "Dynamo bytecode transform")],
)
def test_the_runs_take_the_paths_they_are_meant_to(runs, name, sign):
    runs[name].result("fresh")
    assert sign in runs[name].log


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    failure = runs[name].failure()
    assert not [cause for cause in REFUSED[name][1] if cause not in failure]

"""MiniMax-M3 and Qwen4-Exp in the real engine on a CPU, against transformers, token by token.

Everything is FP32, so both select the same blocks and no selection has to be replayed.
"""

import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch

from tests.backend.vllm import blocked, jobs, oracle, plugin
from tests.backend.vllm.checkpoints import random_tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

NEW_TOKENS, TOLERANCE = 4, 2e-4
SMALL = {"hidden_size": 128, "num_attention_heads": 4}
MODELS = {
    "minimax": (blocked.MINIMAX, SMALL | {"index_topk_blocks": 2, "dense_intermediate_size": 128}),
    "qwen": (
        blocked.QWEN,
        SMALL
        | {"indexer_budget": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "hc_lowrank": 64},
    ),
}
# The first prompt stays within the budget, and the second outgrows it while it decodes. The last is
# cut into steps beside decodes, and crosses one of vLLM's pages.
PROMPTS = {
    "minimax": random_tokens((9, 254, 530), seed=0),
    "qwen": random_tokens((9, 26, 270), seed=0),
}
ENGINE = {
    "attention_backend": "DSA",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": jobs.NO_WARM_UP,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 640,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 270,
}
# Qwen's pages here are two of ours, with other layers' between them, or three.
PAGES = {"minimax": {}, "qwen": {"block_size": 256}}
CHECKED = {"environment": {"DSA_TEST_CHECK_LAYERS": "1"}}
DRAFTS = {"num_speculative_tokens": 2, "rejection_sample_method": "synthetic"}
DRAFTS |= {"synthetic_acceptance_rates": [0.8, 0.5]}
MTP = CHECKED | {"load_format": "dummy", "speculative_config": DRAFTS | {"method": "mtp"}}
WRAPPED = {"language_model_only": True}
# vLLM then chooses the pages' size itself, to hold a state of 1 MiB and a little more.
WIDE = {"linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
REAL_STATE = {"block_size": None, "config": WIDE}
ONE_DRAFT = {"num_mtp_modules": 1}
REPEATING = {"mtp_num_hidden_layers": 1, "index_share_for_mtp_iteration": True}
RUNS = {
    "minimax": {},
    "qwen": {"prompts": random_tokens((9, 26, 132), seed=0), "max_num_batched_tokens": 128},
    "minimax-again": {"phases": ["fresh", "cached", "wrong"], "block_size": 256},
    "minimax-indexer": {"environment": {"DSA_TEST_STOCK_KERNELS": "1"}},
    "minimax-ranks": {"tensor_parallel_size": 2},
    "minimax-wrapped": WRAPPED,
    "qwen-again": {"phases": ["fresh", "cached", "wrong"]},
    "qwen-heads": {"block_size": 384, "environment": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}},
    "qwen-ranks": {"tensor_parallel_size": 2},
    "qwen-wrapped": WRAPPED,
}
# In these, each layer's output is recomputed from its inputs.
CHECKED_RUNS = {
    "minimax-fp8": (CHECKED | {"kv_cache_dtype": "fp8"}, "model.layers.2.self_attn.attn"),
    "minimax-mtp": (
        MTP | WRAPPED | {"config": ONE_DRAFT},
        "model.layers.0.self_attn.attn",
    ),
    "qwen-fp8": (CHECKED | {"kv_cache_dtype": "fp8"}, "model.layers.2.self_attn.attn"),
    "qwen-state": (CHECKED | REAL_STATE, "model.layers.2.self_attn.attn"),
    "qwen-mtp": (MTP | {"config": REPEATING}, "mtp.layers.3.self_attn.attn again"),
}
REFUSED = {
    "minimax-refused": (
        {
            "block_size": 64,
            "additional_config": {"decode_backend": "latency_specialized", "dsa_selections": True},
            "config": {"index_block_size": 64},
        },
        ["MiniMax-M3 with --block-size 64", "blocks of 64", "decode_backend", "dsa_selections"],
    ),
    "qwen-refused": (
        {"attention_config": {"indexer_kv_dtype": "fp8"}, "config": {"indexer_compress_ratio": 3}},
        ["indexer_kv_dtype fp8", "Qwen4-Exp with blocks of 3"],
    ),
}
OPTIONS = RUNS | {name: options for name, (options, _) in (CHECKED_RUNS | REFUSED).items()}
SLOW = pytest.mark.skipif(not os.environ.get("DSA_TEST_SLOW"), reason="set DSA_TEST_SLOW=1")


def each(names):
    """Only the plain runs are quick enough for every time."""
    return pytest.mark.parametrize(
        "name", [name if name in MODELS else pytest.param(name, marks=SLOW) for name in names]
    )


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("blocks"), {}
    items = [item for item in request.session.items if item.module is request.module]
    skips = {item for item in items for mark in item.iter_markers("skipif") if mark.args[0]}
    needed = {item.callspec.params["name"] for item in items if item not in skips}
    for name in filter(needed.__contains__, OPTIONS):
        model = name.split("-")[0]
        options, (family, config) = ENGINE | PAGES[model] | OPTIONS[name], MODELS[model]
        is_wrapped = "language_model_only" in options
        save = blocked.save_with_vision if is_wrapped else blocked.save_checkpoint
        checkpoint = save(folder / "models" / name, family, **config | options.pop("config", {}))
        runs[name] = jobs.Job(
            folder / name,
            phases=options.pop("phases", ["fresh"]),
            environment=options.pop("environment", {}),
            prompts=options.pop("prompts", PROMPTS[model]),
            options=options | {"model": checkpoint},
            new_tokens=NEW_TOKENS,
        )
    process = jobs.launch(list(runs.values()), 1800, plugin.environment(folder / "plugin"))
    yield runs
    process.stop()


def errors(job, results, **changes):
    """For each prompt, over every token of it and the whole vocabulary at every new token."""
    kind, largest = job.folder.name.split("-")[0], []
    family, config = MODELS[kind]
    model = blocked.build_model(family, dtype=torch.float32, **config | changes)
    module = importlib.import_module(type(model).__module__)
    # Qwen's ReLU makes ties at zero, which go to the earlier block.
    in_order = functools.partial(module.select_topk_indices, deterministic=True)
    for prompt, result in zip(job.settings["prompts"], results, strict=True):
        with mock.patch.object(module, "select_topk_indices", in_order):
            wanted = oracle.expected(model, prompt, result["tokens"])
        assert len(result["tokens"]) == NEW_TOKENS
        parts = ("prompt", "decode") if len(result["prompt"]) else ("decode",)
        largest.append(max(float((result[x] - wanted[x]).abs().max()) for x in parts))
    return largest


@each(RUNS)
def test_every_token_matches_transformers(runs, name):
    results = runs[name].result("fresh")
    assert errors(runs[name], results) == pytest.approx([0] * 3, abs=TOLERANCE)
    assert all(len(result["prompt"]) for result in results)
    assert "DSA took over" in runs[name].log


@each(MODELS)
def test_one_block_more_is_noticed_wherever_there_is_a_choice(runs, name):
    more = {"index_topk_blocks": 3} if name == "minimax" else {"indexer_budget": 28}
    within, *beyond = errors(runs[name], runs[name].result("fresh"), **more)
    assert within < TOLERANCE
    assert min(beyond) > 100 * TOLERANCE


@each(["minimax-again", "qwen-again"])
def test_prefix_cache_hits_match_transformers(runs, name):
    results = runs[name].result("cached")
    assert results[2]["cached_tokens"] >= 256
    assert errors(runs[name], results) == pytest.approx([0] * 3, abs=TOLERANCE)


@each(["minimax-again", "qwen-again"])
def test_a_wrong_selection_is_noticed(runs, name):
    within, _, beyond = errors(runs[name], runs[name].result("wrong"))
    assert within < TOLERANCE
    assert beyond > 100 * TOLERANCE


@each(CHECKED_RUNS)
def test_each_layer_attends_to_its_selection(runs, name):
    assert [len(result["tokens"]) for result in runs[name].result("fresh")] == [NEW_TOKENS] * 3
    assert f"checked {CHECKED_RUNS[name][1]}" in runs[name].log


@each(REFUSED)
def test_refuses_by_name_at_start_up(runs, name):
    failure = runs[name].failure()
    assert not [cause for cause in REFUSED[name][1] if cause not in failure]

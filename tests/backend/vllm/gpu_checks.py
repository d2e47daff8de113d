"""What the GPU tests give their engines, and how they judge the results.

An engine is called MODEL-CACHE, and stock vLLM's beside it MODEL-CACHE-stock. A MODEL that ends in
`_w8` has block-FP8 weights.
"""

import contextlib
import functools
import os
import re
from pathlib import Path

import torch

from tests.backend.vllm import jobs, oracle
from tests.backend.vllm.checkpoints import build_model, random_tokens, round_weights

SECONDS = float(os.environ.get("DSA_TEST_SECONDS", 900))
IMPLEMENTATION = os.environ.get("DSA_IMPLEMENTATION") or "sm90"
MODELS = {
    "v32": ("deepseek_v32", {}),
    "glm": ("glm_moe_dsa", {}),
    "v4": ("deepseek_v4", {"hidden_size": 1024}),
    "hunyuan": ("hy_v4", {"index_n_heads": 32}),  # stock vLLM takes only 32 or 64
    "mistral": ("mistral_large4", {}),
    "minimax": ("minimax_m3_vl_text", {}),
    "qwen": ("qwen4_exp_text", {}),
}
NEW_TOKENS = 96
SHORT = 4096
# The first step fits within top-k, and the fourth prompt outgrows it while it decodes.
PROMPTS = random_tokens((5, 100, 1500, 2040, 3000, SHORT - NEW_TOKENS, 9000, 32768), seed=0)
CONTINUATIONS = random_tokens([NEW_TOKENS] * len(PROMPTS), seed=1)
ALLOWED_RATIO = 1.5
# How far below transformers' best log-probability a greedy token may be on average. FP8 caches
# cost about 0.05, FP8 weights with YaRN's sharper softmax 0.8, and a random token about 5.
ALLOWED_REGRET, ALLOWED_REGRET_OF_FP8_WEIGHTS = 0.25, 1.5

ENGINE = {
    "kv_cache_memory_bytes": 512 << 20,
    "gpu_memory_utilization": 0.02,  # only checked against the free memory
    "max_model_len": 33000,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 4096,
    "compilation_config": {"cudagraph_capture_sizes": [1, 3, 8, 24, 128]},
}
# Forced acceptance makes every row of a verified step count, though the drafts are poor.
TWO_DRAFTS = {"num_speculative_tokens": 2, "rejection_sample_method": "synthetic"}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "synthetic_acceptance_rates": [0.8, 0.5]}
MTP = {"method": "mtp", "synthetic_acceptance_rates": [1.0, 1.0]}

STOCK_KERNEL = re.compile(
    r"mqa|top_?k|flash|sparse|indexer|convert_?req|upconvert|_fused_q_kernel", re.IGNORECASE
)
_OUR_KERNELS = {
    "sm90": ("dsa_indexer", "dsa_attention"),
    "portable": ("dsa_score", "attend"),
    "converted sm90": ("dsa_write_caches", "dsa_indexer", "dsa_gqa_decode", "dsa_gqa_prefill"),
    "converted portable": ("dsa_write_caches", "dsa_score", "gqa"),
    "minimax sm90": ("dsa_gqa_decode", "dsa_gqa_prefill"),
    "minimax portable": ("dsa_gqa_attend",),
    "qwen sm90": ("dsa_indexer", "dsa_gqa_decode", "dsa_gqa_prefill"),
    "qwen portable": ("dsa_score", "dsa_gqa_attend"),
}


def describe_job(name, logs, models, **options):
    """A third part of the name says stock, portable, mtp or ngram."""
    model, cache, *kind = name.split("-")
    options |= ENGINE | {
        "model": models / model,
        "attention_backend": None if kind == ["stock"] else "DSA",
        "kv_cache_dtype": "fp8" if cache == "fp8" else "auto",
        "kernel_config": jobs.NO_WARM_UP,
        "kv_cache_memory_bytes": 2 << 30,  # V4's compressors keep FP32 states for a whole step
        "skip_tokenizer_init": True,
    }
    settings = {"phases": ["ready", "fresh", "cached", "profile", "compilations", "wrong"]}
    if kind in (["mtp"], ["ngram"]):
        options["speculative_config"] = TWO_DRAFTS | (MTP if kind == ["mtp"] else NGRAM)
    else:
        options["enable_trace_replay"] = True
        settings["continuations"] = CONTINUATIONS
    if kind == ["stock"]:
        settings["phases"] = ["fresh"]
    if kind == ["portable"]:
        settings["environment"] = {"DSA_IMPLEMENTATION": "portable"}
    return jobs.Job(
        logs / name,
        options=options,
        prompts=PROMPTS,
        new_tokens=NEW_TOKENS,
        **settings,
    )


def running(start_fleet, request, tmp_path_factory):
    """Start the engines that a module's selected tests name, and stop them afterwards."""
    logs = Path(os.environ.get("DSA_TEST_LOGS") or tmp_path_factory.mktemp("logs")).absolute()
    items = [item for item in request.session.items if item.module is request.module]
    needed = {value for item in items for value in item.callspec.params.values()}
    with contextlib.ExitStack() as stack:
        fleet = start_fleet(stack, logs, tmp_path_factory.mktemp("models"), needed)
        # The reference's growing buffers would otherwise fill the GPU under the engines.
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((14 << 30) / torch.cuda.mem_get_info()[1])
        stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        yield fleet
    reference_model.cache_clear()
    torch.cuda.empty_cache()


@functools.cache
def reference_model(model):
    family, config = MODELS[model.removesuffix("_w8")]
    built = build_model(family, dtype=torch.float32, **config)
    return (round_weights(built) if model.endswith("_w8") else built).cuda()


@functools.cache
def expected(model, request, tokens):
    return oracle.expected(reference_model(model), PROMPTS[request], list(tokens))


def mean_error(fleet, name, phase, part, is_long, against=None):
    """An engine's mean log-probability error against transformers, or against another engine."""
    results = fleet.engines[name].result(phase)
    others = against and fleet.engines[against].result("fresh")
    errors = []
    for request, result in enumerate(results):
        assert len(result["tokens"]) == NEW_TOKENS
        if (len(PROMPTS[request]) > SHORT) == is_long:
            tokens = tuple(result["tokens"])
            wanted = others[request] if others else expected(name.split("-")[0], request, tokens)
            errors.append((result[part] - wanted[part]).abs().flatten())
    return float(torch.cat(errors).mean())


def excess_errors(fleet, name, phase):
    """The comparisons in which the engine errs by more than it may, given stock vLLM's error."""
    stock = "-".join([*name.split("-")[:2], "stock"])
    failed = []
    for part in ("decode",) if phase == "cached" else ("prompt", "decode"):
        for is_long in (False, True):
            yardstick = mean_error(fleet, stock, "fresh", part, is_long)
            # Speculation chooses its own tokens, which stock vLLM has not scored.
            beside_stock = is_long and (
                "continuations" in fleet.engines[name].settings or part == "prompt"
            )
            for against in (None, stock) if beside_stock else (None,):
                error = mean_error(fleet, name, phase, part, is_long, against)
                what = f"{part} {'>' if is_long else '<='}{SHORT} against "
                what += "stock" if against else "transformers"
                ratio = error / yardstick
                print(
                    f"{name} {phase}, {what}: {error:.4f} = {ratio:.2f} x stock's {yardstick:.4f}"
                )
                if not ratio <= ALLOWED_RATIO:
                    failed.append(what)
    return failed


def regrets_of(figures, tokens):
    return figures["decode"].amax(1) - figures["decode"][range(len(tokens)), tokens]


def check_profile(job, implementation, kept="^$"):
    """`kept` matches kernels that vLLM still runs, though they are named like those replaced."""
    profile = job.result("profile")
    ours = [event for event in profile["events"] if "dsa_" in event]
    print(f"{job.folder.name}: {profile['graphs']} graphs ran", *(event[:60] for event in ours))
    for kernel in _OUR_KERNELS[implementation]:
        assert any(kernel in event for event in profile["events"]), kernel
    stock = [e for e in profile["events"] if e not in ours and STOCK_KERNEL.search(e)]
    assert not [event for event in stock if not re.search(kept, event, re.IGNORECASE)]
    assert profile["graphs"].startswith("FULL")
    assert any("GraphLaunch" in event for event in profile["events"])
    assert not [line for line in profile["waits"] if re.search("dsa_(backend|kernels)", line)]


def check_compilations(job):
    before, after = (job.result(phase) for phase in ("ready", "compilations"))
    print(
        f"{job.folder.name}: compiled {before['ours']} kernels at start-up, {after['ours']} in all"
    )
    assert after["ours"] == before["ours"]
    assert not [kernel for kernel in after["triton"] if kernel.startswith("dsa_")]

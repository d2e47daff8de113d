"""The real engine on Hopper with `DSA`, beside stock vLLM and transformers.

All engines start at once, in about 60 GB. Their logs and figures stay in DSA_TEST_LOGS, if that is
set, and DSA_TEST_SECONDS limits their time. Use `pytest -s` to see the figures.
"""

import ast
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import re
import socket
import urllib.request
from pathlib import Path

import pytest
import torch

from dsa_backend.offline.small_model import build_model, save_checkpoint
from tests.backend.vllm import jobs, oracle
from tests.backend.vllm.checkpoints import Draft, quantise_weights, random_tokens

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

SECONDS = float(os.environ.get("DSA_TEST_SECONDS", 900))
FAMILIES = {"v32": "deepseek_v32", "glm": "glm_moe_dsa"}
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

PLAIN = ["v32-bf16", "v32-fp8", "glm-bf16", "glm-fp8"]
SPECULATIVE = {"v32-fp8-ngram": NGRAM, "v32-bf16-mtp": MTP, "glm-fp8-mtp": MTP}
SECOND_START = "v32-fp8-ngram"
STOCK_KERNEL = re.compile(r"mqa|top_?k|flash|sparse|indexer|convert_?req|upconvert", re.IGNORECASE)

REAL_LIKE = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 256,
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


class Fleet:
    """The engines that the selected tests need, all running."""

    def __init__(self, stack, logs, models, needed):
        self.stack, self.logs, self.models = stack, logs, models
        self.engines = {}
        if "server" in needed:
            self._start_server()
        for name, family in FAMILIES.items():
            save_checkpoint(models / name, family)
            # GLM-5.2's draft steps share one selection; DeepSeek's each make their own.
            Draft(family).add_to(models / name, index_share_for_mtp_iteration=name == "glm")
        if "command" in needed:
            self._start_command()
        for name in (*PLAIN, *SPECULATIVE):
            if name in needed:
                self._start_engine(name, "DSA")
            if name in PLAIN and any(other.startswith(name) for other in needed):
                self._start_engine(f"{name}-stock", None)

    def _start_engine(self, name, backend):
        model, cache = name.split("-")[:2]
        options = ENGINE | {
            "model": self.models / model,
            "attention_backend": backend,
            "kv_cache_dtype": "fp8" if cache == "fp8" else "auto",
            "kernel_config": jobs.NO_WARM_UP,
        }
        settings = {"phases": ["fresh", "cached", "profile"]}
        if name in SPECULATIVE:
            options["speculative_config"] = TWO_DRAFTS | SPECULATIVE[name]
        else:
            options["enable_trace_replay"] = True
            settings["continuations"] = CONTINUATIONS
        if backend:
            settings["phases"] = ["ready", *settings["phases"], "compilations"]
            settings["phases"] += ["wrong"] * (name in PLAIN)
        if name == SECOND_START and "v32-fp8" in self.engines:
            settings["after"] = self.engines["v32-fp8"].folder / "ready.pt"
        job = jobs.Job(
            self.logs / name, options=options, prompts=PROMPTS, new_tokens=NEW_TOKENS, **settings
        )
        self.engines[name] = job
        self.stack.callback(jobs.launch([job], SECONDS).stop)

    def _start_server(self):
        folder = save_checkpoint(self.models / "real-like", "deepseek_v32", **REAL_LIKE)
        quantise_weights(folder)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", folder]
        arguments += ["--attention-backend", "DSA", "--kv-cache-dtype", "fp8"]
        arguments += ["--host", "127.0.0.1", "--port", port]
        arguments += flags(ENGINE | {"kernel_config": jobs.NO_WARM_UP})
        # CUTLASS's FP8 products are built in; DeepGEMM would compile one for each shape.
        self.server = self.start("serve", arguments, VLLM_USE_DEEP_GEMM="0")

    def _start_command(self):
        """This one keeps vLLM's whole warm-up."""
        prompts, self.output = self.models / "prompts.jsonl", self.models / "output.jsonl"
        lines = [json.dumps({"prompt_token_ids": prompt}) for prompt in PROMPTS[:5]]
        prompts.write_text("\n".join(lines))
        arguments = ["-m", "dsa_backend.cli", "generate", "--model", self.models / "v32"]
        arguments += ["--prompts", prompts, "--output", self.output, "--max-tokens", 16]
        arguments += ["--temperature", 0, "--ignore-eos", *flags(ENGINE)]
        self.command = self.start("generate", arguments)

    def start(self, name, arguments, **environment):
        (self.logs / name).mkdir(parents=True, exist_ok=True)
        process = jobs.Process(arguments, self.logs / name / "log.txt", SECONDS, environment)
        self.stack.callback(process.stop)
        return process


def flags(options):
    return [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in options.items()]


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    logs = Path(os.environ.get("DSA_TEST_LOGS") or tmp_path_factory.mktemp("logs")).absolute()
    items = [item for item in request.session.items if item.module is request.module]
    needed = {value for item in items for value in item.callspec.params.values()}
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, logs, tmp_path_factory.mktemp("models"), needed)
        # The reference's growing buffers would otherwise fill the GPU under the engines.
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((14 << 30) / torch.cuda.mem_get_info()[1])
        stack.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        yield fleet
    reference_model.cache_clear()
    torch.cuda.empty_cache()


@functools.cache
def reference_model(model):
    return build_model(FAMILIES[model], dtype=torch.float32).cuda()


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
            wanted = others[request] if others else expected(name[:3], request, tokens)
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
            beside_stock = is_long and (name in PLAIN or part == "prompt")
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


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_errs_no_more_than_stock_vllm(fleet, name):
    assert not excess_errors(fleet, name, "fresh")
    assert "with its sm90 kernels" in fleet.engines[name].log


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_prefix_cache_hits_err_no_more(fleet, name):
    for prompt, result in zip(PROMPTS, fleet.engines[name].result("cached"), strict=True):
        assert result["cached_tokens"] >= len(prompt) - 192
    assert not excess_errors(fleet, name, "cached")


@pytest.mark.parametrize("name", PLAIN)
def test_a_wrong_selection_fails_every_comparison(fleet, name):
    assert len(excess_errors(fleet, name, "wrong")) == 6


@pytest.mark.parametrize("name", ["v32-bf16-mtp", "glm-fp8-mtp"])
def test_drafts_match_transformers(fleet, name):
    model, draft = reference_model(name[:3]), Draft(FAMILIES[name[:3]]).cuda()
    regrets = [
        oracle.draft_regrets(model, draft, prompt, result["tokens"], 3, name.startswith("glm"))
        for prompt, result in zip(PROMPTS, fleet.engines[name].result("fresh"), strict=True)
        if len(prompt) <= SHORT
    ]
    regret = float(torch.cat(regrets).mean())
    print(f"{name}: drafts are on average {regret:.4f} below the best log-probability")
    assert regret < ALLOWED_REGRET


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_only_our_kernels_run_and_none_waits_for_the_gpu(fleet, name):
    profile = fleet.engines[name].result("profile")
    ours = [event for event in profile["events"] if "dsa_" in event]
    print(f"{name}: {profile['graphs']} graphs ran {', '.join(event[:60] for event in ours)}")
    assert any("dsa_indexer" in event for event in ours)
    assert any("dsa_attention" in event for event in ours)
    assert not [e for e in profile["events"] if e not in ours and STOCK_KERNEL.search(e)]
    assert profile["graphs"].startswith("FULL")
    assert any("GraphLaunch" in event for event in profile["events"])
    assert not [line for line in profile["waits"] if re.search("dsa_(backend|kernels)", line)]


@pytest.mark.parametrize("name", PLAIN)
def test_the_profile_would_show_stock_kernels(fleet, name):
    events = fleet.engines[f"{name}-stock"].result("profile")["events"]
    found = " ".join(event.lower() for event in events if STOCK_KERNEL.search(event))
    assert "mqa_logits" in found
    assert "flash" in found or "sparse_attn" in found
    assert not [event for event in events if "dsa_" in event]


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_nothing_compiles_after_start_up(fleet, name):
    before, after = (fleet.engines[name].result(phase) for phase in ("ready", "compilations"))
    print(f"{name}: compiled {before['ours']} kernels at start-up, {after['ours']} in all")
    assert after["ours"] == before["ours"]
    assert not [kernel for kernel in after["triton"] if kernel.startswith("dsa_")]


@pytest.mark.parametrize(("first", "second"), [("v32-fp8", SECOND_START)])
def test_a_second_start_compiles_nothing(fleet, first, second):
    fleet.engines[first].result("ready")
    assert fleet.engines[second].result("ready")["ours"] == 0


@pytest.mark.parametrize("name", ["server"])
def test_the_server_answers_the_example_client(fleet, name):
    assert fleet.server.wait_until(lambda: is_healthy(fleet.url)), jobs.tail(fleet.server.log)
    prompts = ["".join(map(chr, prompt)) for prompt in PROMPTS[:-1]]
    (fleet.models / "prompts.txt").write_text("\n".join(prompts))
    arguments = [jobs.ROOT / "serving_examples" / "openai_client.py", "--max-tokens", 16]
    arguments += ["--base-url", f"{fleet.url}/v1", "--prompts", fleet.models / "prompts.txt"]
    client = fleet.start("client", arguments, no_proxy="127.0.0.1")
    assert client.succeeds(), f"{jobs.tail(client.log)}\n{jobs.tail(fleet.server.log)}"

    *lines, summary = client.log.read_text().splitlines()
    answers = [ast.literal_eval(line.rpartition(" -> ")[2]) for line in lines[-len(prompts) :]]
    assert summary.startswith(f"{len(prompts)} requests")
    # This tokenizer's ids are bytes.
    model = build_model(dtype=torch.float32, **REAL_LIKE).cuda()
    regrets = [
        regrets_of(oracle.expected(model, [model.config.bos_token_id, *prompt], tokens), tokens)
        for prompt, answer in zip(PROMPTS, answers, strict=False)
        if (tokens := list(map(ord, itertools.takewhile(str.isascii, answer))))
    ]
    regret = float(torch.cat(regrets).mean())
    print(f"serve: {summary}; tokens are on average {regret:.4f} below the best log-probability")
    assert len(regrets) == len(prompts)
    assert regret < ALLOWED_REGRET_OF_FP8_WEIGHTS
    assert "with its sm90 kernels" in fleet.server.log.read_text()


def regrets_of(figures, tokens):
    return figures["decode"].amax(1) - figures["decode"][range(len(tokens)), tokens]


def is_healthy(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(f"{url}/health", timeout=5):
        return True
    return False


@pytest.mark.parametrize("name", ["command"])
def test_the_generate_command_runs_on_vllm(fleet, name):
    assert fleet.command.succeeds(), jobs.tail(fleet.command.log)
    results = [json.loads(line) for line in fleet.output.read_text().splitlines()]
    assert sorted(result["index"] for result in results) == list(range(5))
    regrets = []
    for result in results:
        tokens = result["token_ids"]
        assert len(tokens) == 16
        regrets.append(regrets_of(expected("v32", result["index"], tuple(tokens)), tokens))
    regret = float(torch.cat(regrets).mean())
    print(f"generate: tokens are on average {regret:.4f} below the best log-probability")
    assert regret < ALLOWED_REGRET
    assert "with its sm90 kernels" in fleet.command.log.read_text()

"""The real engine on Hopper with `DSA`, beside stock vLLM and transformers.

All engines start at once, in about 75 GB. Their logs and figures stay in DSA_TEST_LOGS, if that is
set, and DSA_TEST_SECONDS limits their time. Use `pytest -s` to see the figures.
"""

import ast
import contextlib
import importlib.util
import itertools
import json
import shutil
import socket
import urllib.request

import pytest
import torch

from dsa_backend.offline.small_model import build_model, save_checkpoint
from tests.backend.vllm import jobs, oracle
from tests.backend.vllm.checkpoints import Draft, quantise_weights
from tests.backend.vllm.gpu_checks import (
    ALLOWED_REGRET,
    ALLOWED_REGRET_OF_FP8_WEIGHTS,
    CONTINUATIONS,
    ENGINE,
    IMPLEMENTATION,
    MTP,
    NEW_TOKENS,
    NGRAM,
    PROMPTS,
    SECONDS,
    SHORT,
    STOCK_KERNEL,
    TWO_DRAFTS,
    check_compilations,
    check_profile,
    excess_errors,
    expected,
    reference_model,
    regrets_of,
    running,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

FAMILIES = {"v32": "deepseek_v32", "glm": "glm_moe_dsa"}
PLAIN = ["v32-bf16", "v32-fp8", "glm-bf16", "glm-fp8", "v32_w8-fp8", "glm_w8-fp8"]
SPECULATIVE = {"v32-fp8-ngram": NGRAM, "v32-bf16-mtp": MTP, "glm-fp8-mtp": MTP}
SECOND_START = "v32-fp8-ngram"
FUSED = {"normalise", "absorb", "value"}
# DeepGEMM would compile a product for each shape. It still decides how vLLM absorbs the weights.
CUTLASS = {"linear_backend": "cutlass"}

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
            quantise_weights(shutil.copytree(models / name, models / f"{name}_w8"))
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
            "kernel_config": jobs.NO_WARM_UP | (CUTLASS if model.endswith("_w8") else {}),
        }
        settings = {"phases": ["fresh", "cached", "profile"]}
        if name in SPECULATIVE:
            options["speculative_config"] = TWO_DRAFTS | SPECULATIVE[name]
        else:
            options["enable_trace_replay"] = True
            settings["continuations"] = CONTINUATIONS
        if backend:
            settings["phases"] = ["ready", *settings["phases"], "decode_profile", "compilations"]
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
    yield from running(Fleet, request, tmp_path_factory)


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_errs_no_more_than_stock_vllm(fleet, name):
    assert not excess_errors(fleet, name, "fresh")
    assert f"with its {IMPLEMENTATION} kernels" in fleet.engines[name].log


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
    check_profile(fleet.engines[name], IMPLEMENTATION)


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_decode_steps_run_the_fused_kernels_on_hopper(fleet, name):
    events = fleet.engines[name].result("decode_profile")
    fused = {kernel for kernel in FUSED if any(f"dsa_projection_{kernel}" in x for x in events)}
    separate = [x for x in events if "fused_norm_rope" in x or "dsa_prepare_queries" in x]
    if IMPLEMENTATION == "sm90":
        assert fused == FUSED and not separate
    else:
        assert separate and not fused


@pytest.mark.parametrize("name", PLAIN)
def test_the_profile_would_show_stock_kernels(fleet, name):
    events = fleet.engines[f"{name}-stock"].result("profile")["events"]
    found = " ".join(event.lower() for event in events if STOCK_KERNEL.search(event))
    assert "mqa_logits" in found and "_fused_q_kernel" in found
    assert "flash" in found or "sparse_attn" in found
    assert not [event for event in events if "dsa_" in event]


@pytest.mark.parametrize("name", [*PLAIN, *SPECULATIVE])
def test_nothing_compiles_after_start_up(fleet, name):
    check_compilations(fleet.engines[name])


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
    assert f"with its {IMPLEMENTATION} kernels" in fleet.server.log.read_text()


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
    assert f"with its {IMPLEMENTATION} kernels" in fleet.command.log.read_text()

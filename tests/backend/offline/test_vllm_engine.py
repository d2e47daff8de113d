"""`dsa-backend generate` on the real vLLM engine, with the test platform that runs it on a CPU."""

import importlib.util
import io
import json
import os
import subprocess
import sys

import pytest

from dsa_backend.offline import Generator
from dsa_backend.offline.small_model import save_checkpoint
from dsa_backend.selections import Selections
from tests.backend.offline import batches, conversations
from tests.backend.vllm import jobs, plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

# One process does all the jobs, as importing vLLM takes longer than any.
COMMAND = """
import sys, tests.backend.vllm.cpu_worker, dsa_backend.cli
from tests.backend.offline import batches, conversations
from vllm.v1.sample.ops import topk_topp_sampler as top
top.apply_top_k_top_p_cpu = top.apply_top_k_top_p_pytorch  # the GPU build has no CPU kernel
top.HAS_TRITON = False  # and its Triton kernel is slow to interpret, or fails there
status = dsa_backend.cli.main(sys.argv[2:])
conversations.save_vllms_texts(sys.argv[1])
batches.save_vllms_readings(sys.argv[1])
recording = ["--selections", '--hf-overrides={"index_topk": 4}', f"--model={sys.argv[1]}/model"]
recording += ["--prompts", f"{sys.argv[1]}/one.jsonl", "--output", f"{sys.argv[1]}/recorded.jsonl"]
assert dsa_backend.cli.main(sys.argv[2:] + recording) == 0
sys.exit(status)
"""
ENGINE_FLAGS = [
    "--dtype=float32",
    "--max-model-len=16",
    "--max-num-batched-tokens=16",
    "--max-num-seqs=5",
    "--tensor-parallel-size=1",
    "--tokenizer-mode=hf",
    "--enforce-eager",
    f"--kv-cache-memory-bytes={4 << 20}",
    '--compilation-config={"custom_ops": ["none"]}',
    f"--kernel-config={json.dumps(jobs.NO_WARM_UP)}",
]
RECORDS = [
    {"prompt": "Nearly full: ", "id": "full"},
    {"prompt_token_ids": [9, 8, 7], "prompt_logprobs": 2, "logprobs": 1, "max_tokens": 1},
    # The checkpoint's top_k of 1 makes these the same on both engines.
    batches.chat("chat", n=2, logprobs=True, top_logprobs=2, chat_template_kwargs={"mood": "?"}),
    batches.text("echo", echo=True, logprobs=1, logit_bias={"120": 30}, stop="xx"),
    batches.text("refused", stop_token_ids=[1], logprobs=21),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    save_checkpoint(folder / "model", num_hidden_layers=1, index_topk=128)
    (folder / "model" / "chat_template.jinja").write_text("{{ mood }}{{ messages[0].content }}")
    saved = {"eos_token_id": 257, "do_sample": True, "top_k": 1, "repetition_penalty": 1.5}
    (folder / "model" / "generation_config.json").write_text(json.dumps(saved))
    batches.save_lora(folder / "lora", folder / "model")
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    (folder / "one.jsonl").write_text(json.dumps({"prompt_token_ids": [*range(40, 50)]}))
    return folder


@pytest.fixture(scope="module")
def run(folder, pytestconfig):
    arguments = ["generate", "--engine=vllm", "--prompts", folder / "prompts.jsonl"]
    arguments += ["--model", folder / "lora", "--max-tokens=3", *ENGINE_FLAGS]
    environment = plugin.environment(folder / "plugin") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    environment["VLLM_LOGGING_LEVEL"] = "INFO"  # a test reads the log, which importing TRL silences
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    run = subprocess.run(
        [sys.executable, "-c", COMMAND, folder, *arguments],
        env=os.environ | environment,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 3, run.stderr
    return run


def assert_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - {"settings", "request_id", "created", "message", "id"}:
            assert_close(actual[key], expected[key])
        if isinstance(expected.get("message"), dict):  # a chat's, and not an error's
            assert actual["message"] == expected["message"]
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    else:  # vLLM's cache is in BF16
        assert actual == pytest.approx(expected, abs=0.02)


def test_vllm_gives_the_embedded_runners_results(folder, run, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    options, stream = {"engine": "embedded", "dtype": "float32", "max_model_len": 16}, io.StringIO()
    with Generator(folder / "lora", **options) as generator:
        full, _, *rows = generator.generate(RECORDS, {"max_tokens": 3}, output=stream)
    assert len(full.token_ids) == 2 and [row.error is None for row in rows] == [True, True, False]
    assert rows[1].response["body"]["choices"][0]["stop_reason"] == "xx"
    assert "'attention_backend': 'DSA'" in run.stderr and "'max_num_seqs': 5" in run.stderr
    # vLLM logs to standard output, where only results may appear.
    actual, expected = (
        sorted(
            map(json.loads, text.splitlines()),
            key=lambda r: r.get("custom_id", str(r.get("index"))),
        )
        for text in (run.stdout, stream.getvalue())
    )
    assert_close(actual, expected)


def test_vllm_stores_the_embedded_runners_selections(folder, run, monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    result = json.loads((folder / "recorded.jsonl").read_text())
    stored = Selections.load(folder / result["selections"])
    assert stored.token_ids.tolist() == result["prompt_token_ids"] + result["token_ids"][:-1]
    save_checkpoint(folder / "top_4", num_hidden_layers=1, index_topk=4)
    with Generator(folder / "top_4", engine="embedded", dtype="float32") as generator:
        line = {"prompt_token_ids": stored.token_ids.tolist()}
        (expected,) = generator.generate([line], {"max_tokens": 1, "selections": True})
    assert stored.indices(0).shape == (12, 4)
    assert stored.indices(0).equal(expected.selections.indices(0))


def test_a_line_gives_the_parameters_that_it_does_in_vllms_server(folder, run):
    pairs = json.loads((folder / "readings.json").read_text())["parameters"]
    assert len(pairs) == len(batches.VARIED)
    for ours, theirs in pairs:
        assert ours == theirs


def test_vllms_parser_reads_tool_calls(folder, run):
    auto, named = json.loads((folder / "readings.json").read_text())["calls"]
    for (has_grammar, response), expected in (
        (auto, (False, "tool_calls")),
        (named, (True, "stop")),
    ):
        (choice,) = batches.parsed({"status_code": 200, "body": response}).choices
        (call,) = choice.message.tool_calls
        assert (has_grammar, choice.finish_reason) == expected
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})


@pytest.mark.parametrize("template", conversations.TEMPLATES)
def test_conversations_get_the_tokens_of_vllms_server(folder, run, template):
    served = json.loads((folder / "texts.json").read_text())[template]
    assert conversations.texts(folder, template, "embedded") == served
    assert "city=Zürich" in served[1] and "Be brief" in served[3]

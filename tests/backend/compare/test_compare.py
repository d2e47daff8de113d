"""The command on the embedded runner and transformers, and its arithmetic."""

import json
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend import models
from dsa_backend.bench.compare import comparison, measurement, torch_scorers
from dsa_backend.bench.compare.agreement import agreements
from dsa_backend.bench.compare.original import link_original
from dsa_backend.cli import main
from dsa_backend.offline.engine import Request, Update
from dsa_backend.offline.small_model import save_checkpoint
from tests.backend.compare.files import write_prompts
from tests.backend.models import tiny
from tests.backend.offline.oracle import select_the_lowest_scores

SIZES = {"index_topk": 32, "index_n_heads": 16, "num_attention_heads": 2, "hidden_size": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), **SIZES)


@pytest.fixture
def compare(model, tmp_path, monkeypatch):
    """Returns the exit status, and the JSON if there is any."""
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")

    def compare(lengths, *flags):
        prompts, output = write_prompts(tmp_path, lengths), tmp_path / "figures.json"
        arguments = [f"--model={model}", f"--prompts={prompts}", f"--json={output}"]
        arguments += ["--max-tokens=4", "--max-model-len=128", "--max-num-batched-tokens=50"]
        status = main(["compare", "--engine=embedded", *arguments, *flags])
        return status, output.exists() and json.loads(output.read_text())

    return compare


@pytest.fixture
def one_process(monkeypatch):
    monkeypatch.setattr(comparison, "_measure_apart", comparison._measure)


@pytest.fixture
def wrong_selection(monkeypatch, one_process):
    """Our side selects the lowest scores."""

    def start(scorer, stock=torch_scorers.EmbeddedScorer.start):
        stock(scorer)
        select_the_lowest_scores(scorer._model._decoder)

    monkeypatch.setattr(torch_scorers.EmbeddedScorer, "start", start)


def test_a_right_selection_agrees_though_the_baseline_repeats_its_bits(compare, model, capfd):
    weights = (model / "model.safetensors").read_bytes()
    status, figures = compare([20, 100])
    assert (status, figures["verdict"]) == (0, "agrees")
    rows = {(row["phase"], row["beyond_top_k"]): row["tokens"] for row in figures["agreement"]}
    expected = [23 + 32, 103 - 32, 8, 8]
    assert [rows[p, beyond] for p in ("prefill", "decode") for beyond in (False, True)] == expected
    assert all(row["mean_difference"] > 0 for row in figures["agreement"])
    assert min(figures["speed"].values()) > 0
    out = capfd.readouterr().out
    assert out.startswith(f"{model}: the embedded runner against transformers")
    assert "Time to first token" in out and "Agrees: " in out
    assert (model / "model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_wrong_selection_differs(compare, wrong_selection, dtype):
    status, figures = compare([20, 100], f"--dtype={dtype}")
    assert (status, figures["verdict"]) == (1, "differs")
    assert all(row["exceeds_limit"] == row["beyond_top_k"] for row in figures["agreement"])


def test_a_converted_model_leaves_its_original_only_beyond_top_k(compare, one_process, tmp_path):
    converted = tiny.save_converted(tmp_path / "converted", top_k=32)
    status, figures = compare([20, 70], f"--model={converted}", "--dtype=float32")
    assert (status, figures["verdict"], len(figures["agreement"])) == (0, "unjudged", 4)
    for row in figures["agreement"]:
        assert row["mean_difference"] > 0.1 if row["beyond_top_k"] else row["max_difference"] < 2e-4


def test_prompts_within_top_k_vouch_for_no_selection(compare, wrong_selection, capfd, caplog):
    status, figures = compare([20])
    assert (status, figures["verdict"]) == (0, "agrees_untested")
    assert "selection is untested" in capfd.readouterr().out
    assert "takes a prompt of 64 tokens" in caplog.text


def test_an_fp8_cache_is_not_held_to_transformers_results(compare, one_process):
    status, figures = compare([70], "--dtype=float32", "--fp8-indexer")
    assert (status, figures["verdict"]) == (0, "unjudged")
    assert any(row["exceeds_limit"] for row in figures["agreement"])


def test_both_sides_score_the_same_tokens_up_to_the_contexts_end(compare, one_process):
    status, figures = compare([2, 127], "--dtype=float32")
    assert (status, figures["longest_context"]) == (0, 127)
    for row in figures["agreement"]:
        assert row["max_difference"] < 1e-3 and row["same_top_token"] == 1


@pytest.mark.parametrize(
    ("lengths", "flag", "message"),
    [
        ([5, 128], "--dtype=auto", "line 2: the prompt has 128 tokens"),
        ([1], "--dtype=auto", "line 1: one token is too few"),
        ([5], "--max-tokens=0", "max_tokens must be"),
        ([5], "--enforce-eager", "does not take --enforce-eager"),
        ([5], "--json=missing/figures.json", "cannot write the figures"),
        ([5], "--json=prompts.jsonl", "would overwrite the prompts"),
    ],
)
def test_a_mistake_is_named_before_an_engine_starts(
    compare, tmp_path, monkeypatch, capfd, lengths, flag, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(comparison, "_measure_apart")
    assert compare(lengths, flag) == (2, False)
    assert message in capfd.readouterr().err


def test_a_failed_engine_is_not_a_difference(compare, one_process, monkeypatch):
    monkeypatch.delattr(torch_scorers.TransformersScorer, "start")
    assert compare([5]) == (3, False)


def measured(*runs):
    scores = np.zeros((len(runs), len(runs[0])), measurement.SCORE)
    scores["context"], scores["logprob"] = np.arange(len(runs[0])) + 1, runs
    return measurement.Measurement([], scores, scores, None)


@pytest.mark.parametrize(
    ("ours", "batched", "nudged", "exceeds"),
    [
        ([0.25] * 50, 0.1, 0, False),
        ([0.25] * 50, 0, 0.1, False),
        ([0.35] * 50, 0.1, 0.1, True),
        ([0.001] * 50, 0, 0, False),
        ([0.01] * 50, 0, 0, True),
        ([20] + [0] * 49, 0.1, 0.1, False),
        ([np.nan] + [0] * 49, 0.1, 0.1, True),
    ],
)
def test_the_limit_follows_the_baselines_own_difference(ours, batched, nudged, exceeds):
    base = np.full(50, -30.0)
    baseline = measured(base, base + batched, base + nudged)
    rows = agreements(measured(base + ours, base + batched + ours), baseline, np.inf)
    assert [row.exceeds_limit for row in rows] == [exceeds] * 2


def test_the_decode_rate_starts_once_every_request_has_a_token(monkeypatch):
    class Engine:
        def run(self, requests, sampling):
            yield [Update(0, [1], None)]
            yield [Update(0, [1], None), Update(1, [1], None)]
            yield [Update(0, [1], "length"), Update(1, [1, 1], "length")]

    monkeypatch.setattr(measurement.time, "perf_counter", iter([10, 12, 14, 14.5]).__next__)
    assert measurement._time(Engine(), [Request(n, [1], 0) for n in range(2)], None) == (4, 6)


@pytest.mark.parametrize(("family", "saved_again"), [("qwen3_moe", False), ("llama", True)])
def test_the_original_of_a_converted_model_is_its_source(tmp_path, family, saved_again):
    converted = tiny.save_converted(tmp_path / "model", family)
    if saved_again:
        AutoModelForCausalLM.from_pretrained(converted).save_pretrained(tmp_path / "tuned")
        converted = tmp_path / "tuned"
    before = {path: path.read_bytes() for path in converted.iterdir()}
    (folder := tmp_path / "original").mkdir()
    link_original(converted, models.find_family(f"dsa_{family}"), folder)

    source = AutoModelForCausalLM.from_pretrained(tmp_path / "model-dense")
    original, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(original) is type(source) and not any(report.values())
    tokens = torch.randint(256, (1, 100))
    assert torch.equal(original(tokens).logits, source(tokens).logits)
    scorer = torch_scorers.TransformersScorer(str(folder), {})
    scorer.start()
    (scores,) = scorer.prefill(tokens.tolist())
    assert scores["top"].tolist() == source(tokens[:, :-1]).logits[0].argmax(1).tolist()
    assert [os.path.islink(path) for path in folder.glob("*.safetensors")] == [not saved_again]
    assert {path: path.read_bytes() for path in converted.iterdir()} == before

"""Whole conversions, as users run them."""

import errno
import json
import math
import os
import random
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import filelock
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsa_backend.cli import main
from dsa_backend.convert import convert, evaluate, evaluation, optimizer, passes, training
from dsa_backend.convert.corpus import build_corpus, build_sequences
from dsa_backend.convert.needles import hide_needle
from dsa_backend.convert.source import load_model
from dsa_backend.offline import InputError
from tests.backend.models import oracle, tiny

SMALL = {"top_k": 16, "length": 128, "steps": 4, "queries": 16, "needles": 1, "progress": False}
FLAGS = ["--top-k=16", "--length=128", "--needles=2"]
TEXTS = ["".join(random.Random(seed).choices("abcdefgh \n", k=400)) for seed in range(6)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_dense(tmp_path_factory.mktemp("dense") / "model", num_hidden_layers=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


@pytest.fixture(scope="module")
def uninterrupted(dense, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole") / "out"
    return output, convert(dense, TEXTS, output, **SMALL)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fail_at(monkeypatch, owner, name, call, error):
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def failing(*args, **kwargs):
        if next(calls) == call:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_converts_to_what_its_report_says(family, tmp_path):
    source, output = tiny.save_dense(tmp_path / "dense", family), tmp_path / "out"
    if family == "qwen3_moe":  # in shards
        model = AutoModelForCausalLM.from_pretrained(source)
        model.save_pretrained(source, max_shard_size="600KB")
        (source / "model.safetensors").unlink(missing_ok=True)
    (source / "params.json").write_text("{}")
    before = contents(source)
    report = convert(source, TEXTS, output, **SMALL | {"steps": 1, "share": 2, "needles": 0})

    assert contents(source) == before and sorted(os.listdir(tmp_path)) == ["dense", "out"]
    written = contents(output)
    assert "params.json" not in written and "model.safetensors" not in written
    assert all(x in written.values() for name, x in before.items() if name.endswith("safetensors"))
    original, config = (json.loads(x["config.json"]) for x in (before, written))
    assert config == original | {
        "model_type": f"dsa_{family}",
        "architectures": ["Dsa" + original["architectures"][0]],
        "dsa_format_version": 1,
        "index_topk": 16,
        "index_n_heads": 8,
        "index_head_dim": 128,
        "indexer_types": ["full", "shared", "full"],
    }
    tokenizers = [AutoTokenizer.from_pretrained(x) for x in (source, output)]
    assert type(tokenizers[0]) is type(tokenizers[1])
    assert tokenizers[0](TEXTS).input_ids == tokenizers[1](TEXTS).input_ids

    rows = build_corpus(TEXTS, tokenizers[1], 128, 1).held_out.long()
    labels = rows.masked_fill(torch.arange(128) < 64, -100)
    for score, model in (
        (report.held_out.dense, AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)),
        (report.held_out.sparse[16], oracle.load(output, source)),
    ):
        with torch.no_grad():
            loss = model(rows, labels=labels).loss.item()
        assert math.log(score.perplexity) == pytest.approx(loss, abs=1e-4)


def test_the_command_trains_and_reports(dense, data, tmp_path, capfd, caplog):
    output = tmp_path / "new" / "out"
    arguments = [str(dense), f"--data={data}", f"--output={output}", "--steps=40", *FLAGS]
    assert main(["convert", *arguments]) == 0
    report, out = json.loads((output / "conversion.json").read_text()), capfd.readouterr().out
    assert sum(report["losses"][-5:]) < 0.8 * sum(report["losses"][:5])
    assert "Training: 40 of 40 loss" in caplog.text and "Needles found of 2" in out
    for score in (report["held_out"]["dense"], report["held_out"]["sparse"]["16"]):
        assert f"{score['perplexity']:.3f}" in out
    assert (output / "conversion_loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("owner", "name", "call", "error", "resumed_after"),
    [
        (passes.DistillationPass, "observe", 6, KeyboardInterrupt(), 2),
        (optimizer, "_take_gradients", 4, KeyboardInterrupt(), 1),
        (passes.DistillationPass, "observe", 7, MemoryError(), 3),
        (evaluation, "hide_needle", 1, KeyboardInterrupt(), 4),
        (shutil, "copyfile", 2, OSError(errno.ENOSPC, "No space left on device"), 4),
    ],
    ids=["in a pass", "in an update", "crash", "in the evaluation", "full disk"],
)
def test_an_interrupted_conversion_resumes_to_the_same_bits(
    dense, uninterrupted, tmp_path, monkeypatch, caplog, owner, name, call, error, resumed_after
):
    output = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        fail_at(patch, owner, name, call, error)
        if owner is optimizer or isinstance(error, MemoryError):  # these save nothing themselves
            patch.setattr(training, "_CHECKPOINT_SECONDS", 0)
        convert(dense, TEXTS, output, **SMALL)
    assert not output.exists()
    assert sorted(os.listdir(tmp_path / "out.partial")) == ["checkpoint.pt", "lock"]

    with caplog.at_level("INFO", "dsa_backend"):
        report = convert(dense, TEXTS[::-1], output, **SMALL)
    assert f"Resuming after step {resumed_after} " in caplog.text
    assert (report.losses, report.held_out) == (uninterrupted[1].losses, uninterrupted[1].held_out)
    files = [contents(folder)["indexers.safetensors"] for folder in (output, uninterrupted[0])]
    assert files[0] == files[1] and os.listdir(tmp_path) == ["out"]


def test_only_the_same_conversion_resumes(dense, tmp_path, monkeypatch):
    output, work = tmp_path / "out", tmp_path / "out.partial"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, passes.DistillationPass, "observe", 3, KeyboardInterrupt())
        convert(dense, TEXTS, output, **SMALL)
    saved = contents(work)
    other = tiny.save_dense(tmp_path / "other", seed=1, num_hidden_layers=2)
    for model, texts, options, message in [
        (dense, TEXTS, {"steps": 5}, "steps was 4 and is now 5"),
        (dense, TEXTS[1:], {}, "the text's checksum was"),
        (other, TEXTS, {}, "the model's checksum was"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(model, texts, output, **SMALL | options)
    with filelock.FileLock(work / "lock"), pytest.raises(InputError, match="another conversion"):
        convert(dense, TEXTS, output, **SMALL)
    assert contents(work) == saved
    (work / "checkpoint.pt").write_bytes(saved["checkpoint.pt"][:5000])
    with pytest.raises(InputError, match=r"(?s)cannot be read .*; remove .*out\.partial"):
        convert(dense, TEXTS, output, **SMALL)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "gemma2"}, [], "model type gemma2, which cannot be converted"),
        ({"model_type": "dsa_llama"}, [], "is converted already"),
        ({"architectures": ["LlamaModel"]}, [], "is a LlamaModel; convert takes a LlamaForCausal"),
        ({"model_type": "mistral", "architectures": None}, [], "sliding window, of 4096 tokens"),
        (
            {"model_type": "qwen2", "architectures": None}
            | {"use_sliding_window": True, "max_window_layers": 1},
            [],
            "sliding window",
        ),
        ({"head_dim": 96}, [], "head_dim is 96"),
        ({"hidden_size": "wide"}, [], "cannot load the configuration"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "has awq weights"),
        ({"max_position_embeddings": 200}, ["--length=256"], "the model's context is 200 tokens"),
        ({"vocab_size": 100}, [], "ids outside the model's vocabulary"),
        ({}, ["--top-k=0"], "top_k must be an integer of at least 1"),
        ({}, ["--top-k=4096"], "top_k must be at most 2048"),
        ({}, ["--steps=0"], "steps must be"),
        ({}, ["--length=4096"], "has 2,406 tokens of distinct text"),
        ({}, ["--data=missing"], "cannot read text from missing"),
        ({}, ["--output=model"], "model exists already"),
        ({}, ["--output=model/sparse"], "must lie outside model"),
        ({}, ["--output=mine"], "mine.partial is in the way"),
        ({}, ["--output=mine.partial/notes/out"], "cannot write to"),
        ({}, [], "model has no model.safetensors"),
    ],
)
def test_a_refusal_comes_before_the_weights_and_leaves_nothing(
    dense, data, tmp_path, monkeypatch, capfd, config, flags, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dense, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    Path("mine.partial").mkdir()
    Path("mine.partial/notes").touch()
    before = sorted(tmp_path.rglob("*"))
    assert main(["convert", "model", f"--data={data}", "--output=out", *FLAGS, *flags]) == 2
    assert message in capfd.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_model_without_its_tokenizer_is_refused(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(InputError, match="tokenizer"):
        convert(tmp_path, TEXTS, f"{tmp_path}-out", **SMALL)


@pytest.mark.gpu("portable")
def test_a_gpu_converts_on_the_kernels(tmp_path, caplog):
    source, output = tiny.save_dense(tmp_path / "dense", "qwen3_moe"), tmp_path / "out"
    report = convert(source, TEXTS, output, **SMALL | {"top_k": 64, "steps": 40, "queries": 96})
    assert sum(report.losses[-5:]) < 0.8 * sum(report.losses[:5])
    dense, sparse = report.held_out.dense, report.held_out.sparse[64]
    assert 0 < abs(math.log(sparse.perplexity / dense.perplexity)) < 0.5
    assert "slow PyTorch reference" not in caplog.text


@pytest.mark.parametrize(
    "fault", ["lacks 1 of the model's weights", "wrong shape for 1 of", "the loss is not finite"]
)
def test_faulty_weights_give_no_model(dense, tmp_path, fault):
    source = shutil.copytree(dense, tmp_path / "dense")
    weights = load_file(dense / "model.safetensors")
    weight = weights.pop(name := "model.layers.0.mlp.up_proj.weight")
    if "finite" in fault:
        weights[name] = weight * math.nan
    elif "shape" in fault:
        weights[name] = weight[1:].clone()
    save_file(weights, source / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(InputError, match=fault):
        convert(source, TEXTS, tmp_path / "out", **SMALL)
    assert os.listdir(tmp_path) == ["dense"]


def test_two_processes_train_on_the_mean_of_their_sequences(dense, data, tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Without GPUs, --multi_gpu starts the same processes on the CPU.
    launch = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}", "-m"]
    command = [dense, f"--data={data}", f"--output={tmp_path / 'two'}", "--steps=2", *FLAGS]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *launch,
            "dsa_backend.cli",
            "convert",
            *command,
        ],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and result.stdout.count("Wrote") == 1, result.stderr

    class Accumulating(training.Training):
        """One process that takes both sequences of each step."""

        def step(self, number):
            for sequence in (2 * number, 2 * number + 1):
                distillation = passes.DistillationPass(self._layout, self._queries(sequence))
                passes.run(self._decoder, self._tokens(sequence), distillation)
            for parameter in filter(lambda x: x.requires_grad, self._decoder.parameters()):
                parameter.grad /= 2
            self._optimizer.step(number, self._steps)
            self._unread.append(distillation.losses[0])

        def _input_norms(self):
            calibration = passes.CalibrationPass(self._layout)
            for sequence in (0, 1):
                passes.run(self._decoder, self._tokens(sequence), calibration)
            return torch.stack(calibration.norms).view(2, -1).mean(0)

    monkeypatch.setattr("dsa_backend.convert.conversion.Training", Accumulating)
    one = convert(dense, data, tmp_path / "one", top_k=16, length=128, needles=2, steps=2)
    ours, theirs = (load_file(tmp_path / x / "indexers.safetensors") for x in ("one", "two"))
    for name, weight in ours.items():
        assert (weight - theirs[name]).float().norm() < 1e-3 * weight.float().norm(), name
    two = json.loads((tmp_path / "two" / "conversion.json").read_text())
    assert two["held_out"]["dense"] == pytest.approx(asdict(one.held_out.dense))


def test_evaluation_takes_several_top_k_and_few_logits_at_once(uninterrupted, dense, monkeypatch):
    options = {"length": 128, "top_k": [8, 128], "sequences": 2, "needles": 0, "progress": False}
    whole = evaluate(uninterrupted[0], TEXTS, **options)
    assert whole.sequences == 2
    assert whole.sparse[128].perplexity == pytest.approx(whole.dense.perplexity, rel=1e-5)
    assert whole.sparse[8].perplexity != pytest.approx(whole.dense.perplexity, rel=1e-3)
    monkeypatch.setattr(evaluation, "_CHUNK_LOGITS", 258 * 10)
    chunked = evaluate(uninterrupted[0], TEXTS, **options)
    assert chunked.dense.perplexity == pytest.approx(whole.dense.perplexity, rel=1e-5)
    with pytest.raises(InputError, match="is not a converted model"):
        evaluate(dense, TEXTS)


def test_a_real_model_converts_and_finds_a_needle_only_with_the_keys_for_it(tmp_path):
    name, output = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out"
    texts = [Path(module.__file__).read_text() for module in (json, shutil)]
    options = SMALL | {"top_k": 128, "steps": 1, "share": 15, "needles": 0}
    report = convert(name, [text[:1000] for text in texts], output, **options).held_out
    assert report.sparse[128].perplexity == pytest.approx(report.dense.perplexity, rel=0.03)
    assert report.dense.perplexity < 100

    model, tokenizer = (x.from_pretrained(output) for x in (AutoModelForCausalLM, AutoTokenizer))
    rows = build_sequences([texts[0][:1000]], tokenizer, 64, 1)
    needle = hide_needle(tokenizer, rows, 0, 1)
    code = tokenizer.decode(needle.tokens[-needle.answer :])
    assert len(needle.tokens) == 64 and code.strip().isdigit()
    assert tokenizer.decode(needle.tokens).count(code) == 2
    result = evaluation.measure(model.float(), tokenizer, rows, [1], 1, progress=False)
    assert (result.dense.needles_found, result.sparse[1].needles_found) == (1, 0)


def test_no_layer_is_swapped_for_one_from_the_hub(dense):
    assert not load_model(dense, torch.device("cpu")).use_kernels

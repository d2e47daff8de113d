"""Selections from the embedded runner, beside the results file, and into a training pass."""

import io
import json
import os
import re
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsa_backend import cli, finetune
from dsa_backend.offline import Generator, InputError, Sampling
from dsa_backend.offline.small_model import save_model
from dsa_backend.selections import Selections
from serving_examples import rollouts
from tests.backend.finetune.stock import FAMILIES, examples, tiny_model
from tests.backend.models import tiny

PROMPTS = [{"prompt_token_ids": example["input_ids"]} for example in examples([30, 3, 19])]
ENGINE = {"engine": "embedded", "dtype": "float32", "max_model_len": 64}
ENGINE |= {"max_num_batched_tokens": 16}
ASKING = Sampling(max_tokens=4, ignore_eos=True, logprobs=0, selections=True)


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tiny_model(), tmp_path_factory.mktemp("model"))


def generate(folder, sampling=ASKING, prompts=PROMPTS, **options):
    with Generator(folder, **ENGINE) as generator:
        return generator.generate(prompts, sampling, progress=False, **options)


@torch.no_grad()
def mismatches(folder, results):
    """With and without replay, in a model whose indexers prefer the lowest scores."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    finetune.enable(model)
    for name, weight in model.named_parameters():
        if name.endswith(("weights_proj.weight", "indexer.proj.weight")):
            weight[-8 if ".proj" in name else 0 :] *= -1

    def mismatch(result, **options):
        ids = torch.tensor(result.prompt_token_ids + result.token_ids)
        logprobs = model(ids[None], **options).logits[0].log_softmax(1)[:-1]
        ours = logprobs.gather(1, ids[1:, None])[-len(result.token_ids) :, 0]
        return (ours - torch.tensor(result.logprobs)).abs().max()

    replayed = max(mismatch(result, dsa_indices=[result.selections]) for result in results)
    return replayed, mismatch(results[0])


@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
def test_a_replay_gives_the_runners_log_probabilities(family, tmp_path):
    if family in FAMILIES:
        folder = save_model(tiny_model(family), tmp_path)
    else:
        folder = tiny.save_converted(tmp_path / "model", family, top_k=8, dtype=torch.float32)
    *results, other = generate(folder, prompts=[*PROMPTS, PROMPTS[0] | {"selections": False}])
    assert other.selections is None and other.token_ids == results[0].token_ids
    replayed, anew = mismatches(folder, results)
    assert replayed < 1e-4 and anew > 1e-2


def test_a_run_that_ends_before_a_line_resumes_with_whole_selections(folder, tmp_path, monkeypatch):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "results.jsonl"
    prompts.write_text("\n".join(map(json.dumps, PROMPTS)))
    save = Selections.save

    def save_and_end(selections, path):
        save(selections, path)
        if len(os.listdir(path.parent)) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Selections, "save", save_and_end)
        generate(folder, output=output)
    assert len(output.read_text().splitlines()) == 1

    flags = ["--selections", "--max-tokens=4", "--ignore-eos", "--logprobs=0", "--no-progress"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    files = [f"--model={folder}", f"--prompts={prompts}", f"--output={output}"]
    assert cli.main(["generate", *files, *flags]) == 0
    names = [json.loads(line)["selections"] for line in output.read_text().splitlines()]
    assert len(names) == 3 and all(name.startswith("results.jsonl.selections/") for name in names)
    assert mismatches(folder, generate(folder, output=output))[0] < 1e-4

    (tmp_path / names[1]).unlink()
    with pytest.raises(InputError, match=f"{names[1]}, which are missing"):
        generate(folder, output=output)


def test_the_example_prints_the_mismatch_and_raises_its_objective(monkeypatch, capsys):
    monkeypatch.setattr(rollouts, "DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", ["rollouts.py", "--prompts=1", "--samples=2", "--tokens=16"])
    rollouts.main()
    out = capsys.readouterr().out
    assert 0 < float(re.search(r"with replay +mean (\S+)", out)[1]) < 0.02
    before, after = re.search(r"Objective: (\S+), and (\S+)", out).groups()
    assert float(after) > float(before)


def test_selections_that_would_be_lost_are_refused(folder, tmp_path):
    for output in (io.StringIO(), os.devnull):
        with pytest.raises(InputError, match="--output must be a file"):
            generate(folder, output=output)
    generate(folder, vars(ASKING) | {"selections": False}, output=tmp_path / "results")
    with pytest.raises(InputError, match="selections was the default, and is now True"):
        generate(folder, output=tmp_path / "results")

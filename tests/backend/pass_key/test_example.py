"""The example that trains the shipped model, for a few steps."""

import functools
import json
import random

import pytest
import torch
from safetensors.torch import load_file

from dsa_backend.offline import DEFAULT_MODEL
from serving_examples.pass_key import model, task, train

SHORT = {"steps": 2, "batch_tokens": 170, "lengths": lambda _: (170, 170)}
STAGES = [stage._replace(**SHORT) for stage in train.STAGES]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_stage_trains_its_part_and_a_rerun_continues(device, tmp_path, monkeypatch, capsys):
    quick_recall = functools.partial(model.indexer_recall, prompts=1, length=200)
    monkeypatch.setattr(train, "indexer_recall", quick_recall)
    train.train(tmp_path, STAGES, device)
    _, (dense, _), (warm, _), (sparse, history) = (
        torch.load(path) for path in sorted(tmp_path.glob("*.pt"), key=lambda path: len(path.name))
    )
    assert all(torch.equal(weight, warm[name]) for name, weight in dense.items())
    assert all(".indexer." in name for name in warm.keys() - dense.keys())
    assert not any(torch.equal(weight, warm[name]) for name, weight in sparse.items())
    before, *_, after = (record["recall"] for record in history if record["stage"] == "warmup")
    assert before != after
    assert "Indexer warm-up" in (tmp_path / "training.svg").read_text()

    saved = load_file(tmp_path / "model" / "model.safetensors")
    assert all(torch.equal(saved[name], weight.bfloat16()) for name, weight in sparse.items())
    shipped = load_file(DEFAULT_MODEL / "model.safetensors")
    assert {n: w.shape for n, w in saved.items()} == {n: w.shape for n, w in shipped.items()}

    capsys.readouterr()
    train.train(tmp_path, [*STAGES[:-1], STAGES[-1]._replace(steps=1)], device)
    lines = capsys.readouterr().out.splitlines()
    assert {json.loads(line)["stage"] for line in lines if line.startswith("{")} == {"sparse"}


def test_recall_tells_trained_indexers_from_new_ones():
    weights = load_file(DEFAULT_MODEL / "model.safetensors")
    rest = {name: weight for name, weight in weights.items() if ".indexer." not in name}
    torch.manual_seed(0)
    trained, new = (model.indexer_recall(model.build(w), prompts=1) for w in (weights, rest))
    assert max(new) < 0.6 and min(trained) > 0.9


def test_a_prompt_fits_and_states_its_key_once():
    rng = random.Random(0)
    for length in range(train.SHORTEST, train.LONGEST, 3):
        problem = task.draw_problem(rng, length)
        assert length - 50 < len(problem.prompt) <= length
        assert problem.prompt.count(task.CUE) == 2 and problem.prompt.endswith(task.CUE)
        assert task.CUE + problem.answer in problem.prompt


def test_the_shipped_model_is_small_and_complete():
    sizes = {path.name: path.stat().st_size for path in DEFAULT_MODEL.iterdir()}
    assert "tokenizer.json" in sizes and sum(sizes.values()) <= 3_500_000

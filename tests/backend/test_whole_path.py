"""From a dense model to a tuned sparse one that serves: convert, load, LoRA, merge, generate."""

import json
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsa_backend import finetune
from dsa_backend.cli import main
from tests.backend.models import tiny

TEXTS = ["".join(random.Random(seed).choices("abcdefgh ", k=400)) for seed in range(6)]
PROMPTS, ANSWERS = [text[:40] for text in TEXTS[:2]], ["Yes", "No!"]  # far beyond top-k


def write_lines(path, field, values):
    path.write_text("".join(json.dumps({field: value}) + "\n" for value in values))
    return path


def generate(model, prompts):
    output = model.with_suffix(".jsonl")
    flags = ["--engine=embedded", "--max-tokens=3", "--max-num-batched-tokens=32"]
    flags += ["--max-model-len=64", f"--model={model}", f"--prompts={prompts}"]
    assert main(["generate", *flags, f"--output={output}"]) == 0
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["index"])
    return [result["text"] for result in results]


def test_a_converted_model_serves_what_lora_taught_it(tmp_path):
    dense = tiny.save_dense(tmp_path / "dense", "qwen3", num_hidden_layers=2)
    converted, tuned = tmp_path / "converted", tmp_path / "tuned"
    data = write_lines(tmp_path / "texts.jsonl", "text", TEXTS)
    flags = ["--top-k=16", "--length=128", "--steps=2", "--needles=0", f"--data={data}"]
    assert main(["convert", str(dense), *flags, f"--output={converted}"]) == 0
    prompts = write_lines(tmp_path / "prompts.jsonl", "prompt", PROMPTS)
    assert not set(generate(converted, prompts)) & set(ANSWERS)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(converted)
    model = AutoModelForCausalLM.from_pretrained(converted, dtype=torch.float32)
    indexer = model.model.layers[1].self_attn.indexer
    before = indexer.proj.weight.detach().clone()
    model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    finetune.enable(model)
    ids = torch.tensor(tokenizer([p + a for p, a in zip(PROMPTS, ANSWERS, strict=True)]).input_ids)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(25):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.merge_and_unload().save_pretrained(tuned)
    tokenizer.save_pretrained(tuned)

    saved = AutoModelForCausalLM.from_pretrained(tuned).model.layers[1].self_attn.indexer
    assert torch.equal(saved.proj.weight, indexer.proj.weight)
    assert not torch.equal(saved.proj.weight, before)
    assert generate(tuned, prompts) == ANSWERS

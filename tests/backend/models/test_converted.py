"""Converted models in transformers, against the stock model with masks."""

import copy
import importlib
import json
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import dsa_backend.models
from tests.backend.models import oracle, tiny

TOP_K = 8
CLOSE = {"atol": 2e-4, "rtol": 0}


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def folders(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "model"
    tiny.save_converted(folder, request.param, top_k=TOP_K)
    return folder, folder.with_name("model-dense")


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """The model and its oracle."""
    folder = tiny.save_converted(tmp_path_factory.mktemp("one") / "model", "qwen3", top_k=TOP_K)
    return load(folder), oracle.load(folder, folder.with_name("model-dense"))


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)


def tokens(length, seed=0):
    return torch.randint(32, 127, (length,), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids, **inputs):
    return model(ids[None], **inputs).logits[0]


def test_it_attends_to_what_the_format_selects(folders):
    ids, model = tokens(48), load(folders[0])
    sparse, dense = logits(model, ids), logits(load(folders[1]), ids)
    assert_close(sparse, logits(oracle.load(*folders), ids), **CLOSE)
    assert_close(sparse[:TOP_K], dense[:TOP_K], **CLOSE)
    assert (sparse - dense)[2 * TOP_K :].abs().amax(1).min() > 0.1
    assert_close(logits(load(folders[0], index_topk=48), ids), dense, **CLOSE)


def test_saving_and_copying_keep_the_indexers(folders, tmp_path):
    ids, model = tokens(32), load(folders[0])
    assert model.config._experts_implementation == load(folders[1]).config._experts_implementation
    model.save_pretrained(tmp_path)
    names = json.loads((folders[0] / "model.safetensors.index.json").read_text())["weight_map"]
    assert load_file(tmp_path / "model.safetensors").keys() == names.keys()
    before, after = (json.loads((x / "config.json").read_text()) for x in (folders[0], tmp_path))
    assert before | {"dtype": "float32"} == after
    for other in (load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other, ids), logits(model, ids))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_no_attention_setting_makes_it_dense(qwen3, implementation):
    model, ids = copy.deepcopy(qwen3[0]), tokens(24)
    model.set_attn_implementation(implementation)
    assert_close(logits(model, ids), logits(qwen3[1], ids), **CLOSE)
    with pytest.raises(RuntimeError, match="only as a part of its model"):
        model.model.forward(ids[None])  # skips the hooks


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 24), min_size=2, max_size=3),
    form=st.sampled_from(["left", "right", "positions", "numbered mask", "bounds"]),
)
def test_each_sequence_of_a_batch_is_as_it_is_alone(qwen3, lengths, form):
    model, stock = qwen3
    sequences = [tokens(length, seed) for seed, length in enumerate(lengths)]
    # Later positions change FP8's rounding, so the oracle gets the same ones.
    positions = [torch.arange(length) for length in lengths]
    if form in ("left", "right"):
        ids, position_ids = (
            torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side=form)
            for x in (sequences, positions)
        )
        inputs = {"attention_mask": ids != 0, "position_ids": position_ids}
    else:
        ids, counts = torch.cat(sequences)[None], torch.tensor(lengths)
        inputs = {
            "positions": {"position_ids": torch.cat(positions)[None]},
            "numbered mask": {"attention_mask": torch.repeat_interleave(counts)[None] + 1},
            "bounds": {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0)},
        }[form]
        if form != "positions":
            positions = torch.arange(sum(lengths)).split(lengths)
    with torch.no_grad():
        together = model(ids, **inputs).logits[ids != 0]
    pairs = zip(sequences, positions, strict=True)
    alone = torch.cat([logits(stock, x, position_ids=p[None]) for x, p in pairs])
    assert_close(together, alone, **CLOSE)


def test_generating_with_a_cache_matches_whole_passes(qwen3):
    model, stock = qwen3
    prompts = [tokens(20), tokens(5, seed=1)]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")
    options = {"attention_mask": ids != 0, "max_new_tokens": 8, "do_sample": False}
    result = model.generate(ids, output_logits=True, return_dict_in_generate=True, **options)
    for row, steps in zip(result.sequences, torch.stack(result.logits, 1), strict=True):
        assert_close(steps, logits(stock, row[row != 0][:-1])[-8:], **CLOSE)
    beams = [model.generate(ids, num_beams=3, use_cache=x, **options) for x in (True, False)]
    assert torch.equal(*beams)
    with pytest.raises(ValueError, match="must be a DynamicCache"):
        model.generate(ids, cache_implementation="static", **options)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_match_with_and_without_checkpointing(qwen3, reentrant):
    (model, stock), ids = (copy.deepcopy(qwen3[0]).train(), qwen3[1]), tokens(32)[None]
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock.zero_grad()
    for each in (model, stock):
        each(ids, labels=ids, use_cache=False).loss.backward()
    for name, parameter in stock.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_within_top_k_low_precision_errs_no_more_than_the_original(tmp_path, precision):
    folder, ids = tiny.save_converted(tmp_path / "model", "qwen3"), tokens(40)
    dtype = "float32" if precision == "autocast" else precision
    exact = logits(load(f"{folder}-dense"), ids)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        ours, stock = (logits(load(x, dtype=dtype), ids) for x in (folder, f"{folder}-dense"))
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dsa_format_version": 2}, "dsa_format_version 2.*upgrade dsa-backend"),
        ({"indexer_types": ["full"] * 3}, r"lacks 3 indexer weights, such as model\.layers\.1"),
        ({"indexer_types": ["full", "shared", "shared"]}, "has no layer in its indexer_types"),
        ({"indexer_types": ["shared", "full", "full"]}, "first layer has no indexer"),
        ({"index_n_heads": 4}, "has the wrong shape for 2 indexer weights"),
        ({"index_topk": 0}, "index_topk must be at least 1"),
        ("model.layers.2.self_attn.indexer.k_norm.bias", "lacks 1 indexer weights"),
    ],
)
def test_a_damaged_folder_does_not_load(tmp_path, change, message):
    folder = tiny.save_converted(tmp_path / "model")
    if isinstance(change, dict):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        weights = {n: w.clone() for n, w in load_file(folder / "indexers.safetensors").items()}
        del weights[change]
        save_file(weights, folder / "indexers.safetensors")
    with pytest.raises(ValueError, match=message):
        load(folder, ignore_mismatched_sizes=True)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gpu_generates_on_the_kernels(family, tmp_path, caplog):
    folder, source = tiny.save_converted(tmp_path / "model", family), tmp_path / "model-dense"
    model, prompt = load(folder, dtype=torch.bfloat16).cuda(), tokens(400)[None].cuda()
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True}
    result = model.generate(prompt, return_dict_in_generate=True, **options)
    ids = result.sequences[0, :-1].cpu()
    sparse, dense = (logits(x, ids)[-8:] for x in (oracle.load(folder, source), load(source)))
    # BF16 swaps a few keys near the threshold; a wrong selection would be as far off as dense is.
    assert (torch.cat(result.logits).cpu() - sparse).norm() < 0.5 * (dense - sparse).norm()
    assert "slow PyTorch reference" not in caplog.text


def test_importing_the_package_first_registers_it_later():
    script = """
import sys, dsa_backend
assert not {"torch", "transformers"} & sys.modules.keys()
from transformers import LlamaConfig, CONFIG_MAPPING
assert "dsa_llama" in CONFIG_MAPPING and "dsa_kernels" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_it_does_not_load_until_the_package_is_imported(tmp_path, monkeypatch):
    folder = tiny.save_converted(tmp_path / "model")
    monkeypatch.setattr(CONFIG_MAPPING, "_extra_content", {})
    with pytest.raises(ValueError, match="dsa_llama"):
        load(folder)
    dsa_backend.models.register.cache_clear()
    importlib.reload(dsa_backend)
    assert type(load(folder)).__name__ == "DsaLlamaForCausalLM"

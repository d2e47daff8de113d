"""What fine-tuning cannot do is refused by name, and FP8 checkpoints have a way in."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    FineGrainedFP8Config,
    StaticCache,
)

from dsa_backend import finetune
from tests.backend.finetune import stock
from tests.backend.finetune.stock import tiny_model
from tests.backend.offline.oracle import FP8, save_in_fp8

IDS = torch.arange(12).view(2, 6)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"stage": "dense"}, "'warmup' or 'sparse'"),
        ({}, {"indexer_loss_weight": -1}, "indexer_loss_weight"),
        ({}, {"indexer_loss_weight": float("nan")}, "indexer_loss_weight"),
        ({}, {"stage": "warmup", "indexer_loss_weight": 0}, "train nothing"),
        ({}, {"accumulation_steps": 0}, "accumulation_steps"),
        ({}, {"accumulation_steps": 2.5}, "accumulation_steps"),
        ({"kv_lora_rank": 256}, {}, "kv_lora_rank is 256"),
        ({"attention_dropout": 0.1}, {}, "attention_dropout"),
        ({"quantization_config": FP8}, {}, r"fp8 weights.*dequantize=True"),
        ({"quantization_config": FineGrainedFP8Config()}, {}, "has fp8 weights"),
    ],
)
def test_a_refused_model_is_left_as_it_was(overrides, options, message):
    model = tiny_model(**overrides).eval()
    before = model(IDS).logits
    with pytest.raises(ValueError, match=message):
        finetune.enable(model, **options)
    assert torch.equal(model(IDS).logits, before)


def test_other_models_are_refused():
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    with pytest.raises(ValueError, match="not llama"):
        finetune.enable(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)))
    with pytest.raises(ValueError, match="AutoModelForCausalLM, not a DeepseekV32Model"):
        finetune.enable(tiny_model().model)
    model = tiny_model()
    for model_type, message in [("kimi_linear", "delta attention"), ("hy_v4", "gated output")]:
        model.config = AutoConfig.for_model(model_type)
        with pytest.raises(ValueError, match=f"does not support .*: it has {message}"):
            finetune.enable(model)


def test_fp16_is_refused():
    model = tiny_model()
    finetune.enable(model)
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="loss scaling"):
        model(IDS)
    Accelerator(mixed_precision="fp16", cpu=True)
    with pytest.raises(ValueError, match="loss scaling"):
        model(IDS)
    AcceleratorState._reset_state()
    with pytest.raises(ValueError, match="loss scaling"):
        model.half()(IDS)


@pytest.mark.parametrize(
    ("stage", "arguments", "message"),
    [
        ("sparse", {"attention_mask": torch.ones(2, 1, 6, 6)}, r"must be \[2, 6\]"),
        ("sparse", {"attention_mask": torch.zeros(2, 6)}, "no tokens"),
        ("sparse", {"cu_seq_lens_q": torch.tensor([0, 6])}, "12 tokens"),
        ("sparse", {"output_attentions": True}, "output_attentions"),
        ("sparse", {"dsa_indices": torch.zeros(2, 6, 8).int()}, "2 indexers"),
        ("sparse", {"dsa_indices": torch.zeros(2, 6, 2, 8)}, "not torch.float32"),
        ("warmup", {"dsa_indices": torch.zeros(2, 6, 2, 8).int()}, "no dsa_indices"),
        ("warmup", {"use_cache": True}, "sparse stage to generate"),
    ],
)
def test_bad_calls(stage, arguments, message):
    model = tiny_model()
    finetune.enable(model, stage=stage)
    with pytest.raises(ValueError, match=message):
        model(IDS, **arguments)


def test_v4_refuses_other_widths_and_a_foreign_cache():
    with pytest.raises(ValueError, match="head_dim is 256"):
        finetune.enable(tiny_model("deepseek_v4", head_dim=256))
    model = tiny_model("deepseek_v4").eval()
    cache = DynamicCache(config=model.config)
    model(IDS, past_key_values=cache)
    finetune.enable(model)
    with pytest.raises(ValueError, match="filled before the model was switched"):
        model(IDS, past_key_values=cache)


def test_a_static_cache_is_refused():
    model = tiny_model().eval()
    finetune.enable(model)
    with pytest.raises(ValueError, match="not a StaticCache"):
        model(IDS, past_key_values=StaticCache(model.config, max_cache_len=16))


def test_warming_up_frozen_indexers_is_refused():
    model = tiny_model().requires_grad_(False)
    finetune.enable(model, stage="warmup")
    with pytest.raises(ValueError, match="all are frozen"):
        model(IDS, labels=IDS)


@pytest.mark.stock_comparison
def test_a_dequantised_fp8_checkpoint_trains(tmp_path):
    rounded = tiny_model()
    folder = save_in_fp8(rounded, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    stock.enable_unrounded(model)
    examples = stock.examples()
    stock.assert_same(
        stock.gradients(model, model(**stock.padded(examples)).loss),
        stock.gradients(rounded, sum(stock.losses(rounded, examples))),
    )
    model.save_pretrained(tmp_path / "tuned")
    assert "quant" not in (tmp_path / "tuned" / "config.json").read_text()

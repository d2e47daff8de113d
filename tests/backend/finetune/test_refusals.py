"""What fine-tuning cannot do is refused by name, and FP8 checkpoints have a way in."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DynamicCache,
    FineGrainedFP8Config,
    StaticCache,
)

from dsa_backend import finetune
from dsa_backend.offline.small_model import save_checkpoint
from tests.backend.finetune import stock
from tests.backend.finetune.stock import tiny_model

IDS = torch.arange(12).view(2, 6)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"stage": "dense"}, "'warmup' or 'sparse'"),
        ({}, {"indexer_loss_weight": -1}, "indexer_loss_weight"),
        ({}, {"indexer_loss_weight": float("nan")}, "indexer_loss_weight"),
        ({}, {"stage": "warmup", "indexer_loss_weight": 0}, "train nothing"),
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


def test_v4_refuses_other_widths_routers_in_the_warm_up_and_a_foreign_cache():
    with pytest.raises(ValueError, match="head_dim is 256"):
        finetune.enable(tiny_model("deepseek_v4", head_dim=256))
    model = tiny_model("deepseek_v4").eval()
    cache = DynamicCache(config=model.config)
    model(IDS, past_key_values=cache)
    finetune.enable(model)
    with pytest.raises(ValueError, match="filled before the model was switched"):
        model(IDS, past_key_values=cache)
    finetune.enable(model, stage="warmup")
    with pytest.raises(ValueError, match="output_router_logits"):
        model(IDS, output_router_logits=True)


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


def test_a_dequantised_fp8_checkpoint_trains(tmp_path):
    folder = save_checkpoint(tmp_path, dtype=torch.float32, **stock.TINY)
    weights, rounded = load_file(folder / "model.safetensors"), tiny_model()
    for name, parameter in rounded.named_parameters():
        if ".layers." in name and parameter.ndim == 2 and "weights_proj" not in name:
            weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([n // 32 for n in parameter.shape], 1 / 64)
            parameter.data = weights[name].float() / 64
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    finetune.enable(model)
    examples = stock.examples()
    stock.assert_same(
        stock.gradients(model, model(**stock.padded(examples)).loss),
        stock.gradients(rounded, sum(stock.losses(rounded, examples))),
    )

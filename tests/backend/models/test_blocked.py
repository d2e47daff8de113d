"""The descriptions of the families that select blocks, against transformers' modules."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_backend import models
from dsa_backend.models import support
from tests.backend.vllm import blocked


@pytest.mark.parametrize(
    ("model_type", "kinds", "selection"),
    [
        (blocked.MINIMAX, ["grouped", "blocked", "blocked"], (2, 16, 128)),
        (blocked.QWEN, ["blocked", "delta", "blocked"], (4, 512, 4)),
    ],
)
def test_a_description_fits_the_modules(model_type, kinds, selection):
    config = AutoConfig.for_model(model_type, **blocked.FAMILIES[model_type])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).model
    layers = models.describe(config)
    assert [layer.kind for layer in layers] == kinds
    layer, attention = layers[2], model.layers[2].self_attn
    assert (layer.indexer.heads, layer.indexer.top_k, layer.block) == selection
    assert layer.heads * layer.value_width == attention.o_proj.in_features
    assert layer.kv_heads * layer.key_width == attention.k_proj.out_features
    assert layer.rotary.width == 2 * model.rotary_emb.inv_freq.shape[-1] == 64
    with pytest.raises(ValueError, match=r"fine-tuning does not support .*blocked attention"):
        support.describe(config, "fine-tuning", ("latent", "compressed", "grouped", "delta"))

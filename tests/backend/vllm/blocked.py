"""Small checkpoints of the models that select blocks, with the real widths, blocks and budgets."""

import json
import re
from unittest import mock

from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from dsa_backend.offline import small_model

MINIMAX, QWEN = "minimax_m3_vl_text", "qwen4_exp_text"
FAMILIES = {
    MINIMAX: {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense"] * 3,
        "num_attention_heads": 32,  # a rank of two
        "num_key_value_heads": 2,
        "index_n_heads": 2,
        "dense_intermediate_size": 512,
        "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.5},
    },
    QWEN: {
        "num_hidden_layers": 3,
        "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "hidden_size": 2048,  # at which vLLM's hyper-connection kernels are tuned
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 128,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "rope_parameters": {
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}
_ARCHITECTURES = {MINIMAX: "MiniMaxM3SparseForCausalLM", QWEN: "Qwen4ExpForCausalLM"}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
_TOWERS = {
    MINIMAX: {"vision_config": _TOWER | {"num_hidden_layers": 1}, "projector_hidden_size": 64},
    QWEN: {"vision_config": _TOWER | {"depth": 1, "out_hidden_size": 128}},
}


def build_model(family, **config):
    with mock.patch.dict(small_model._FAMILIES, FAMILIES):
        model = small_model.build_model(family, **config)
    # These norms multiply by one more than their weight. The queries' keeps its gain of two, at
    # which attention is sharp enough to show the selection.
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight") and not name.endswith(
            ("attn.q_norm.weight", "attn.norm.weight")
        ):
            weight -= 1
    return model


def save_checkpoint(folder, family, **config):
    """The text model alone, under the publishers' names."""
    model = build_model(family, **config)
    fields = model.config.to_dict() | {"architectures": [_ARCHITECTURES[family]]}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(fields | {"dtype": "bfloat16"}))
    save_file(_published(model), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def save_with_vision(folder, family, **config):
    """As the models are released, with a small tower, and as transformers saves them."""
    text = build_model(family, **config)
    outer = AutoConfig.for_model(
        family.removesuffix("_text"), text_config=text.config, **_TOWERS[family]
    )
    model = AutoModelForImageTextToText.from_config(outer, dtype=text.dtype)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    small_model.build_tokenizer().save_pretrained(folder)
    return folder


def _published(model):
    weights = {}
    for name, weight in model.state_dict().items():
        if model.config.model_type == MINIMAX:
            name = re.sub(r"indexer\.", "index_", name)
        if name.endswith("mlp.gate_up_proj.weight"):
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                weights[name.replace("gate_up", part)] = half.clone()
        else:
            weights[name] = weight
    return weights

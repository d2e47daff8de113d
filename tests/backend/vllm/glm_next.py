"""A small GLM without RoPE in transformers, in the real checkpoint's form, with a vision tower."""

import json

import torch
from safetensors.torch import load_file
from torch import nn

from dsa_backend.offline import small_model
from tests.backend.vllm import checkpoints

ARCHITECTURE = "Glm5NextForConditionalGeneration"
_TEXT = small_model._COMMON | {
    "pad_token_id": None,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "linear_num_heads": 8,
    "n_routed_experts": 8,
    "index_kpool": 4,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
}
_VISION = {"depth": 1, "hidden_size": 128, "num_heads": 2, "intermediate_size": 64}
_VISION["projection_intermediate_size"] = 64
# What transformers takes for granted, and stock vLLM reads.
_FOR_STOCK = {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}


def build(seed=0, dtype=torch.bfloat16, **config):
    from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration

    text = _TEXT | config
    layers = len(text["layer_types"])
    text |= {"num_hidden_layers": layers, "mlp_layer_types": ["dense"] * layers}
    text["num_key_value_heads"] = text["num_attention_heads"]
    vision = _VISION | {"out_hidden_size": text["hidden_size"]}
    both = Glm5NextConfig(text_config=text, vision_config=vision)
    model = Glm5NextForConditionalGeneration._from_config(both, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            parameter.copy_(small_model._draw_weight(name, parameter.shape, generator).bfloat16())
    return model.eval().requires_grad_(False)


def save(folder, for_stock=True, **config):
    build(**config).save_pretrained(folder)
    if for_stock:
        _update_text(folder, load_file(folder / "model.safetensors"), **_FOR_STOCK)
    return folder


class Text(nn.Module):
    """The text model and the head, named as `oracle` expects them."""

    def __init__(self, **config):
        super().__init__()
        whole = build(dtype=torch.float32, **config)
        self.model, self.lm_head = whole.model.language_model, whole.lm_head

    @property
    def device(self):
        return self.lm_head.weight.device


class Draft(nn.Module):
    """Its multi-token-prediction layer: sparse attention and an MLP, without hyper-connections."""

    read = staticmethod(checkpoints.hidden_states)

    def __init__(self, **config):
        super().__init__()
        self.model = Text(seed=1, **config | {"layer_types": ["indexed_attention"]})
        width = self.model.model.config.hidden_size
        self.enorm, self.hnorm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.eh_proj = checkpoints._projection(2 * width, width, seed=1)

    def advance(self, embeddings, states):
        layer, first = self.model.model.layers[0], checkpoints._without_first(embeddings)
        x = self.eh_proj(torch.cat((self.enorm(first), self.hnorm(states)), dim=-1))[None]
        counts = torch.arange(x.shape[1] + 1, device=x.device)[None]
        x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=counts)[0]
        state = self.model.model.norm(x + layer.mlp(layer.post_attention_layernorm(x)))[0, -1]
        return state, state

    def add_to(self, folder):
        weights, body = load_file(folder / "model.safetensors"), self.model.model
        layers = json.loads((folder / "config.json").read_text())["text_config"]["layer_types"]
        own = {name: x for name, x in self.state_dict().items() if not name.startswith("model.")}
        own |= {name: x for name, x in body.layers[0].state_dict().items() if "_hc." not in name}
        own["shared_head.norm.weight"] = body.norm.weight
        dtype = weights["lm_head.weight"].dtype
        for name, weight in own.items():
            weights[f"model.language_model.layers.{len(layers)}.{name}"] = weight.to(dtype)
        _update_text(folder, weights, num_nextn_predict_layers=1)


def _update_text(folder, weights, **fields):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    checkpoints._rewrite(folder, weights, text_config=text | fields)

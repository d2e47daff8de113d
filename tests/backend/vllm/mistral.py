"""A small Mistral Large 4: transformers' text model, and its checkpoint in Mistral's format."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModel

from dsa_backend.offline import small_model

# The second layer has no RoPE and shares a selection, and the third shares the first one's cache.
_CONFIG = {
    "vocab_size": 258,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 3,
    "no_rope_layers": [1, 0, 1],
    "indexer_types": ["full", "shared", "full"],
    "kv_source_layers": [0, 1, 0],
    "max_position_embeddings": 65536,
}
_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.rotary_emb": "lerope",
    "lm_head": "output",
    "model.": "",
    "softmax_scaling.scale": "ssmax.s",
    "softmax_scaling.bias": "ssmax.b",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


class Mistral(nn.Module):
    """transformers puts a head only on the model with a vision tower."""

    def __init__(self, dtype=torch.bfloat16, q_lora_rank=None, **overrides):
        super().__init__()
        values = _CONFIG | overrides
        values["num_key_value_heads"] = values["num_attention_heads"]
        values["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
        self.config = AutoConfig.for_model("mistral_large4_text", **values)
        self.model = AutoModel.from_config(self.config, dtype=torch.float32)
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)
        self.eval().requires_grad_(False)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in sorted(self.named_parameters()):
            weight = small_model._draw_weight(name, parameter.shape, generator)
            if name.endswith(("softmax_scaling.scale", "alpha")):
                weight *= 0.2
            parameter.copy_((weight + name.endswith("softmax_scaling.bias")).bfloat16())
        self.to(dtype)

    @property
    def device(self):
        return self.model.device

    def save(self, folder):
        folder.mkdir(parents=True)
        weights = {_mistral_name(name): weight for name, weight in self.state_dict().items()}
        save_file(weights, folder / "consolidated.safetensors")
        (folder / "params.json").write_text(json.dumps(self._parameters_file(), indent=2))
        small_model.build_tokenizer().save_pretrained(folder)
        return folder

    def _parameters_file(self):
        config = self.config
        kept = ("vocab_size", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        indexer = ("index_topk", "index_n_heads", "index_head_dim")
        return {name: getattr(config, name) for name in (*kept, "max_position_embeddings")} | {
            "dim": config.hidden_size,
            "hidden_dim": config.intermediate_size,
            "n_layers": config.num_hidden_layers,
            "n_heads": config.num_attention_heads,
            "n_kv_heads": config.num_attention_heads,
            "norm_eps": config.rms_norm_eps,
            "q_lora_rank": None,
            "rope_theta": config.rope_parameters["rope_theta"],
            "lerope": True,
            "ssmax_scaling": True,
            "nope": ",".join("rope" if rope else "nope" for rope in config.no_rope_layers),
            "kv_sharing": {"source_layers_str": ",".join(map(str, config.kv_source_layers))},
            "dsa": {name: getattr(config, name) for name in indexer}
            | {
                "index_sharing": ",".join(config.indexer_types),
                "indexer_match_nope": True,
                "indexer_norm_eps": 1e-6,
                "indexer_ssmax_scaling": True,
            },
        }


def _mistral_name(name):
    """vLLM takes the remaining names as they are."""
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    return name

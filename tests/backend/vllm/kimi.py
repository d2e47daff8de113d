"""A small Kimi K3.1, which transformers lacks: its Kimi Linear, with gates and an indexer added.

The checkpoint has the real one's form, without a vision tower, attention residuals or experts.
"""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_backend.offline import small_model

_BOUND = -5.0
_CONFIG = {
    "vocab_size": 258,
    "hidden_size": 512,
    "intermediate_size": 512,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_attention_heads": 12,
    "linear_num_heads": 12,
    "index_n_heads": 32,
    "index_topk": 2048,
    "max_position_embeddings": 65536,
    "rms_norm_eps": 1e-6,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}


class Indexer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.index_topk, self.heads = config.index_topk, config.index_n_heads
        self.wq_b = nn.Linear(config.q_lora_rank, self.heads * 128, bias=False)
        self.wk = nn.Linear(config.hidden_size, 128, bias=False)
        self.weights_proj = nn.Linear(config.hidden_size, self.heads, bias=False)
        self.k_norm = nn.LayerNorm(128, eps=config.rms_norm_eps)

    def forward(self, hidden, latent, mask):
        """The mask's width says how many of the earlier calls' keys belong to this text."""
        new, past = self.k_norm(self.wk(hidden)), mask.shape[3] - hidden.shape[1]
        self.keys = torch.cat((self.keys[:, :past], new), dim=1) if past else new
        q = self.wq_b(latent).unflatten(2, (self.heads, 128))
        scores = torch.matmul(q, self.keys.mT[:, None]).relu()
        scores = (scores * self.weights_proj(hidden)[..., None]).sum(2) + mask[:, 0]
        return scores.topk(min(self.index_topk, scores.shape[2])).indices


def _make_sparse(attention, config):
    attention.indexer = Indexer(config)
    attention.g_proj = nn.Linear(config.hidden_size, attention.o_proj.in_features, bias=False)
    gates = []

    def select(_, arguments, options):
        hidden, mask = options["hidden_states"], options["attention_mask"]
        chosen = attention.indexer(
            hidden, attention.q_a_layernorm(attention.q_a_proj(hidden)), mask
        )
        gates.append(attention.g_proj(hidden).sigmoid())
        hiding = torch.full_like(mask, -torch.inf).scatter_(3, chosen[:, None], 0)
        return arguments, options | {"attention_mask": mask + hiding}

    attention.register_forward_pre_hook(select, with_kwargs=True)
    attention.o_proj.register_forward_pre_hook(lambda _, x: x[0] * gates.pop())


def _bound_gates(layer, config):
    layer.g_a_proj = nn.Identity()
    layer.g_b_proj = nn.Linear(config.hidden_size, layer.qkv_dim, bias=False)
    layer.o_norm.variance_epsilon, gate = 1e-5, layer.forget_gate

    def log_decay(hidden):
        logits = (gate.f_b_proj(gate.f_a_proj(hidden)) + gate.dt_bias).unflatten(2, (-1, 128))
        return _BOUND * (gate.A_log.exp() * logits).sigmoid()

    gate.forward = log_decay


def Text(**fields):
    fields = _CONFIG | fields
    layers = len(fields["layer_types"])
    fields |= {"num_hidden_layers": layers, "first_k_dense_replace": layers}
    fields |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = AutoConfig.for_model("kimi_linear", num_key_value_heads=None, **fields)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float()
    for layer, kind in zip(model.model.layers, config.layer_types, strict=True):
        (_bound_gates if kind == "linear_attention" else _make_sparse)(layer.self_attn, config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            parameter.copy_(small_model._draw_weight(name, parameter.shape, generator).bfloat16())
    return model.eval().requires_grad_(False)


def save(folder, dtype=torch.bfloat16, **fields):
    weights = {}
    for name, weight in Text(**fields).state_dict().items():
        name = "language_model." + name.replace("forget_gate.", "").replace("g_b_proj", "g_proj")
        if "conv1d" in name:
            for letter, part in zip("qkv", weight.chunk(3), strict=True):
                weights[name.replace("conv1d", f"{letter}_conv1d")] = part.clone()
        else:
            weights[name] = weight.to(dtype)
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    text = _CONFIG | fields
    kinds = dict(enumerate(text.pop("layer_types"), 1))
    sparse = [number for number, kind in kinds.items() if kind == "full_attention"]
    text["linear_attn_config"] = {
        "kda_layers": [number for number in kinds if number not in sparse],
        "full_attn_layers": sparse,
        "num_heads": text.pop("linear_num_heads"),
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": _BOUND,
        "use_full_rank_gate": True,
    }
    text["dsa_config"] = {
        "dsa_layers": sparse,
        "index_topk": text.pop("index_topk"),
        "index_num_heads": text.pop("index_n_heads"),
        "index_head_dim": 128,
        "index_k_norm_type": "layernorm",
    }
    text |= {"num_hidden_layers": len(kinds), "mla_use_nope": True, "mla_use_output_gate": True}
    config = {
        "model_type": "kimi_k31",
        "architectures": ["KimiK31ForConditionalGeneration"],
        "dtype": str(dtype).removeprefix("torch."),
        "text_config": text,
        "vision_config": {"vt_num_hidden_layers": 1},
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder

"""A converted model from its documented format alone: the stock model, masked in each layer."""

import json

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def load(converted, dense):
    """Return the FP32 model in `dense`, which attends as `converted` selects, in one sequence."""
    config = json.loads((converted / "config.json").read_text())
    weights = load_file(converted / "indexers.safetensors")
    model = AutoModelForCausalLM.from_pretrained(
        dense, dtype=torch.float32, attn_implementation="eager"
    )
    masks = []

    def mask_attention(module, args, kwargs):
        if config["indexer_types"][module.layer_idx] == "full":
            prefix = f"model.layers.{module.layer_idx}.self_attn.indexer."
            own = {n.removeprefix(prefix): w.float() for n, w in weights.items() if prefix in n}
            cos, sin = kwargs["position_embeddings"]
            scores = _scores(own, kwargs["hidden_states"][0].detach(), cos[0], sin[0])
            masks[:] = [_mask(scores, config["index_topk"])]
        return args, kwargs | {"attention_mask": masks[0]}

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(mask_attention, with_kwargs=True)
    return model


def _scores(weights, hidden, cos, sin):
    projected = hidden @ weights["proj.weight"].T
    q, key, heads = (
        projected[:, :1024].view(-1, 8, 128),
        projected[:, 1024:1152],
        projected[:, 1152:],
    )
    key = torch.layer_norm(key, (128,), weights["k_norm.weight"], weights["k_norm.bias"], 1e-6)
    cos, sin = (x[:, None, :: x.shape[1] // 64] for x in (cos, sin))

    def rotated_fp8(x):
        turned = x[..., :64] * cos + torch.cat([-x[..., 32:64], x[..., :32]], -1) * sin
        x = torch.cat([turned, x[..., 64:]], -1)
        scales = (x.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return ((x / scales).to(torch.float8_e4m3fn).float() * scales).double()

    logits = torch.einsum("thd,sd->ths", rotated_fp8(q), rotated_fp8(key[:, None])[:, 0])
    return (logits.relu() * heads[:, :, None] / 32).sum(1)


def _mask(scores, top_k):
    causal = torch.ones_like(scores, dtype=torch.bool).tril()
    order = scores.masked_fill(~causal, -torch.inf).sort(descending=True, stable=True).indices
    kept = torch.zeros_like(causal).scatter(1, order[:, :top_k], True) & causal
    return torch.where(kept, 0.0, -torch.inf)[None, None]

"""Variations on the small checkpoints: a draft layer, and block-FP8 weights."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dsa_backend.offline.small_model import build_model

_BLOCK = 128
_UNQUANTISED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")


def random_tokens(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(32, 127, (length,), generator=generator).tolist() for length in lengths]


class Draft(nn.Module):
    """A multi-token-prediction layer: one decoder layer on a token and the state before it."""

    def __init__(self, family, **config):
        super().__init__()
        config |= {"num_hidden_layers": 1, "first_k_dense_replace": 1}
        config.pop("index_topk_pattern", None)
        self.model = build_model(family, seed=1, dtype=torch.float32, **config)
        width = self.model.config.hidden_size
        self.enorm, self.hnorm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.eh_proj = nn.Linear(2 * width, width, bias=False).requires_grad_(False)
        noise = torch.randn(width, 2 * width, generator=torch.Generator().manual_seed(1))
        self.eh_proj.weight.copy_((noise * (2 * width) ** -0.5).bfloat16())

    def join(self, embeddings, states):
        embeddings = torch.cat((torch.zeros_like(embeddings[:1]), embeddings[1:]))
        return self.eh_proj(torch.cat((self.enorm(embeddings), self.hnorm(states)), dim=-1))

    def add_to(self, folder, **config):
        layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        weights = load_file(folder / "model.safetensors")
        own = self.model.model.layers[0].state_dict() | {
            "enorm.weight": self.enorm.weight,
            "hnorm.weight": self.hnorm.weight,
            "eh_proj.weight": self.eh_proj.weight,
            "shared_head.norm.weight": self.model.model.norm.weight,
            "shared_head.head.weight": weights["lm_head.weight"],
            "embed_tokens.weight": weights["model.embed_tokens.weight"],
        }
        dtype = weights["lm_head.weight"].dtype
        for name, weight in own.items():
            weights[f"model.layers.{layers}.{name}"] = weight.detach().to(dtype, copy=True)
        config |= {"num_nextn_predict_layers": 1, "first_k_dense_replace": layers + 1}
        _rewrite(folder, weights, **config)


def quantise_weights(folder):
    """Store the linear layers as E4M3 with a scale per 128 x 128 block, like the real models."""
    weights = load_file(folder / "model.safetensors")
    for name, weight in list(weights.items()):
        if weight.ndim != 2 or any(part in name for part in _UNQUANTISED):
            continue
        rows, columns = weight.shape
        padded = nn.functional.pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
        blocks = padded.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        quantised = (blocks / scales).view_as(padded)[:rows, :columns].contiguous()
        weights[name] = quantised.to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    quantisation = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [_BLOCK, _BLOCK],
    }
    _rewrite(folder, weights, quantization_config=quantisation)


def _rewrite(folder, weights, **config):
    # The loaded tensors are still mapped from the old file.
    save_file(weights, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config, indent=2))

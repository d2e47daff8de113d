"""The small checkpoints as vLLM needs them, and variations: a draft layer, block-FP8 weights."""

import json
import re
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dsa_backend.offline import small_model
from dsa_backend.vllm.saved import hunyuan_weight_name, v4_weight_name
from tests.backend.vllm import blocked
from tests.backend.vllm.mistral import Mistral
from tests.backend.vllm.oracle import hidden_states

_BLOCK = 128
_UNQUANTISED = ("embed_tokens", "lm_head", "mlp.gate.", "weights_proj")
_HUNYUAN = {
    "num_attention_heads": 8,
    "num_hidden_layers": 3,
    "intermediate_size": 512,
    "pad_token_id": None,
    "mlp_layer_types": ["dense"] * 3,
    "indexer_types": ["full", "shared", "full"],
}


def random_tokens(lengths, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(32, 127, (length,), generator=generator).tolist() for length in lengths]


def build_model(family, **config):
    if family == "mistral_large4":
        return Mistral(**config)
    if family in blocked.FAMILIES:
        return blocked.build_model(family, **config)
    with mock.patch.dict(small_model._FAMILIES, hy_v4=_HUNYUAN):
        return small_model.build_model(family, **config)


def save_checkpoint(folder, family, for_stock=True, **config):
    """Stock vLLM needs the publishers' weight names, and fields that transformers does not save."""
    if family == "mistral_large4":
        return Mistral(**config).save(folder)
    with mock.patch.dict(small_model._FAMILIES, hy_v4=_HUNYUAN):
        small_model.save_checkpoint(folder, family, **config)
    weights, path = load_file(folder / "model.safetensors"), folder / "config.json"
    if family == "deepseek_v4" and for_stock:
        weights = {v4_weight_name(name): weight for name, weight in weights.items()}
        _rewrite(folder, weights, topk_method="noaux_tc")
    if family == "hy_v4":
        rename = hunyuan_weight_name if for_stock else str
        weights = {rename(name): weight for name, weight in weights.items()}
        _rewrite(folder, weights, layer_types=["deepseek_sparse_attention"] * 3)
    if not for_stock:
        fields = json.loads(path.read_text())
        fields.pop("topk_method" if family == "deepseek_v4" else "indexer_rope_interleave", None)
        path.write_text(json.dumps(fields))
    return folder


class Draft(nn.Module):
    """A multi-token-prediction layer: one decoder layer on a token and the state before it."""

    def __init__(self, family, **config):
        super().__init__()
        config |= {"num_hidden_layers": 1, "first_k_dense_replace": 1}
        config.pop("index_topk_pattern", None)
        self.model = build_model(family, seed=1, dtype=torch.float32, **config)
        width = self.model.config.hidden_size
        self.enorm, self.hnorm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.eh_proj = _projection(2 * width, width, seed=1)

    read = staticmethod(hidden_states)

    def advance(self, embeddings, states):
        """The last position's state for the next draft, and its input to the head."""
        joined = torch.cat((self.enorm(_without_first(embeddings)), self.hnorm(states)), dim=-1)
        state = hidden_states(self.model, embeddings=self.eh_proj(joined))[-1]
        return state, state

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


def draft_for(family, **config):
    return (V4Draft if family == "deepseek_v4" else Draft)(family, **config)


class V4Draft(nn.Module):
    """DeepSeek-V4's: a layer with only a window, whose state is all the residual streams."""

    def __init__(self, family, **config):
        super().__init__()
        config |= {"num_hidden_layers": 1, "num_hash_layers": 0}
        config["layer_types"] = ["sliding_attention"]
        self.model = build_model(family, seed=1, dtype=torch.float32, **config)
        width = self.model.config.hidden_size
        self.enorm, self.hnorm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.e_proj, self.h_proj = (_projection(width, width, seed) for seed in (1, 2))

    @staticmethod
    def read(model, tokens):
        streams = []
        with model.model.hc_head.register_forward_pre_hook(lambda _, x: streams.append(x[0][0])):
            hidden_states(model, tokens)
        return torch.cat(streams)

    def advance(self, embeddings, states):
        joined = self.h_proj(self.hnorm(states))
        joined = joined + self.e_proj(self.enorm(_without_first(embeddings)))[:, None]
        body, streams = self.model.model, []
        with (
            body.layers[0].register_forward_pre_hook(lambda _, x: (joined[None], *x[1:])),
            body.hc_head.register_forward_pre_hook(lambda _, x: streams.append(x[0][0])),
        ):
            output = body(inputs_embeds=embeddings[None], use_cache=False).last_hidden_state
        return streams[0][-1], output[0, -1]

    def add_to(self, folder, **config):
        weights = load_file(folder / "model.safetensors")
        self.model.save_pretrained(folder / "draft")
        own = {
            re.sub(r"^model\.(layers\.0\.)?", "", v4_weight_name(name)): weight
            for name, weight in load_file(folder / "draft" / "model.safetensors").items()
            if "embed_tokens" not in name
        }
        own |= {name: x for name, x in self.state_dict().items() if not name.startswith("model.")}
        own["head.weight"] = weights["head.weight"]
        own["emb.tok_emb.weight"] = weights["model.embed_tokens.weight"]
        dtype = weights["head.weight"].dtype
        weights |= {f"mtp.0.{name}": weight.to(dtype, copy=True) for name, weight in own.items()}
        _rewrite(folder, weights, **config)


def _projection(inputs, outputs, seed):
    layer = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    noise = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed))
    layer.weight.copy_((noise * inputs**-0.5).bfloat16())
    return layer


def _without_first(embeddings):
    return torch.cat((torch.zeros_like(embeddings[:1]), embeddings[1:]))


def block_quantised(weights):
    """Yield each linear layer's name, E4M3 weight, and scale for each 128 x 128 block."""
    for name, weight in list(weights.items()):
        if weight.ndim != 2 or any(part in name for part in _UNQUANTISED):
            continue
        rows, columns = weight.shape
        padded = nn.functional.pad(weight.float(), (0, -columns % _BLOCK, 0, -rows % _BLOCK))
        blocks = padded.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        quantised = (blocks / scales).view_as(padded)[:rows, :columns].contiguous()
        yield name, quantised.to(torch.float8_e4m3fn), scales[:, 0, :, 0].contiguous()


def round_weights(model):
    """Give a model the values that `quantise_weights` stores."""
    weights = model.state_dict()
    for name, codes, scales in block_quantised(weights):
        factors = torch.kron(scales, torch.ones(_BLOCK, _BLOCK))[: len(codes), : codes.shape[1]]
        weights[name].copy_(codes.float() * factors)
    return model


def quantise_weights(folder):
    """Store the linear layers in block FP8, like the real models."""
    weights = load_file(folder / "model.safetensors")
    for name, codes, scales in block_quantised(weights):
        weights[name], weights[f"{name}_scale_inv"] = codes, scales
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

"""Tiny random checkpoints of the five converted families, and their dense originals.

The weights are BF16 values in every dtype, scaled so that another selection gives another output.
The tokenizer's ids are bytes.
"""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_backend.convert import folder as files
from dsa_backend.models import find_family
from dsa_backend.offline.small_model import build_tokenizer

_COMMON = {
    "vocab_size": 258,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 65536,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
# Between them they have RoPE scalings, biases, query-key norms, tied embeddings and experts.
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": None, "head_dim": 128},
    "qwen2": {"hidden_size": 256, "rope_parameters": _YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
_GAINS = {"q_proj.weight": 2.0, "q_norm.weight": 2.0, "o_proj.weight": 2.0, "lm_head.weight": 2.0}


def save_dense(folder, family="llama", *, seed=0, dtype=torch.bfloat16, **config):
    """Write a dense model of one of `FAMILIES`; `config` overrides fields of its configuration."""
    fields = json.loads(json.dumps(_COMMON | FAMILIES[family] | config))  # transformers edits them
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **fields), dtype=dtype
        )
    generator = torch.Generator().manual_seed(seed)
    is_tied = model.config.tie_word_embeddings
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            name = "lm_head.weight" if is_tied and "embed_tokens" in name else name
            parameter.copy_(_draw(name, parameter.shape, generator))
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return Path(folder)


def add_indexers(folder, dense, *, top_k=64, indexer_types=None, seed=0):
    """Write the model in the folder `dense` with random indexers. By default layer 1 shares."""
    fields = json.loads((dense / "config.json").read_text())
    layers, dtype = fields["num_hidden_layers"], getattr(torch, fields["dtype"])
    types = indexer_types or ["shared" if layer == 1 else "full" for layer in range(layers)]
    fields = files.converted_fields(
        fields, find_family(f"dsa_{fields['model_type']}"), top_k, types
    )
    shapes = {
        "proj.weight": (9 * 128 + 8, fields["hidden_size"]),
        "k_norm.weight": (128,),
        "k_norm.bias": (128,),
    }
    generator = torch.Generator().manual_seed(seed + 1)
    indexers = {
        f"model.layers.{layer}.self_attn.indexer.{name}": _draw(name, shape, generator).to(dtype)
        for layer in range(layers)
        if types[layer] == "full"
        for name, shape in shapes.items()
    }
    files.write_model(Path(folder), dense, fields, indexers)
    build_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_converted(folder, family="llama", *, top_k=64, indexer_types=None, seed=0, **dense):
    """Write a converted model to `folder`, and its original beside it, to `folder`-dense."""
    source = save_dense(f"{folder}-dense", family, seed=seed, **dense)
    return add_indexers(folder, source, top_k=top_k, indexer_types=indexer_types, seed=seed)


@contextlib.contextmanager
def reference_operators():
    """For an oracle. With tiles that suit a CPU, a GPU would spend minutes launching kernels."""
    with (
        mock.patch.dict(os.environ, DSA_IMPLEMENTATION="reference"),
        mock.patch("dsa_kernels.indexer.reference._TILE_BYTES", 512 << 20),
        mock.patch("dsa_kernels.gqa.reference._TILE_BYTES", 512 << 20),
    ):
        yield


def _draw(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        weight = 0.1 * noise
    elif len(shape) == 1:
        weight = 1 + 0.1 * noise
    else:
        weight = noise if "embed_tokens" in name else noise * shape[-1] ** -0.5
    if name == "lm_head.weight":  # greedy decoding then stays within printable ASCII
        weight[: ord(" ")] *= 0.25
        weight[ord("~") + 1 :] *= 0.25
    gain = next((gain for suffix, gain in _GAINS.items() if name.endswith(suffix)), 1.0)
    return (weight * gain).bfloat16()

"""Small seeded DeepSeek, GLM and Kimi Linear checkpoints with the real attention widths.

The weights are random, but scaled so that a wrong selection shows in the output. They are BF16
values in every dtype, so the FP32 model of one seed is an oracle for its BF16 checkpoint.
"""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

__all__ = ["build_model", "build_tokenizer", "save_checkpoint", "save_model"]

Family = Literal["deepseek_v32", "glm_moe_dsa", "deepseek_v4", "kimi_linear"]

_BOS, _EOS = "<|begin|>", "<|end|>"
_BOS_ID, _EOS_ID = 256, 257
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

_COMMON: dict[str, Any] = {
    "vocab_size": _EOS_ID + 1,
    "bos_token_id": _BOS_ID,
    "eos_token_id": _EOS_ID,
    "hidden_size": 512,
    "q_lora_rank": 256,
    "max_position_embeddings": 65536,
    # transformers fixes the latent norms' epsilon at this value; vLLM reads it from here.
    "rms_norm_eps": 1e-6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
_DSA: dict[str, Any] = {
    "intermediate_size": 512,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    # transformers always routes this way; vLLM has to be told.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
# The head counts are what eight-way tensor parallelism leaves of the real models.
_FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": _DSA | {"num_attention_heads": 16, "num_hidden_layers": 2},
    "glm_moe_dsa": _DSA
    | {"num_attention_heads": 8, "num_hidden_layers": 3, "indexer_rope_interleave": True},
    "deepseek_v4": {
        "num_attention_heads": 8,
        "num_hidden_layers": 3,
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "o_groups": 2,
        "o_lora_rank": 128,
    },
    "kimi_linear": {
        "num_attention_heads": 4,
        "num_hidden_layers": 3,
        "linear_num_heads": 4,
        "q_lora_rank": None,
        "intermediate_size": 512,
        "num_local_experts": 8,
        "pad_token_id": None,
    },
}
# These families repeat their kinds of layer in this order.
_LAYER_TYPES = {
    "deepseek_v4": [
        "compressed_sparse_attention",
        "heavily_compressed_attention",
        "sliding_attention",
    ],
    "kimi_linear": ["linear_attention", "full_attention"],
}
# At unit gain, attention averages 2,048 rows to nearly nothing and the selection is invisible.
_GAINS = {"q_b_proj.weight": 2.0, "o_proj.weight": 3.0, "lm_head.weight": 2.0}
# Means and deviations: V4's sharp logits and visible sinks and gates, and KDA's long memory.
_NORMALS = {
    "kv_norm.weight": (2.0, 0.2),
    "sinks": (3.0, 1.0),
    "position_bias": (0.0, 1.0),
    "dt_bias": (-3.0, 1.0),
}


def build_model(
    family: Family = "deepseek_v32",
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    **config_overrides: Any,
) -> PreTrainedModel:
    """Return a transformers causal model on the CPU, in evaluation mode.

    MLPs are dense unless `first_k_dense_replace` is given; V4 has only experts. Unless the
    overrides give another schedule, GLM's odd layers share the previous layer's selection, V4's
    layers have ratio 4, ratio 128 and only a window in turn, and Kimi's even layers are KDA.
    """
    config = _build_config(family, config_overrides)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            parameter.copy_(_draw_weight(name, parameter.shape, generator).bfloat16())
        for name, table in model.named_buffers():
            if name.endswith("tid2eid"):  # V4's first layers route each token to fixed experts
                draws = torch.rand(len(table), config.n_routed_experts, generator=generator)
                table.copy_(draws.topk(table.shape[1]).indices)
    return model.eval().requires_grad_(False)


def build_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer whose ids are UTF-8 bytes, after a begin token; it has a chat template."""
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_BOS, _EOS])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BOS} $A", special_tokens=[(_BOS, _BOS_ID)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_BOS, eos_token=_EOS, chat_template=_CHAT_TEMPLATE
    )


def save_checkpoint(folder: str | Path, family: Family = "deepseek_v32", **options: Any) -> Path:
    """Write `build_model`'s model and the tokenizer to a folder that vLLM and transformers load."""
    return save_model(build_model(family, **options), folder)


def save_model(model: PreTrainedModel, folder: str | Path) -> Path:
    """`save_checkpoint` for a model that has been built already, and perhaps trained."""
    folder = Path(folder)
    model.save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    if model.config.model_type not in _LAYER_TYPES:
        # Each transformers version derives this list, and rejects the other versions' spelling.
        path = folder / "config.json"
        config = json.loads(path.read_text())
        config.pop("layer_types", None)
        path.write_text(json.dumps(config, indent=2) + "\n")
    return folder


def _build_config(family: str, overrides: dict[str, Any]) -> PreTrainedConfig:
    if family not in _FAMILIES:
        raise ValueError(f"family must be one of {', '.join(_FAMILIES)}, not {family!r}")
    values = _COMMON | _FAMILIES[family] | overrides
    layers = values["num_hidden_layers"]
    if family in _LAYER_TYPES:
        values.setdefault("layer_types", (_LAYER_TYPES[family] * layers)[:layers])
    if family != "deepseek_v4":
        values.setdefault("num_key_value_heads", values["num_attention_heads"])
        values.setdefault("first_k_dense_replace", layers)
    has_schedule = overrides.keys() & {"indexer_types", "index_topk_pattern", "index_topk_freq"}
    if family == "glm_moe_dsa" and not has_schedule:
        values["index_topk_pattern"] = ("FS" * layers)[:layers]
    return AutoConfig.for_model(family, **values)


def _draw_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator, dtype=torch.float32)
    if name.endswith("embed_tokens.weight"):
        return noise
    for suffix, (mean, deviation) in _NORMALS.items():
        if name.endswith(suffix):
            return mean + deviation * noise
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    if name == "lm_head.weight":
        # Greedy decoding then stays within printable ASCII.
        noise[: ord(" ")] *= 0.25
        noise[ord("~") + 1 :] *= 0.25
    gain = next((gain for suffix, gain in _GAINS.items() if name.endswith(suffix)), 1.0)
    return noise * gain * shape[-1] ** -0.5

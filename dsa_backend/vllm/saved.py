"""Makes a checkpoint that transformers saved mean to vLLM what it meant in training."""

import re
from collections.abc import Mapping
from typing import Any

# `save_pretrained` does not restore these of the publishers' names, which vLLM reads.
_V4_NAMES = {r"\bhc_head\.hc_": "hc_head_", r"\.attn\.norm\.": ".attn.kv_norm."}
_HUNYUAN_NAMES = {
    r"\.hc_pre\.hc_head\.": ".hc_head.",
    r"\.hc_pre\.(hc_\w+_layer)\.": r".\1.hc_pre.",
    r"(?<!self_attn)\.linear_gate\.": ".gate_proj.",
}


def complete_config(config: Any, implied: Mapping[str, Any]) -> None:
    """Add the implied fields to a `VllmConfig`'s model, and to its MTP layers' own copy."""
    models, speculation = [config.model_config], config.speculative_config
    if speculation is not None and speculation.method == "mtp":
        models.append(speculation.draft_model_config)
    for field, value in implied.items():
        for model in models:
            if getattr(model.hf_text_config, field, None) is None:
                setattr(model.hf_text_config, field, value)


def v4_weight_name(name: str) -> str:
    return _renamed(name, _V4_NAMES)


def hunyuan_weight_name(name: str) -> str:
    return _renamed(name, _HUNYUAN_NAMES)


def _renamed(name: str, renames: dict[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name

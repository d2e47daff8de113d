"""The dense model: what is refused, and how the rest is read. Nothing here writes to it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from dsa_backend import models
from dsa_backend.convert import folder
from dsa_backend.models.converted.decoder import make_sparse
from dsa_backend.offline.embedded.loading import load_weights, reading
from dsa_backend.offline.errors import InputError


@dataclass(frozen=True)
class Source:
    name: str
    fields: dict[str, Any]  # of the converted model's config.json
    config: Any  # the same, as transformers reads them
    tokenizer: Any

    def fetch_weights(self) -> Path:
        """Return the folder that has the weights, after downloading them if need be."""
        with reading("weights", self.name):
            path = Path(self.name)
            if not path.is_dir():
                path = Path(snapshot_download(self.name, allow_patterns=[folder.WEIGHT_INDEX]))
                names = [str(file.relative_to(path)) for file in folder.weight_files(path)]
                wanted = [folder.WEIGHT_INDEX, "config.json", *names, *folder.KEPT_FILES]
                path = Path(snapshot_download(self.name, allow_patterns=wanted))
            missing = [file.name for file in folder.weight_files(path) if not file.is_file()]
        if missing:
            raise InputError(f"{self.name} has no {missing[0]}; weights must be safetensors files")
        return path

    def add_indexers(self, model: Any) -> None:
        """Give the loaded model untrained indexers, in place."""
        make_sparse(model.model, self.config)
        for layer in model.model.layers:
            layer.self_attn.to(model.device, model.dtype).eval()


def open_source(name: str, top_k: int, share: int) -> Source:
    """Read the configuration and the tokenizer, and refuse what cannot be converted."""
    with reading("configuration", name):
        dense, _ = PreTrainedConfig.get_config_dict(name)
    dense.pop("_commit_hash", None)  # older releases add it
    family = _family_for(name, dense)
    with reading("configuration", name):
        layers = AutoConfig.from_pretrained(name, trust_remote_code=False).num_hidden_layers
        types = ["shared" if layer % share else "full" for layer in range(layers)]
        fields = folder.converted_fields(dense, family, top_k, types)
        config = AutoConfig.for_model(**copy.deepcopy(fields))  # transformers edits them
    try:
        models.describe(config)
    except ValueError as error:
        raise InputError(f"cannot convert {name}: {error}") from error
    return Source(name, fields, config, load_tokenizer(name))


def load_tokenizer(name: str | Path) -> Any:
    with reading("tokenizer", name):
        # Mistral's own format would not load again under the converted model's type.
        found = AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)
    # Without its files, transformers builds one that knows only the special tokens.
    if "text" not in found.decode(found.encode("text")):
        raise InputError(f"{name} has no tokenizer files")
    return found


def load_model(name: str | Path, device: torch.device) -> Any:
    """Return a frozen causal model: in BF16 on a GPU, as it is served, and else in FP32."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return load_weights(str(name), dtype=dtype, device_map={"": device}).requires_grad_(False)


def _family_for(name: str, dense: dict[str, Any]) -> models.Family:
    families = {f.converted_from: f for f in models.all_families() if f.converted_from}
    model_type = dense.get("model_type")
    if model_type is None:
        raise InputError(f"{name} has no config.json with a model_type")
    if model_type not in families:
        known = models.find_family(model_type)
        state = "is converted already" if known and known.converted_from else "cannot be converted"
        raise InputError(
            f"{name} has the model type {model_type}, which {state}; "
            f"convert takes {', '.join(families)}"
        )
    causal = families[model_type].architectures[0].removeprefix("Dsa")
    if (architectures := dense.get("architectures") or [causal]) != [causal]:
        raise InputError(f"{name} is a {', '.join(architectures)}; convert takes a {causal}")
    if quantization := dense.get("quantization_config"):
        method = quantization.get("quant_method", "quantised")
        raise InputError(f"{name} has {method} weights; convert takes BF16, FP16 or FP32 ones")
    return families[model_type]

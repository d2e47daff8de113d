"""Which described layers fine-tuning and the embedded runner can run on transformers' modules."""

from collections.abc import Collection
from typing import Any

from dsa_backend.models.description import Layer
from dsa_backend.models.registry import all_families, find_family
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM

_KNOWN_EXTRAS = {"compressed": ("hyper-connections",)}


def describe(config: Any, user: str, kinds: Collection[str]) -> tuple[Layer, ...]:
    """Describe the layers, or raise a `ValueError` that says why `user`, with `kinds`, cannot."""
    if (family := find_family(config.model_type)) is None:
        message = f"{user} needs a model with sparse attention, not {config.model_type}"
        if any(other.converted_from == config.model_type for other in all_families()):
            message += "; `dsa-backend convert` makes one of it"
        raise ValueError(message)
    layers = family.describe(config)
    for layer in layers:
        if unknown := _unknown_features(layer, kinds):
            raise ValueError(f"{user} does not support {family.name}: it has {', '.join(unknown)}")
        for name, (found, needed) in _widths(layer).items():
            if found != needed:
                raise ValueError(f"the model's {name} is {found}; it must be {needed}")
    return layers


def quantization(config: Any) -> str | None:
    """How a configuration's weights are quantised, if they are."""
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    method = dict(settings).get("quant_method", "quantised")  # a loaded model's are an object
    return getattr(method, "value", method)


def _unknown_features(layer: Layer, kinds: Collection[str]) -> list[str]:
    known = _KNOWN_EXTRAS.get(layer.kind, ())
    features = {extra: extra not in known for extra in layer.extras} | {
        f"{layer.kind} attention": layer.kind not in kinds,
        "shared caches": layer.cache_from is not None,
        "a sink or a window": layer.kind != "compressed" and (layer.sink or layer.window > 0),
        "sparse attention without RoPE": layer.is_sparse and layer.rotary is None,
        "an indexer without RoPE": layer.indexer is not None and layer.indexer.rotary is None,
    }
    return [feature for feature, is_unknown in features.items() if is_unknown]


def _widths(layer: Layer) -> dict[str, tuple[int, int]]:
    """By their names in the configuration, the layer's widths and those that the operators take."""
    widths = {}
    if layer.kind == "latent":
        widths["kv_lora_rank"] = (layer.value_width, LATENT_DIM)
        widths["qk_rope_head_dim"] = (layer.key_width - layer.value_width, ROPE_DIM)
    elif layer.kind == "compressed":
        widths["head_dim"] = (layer.key_width, LATENT_DIM)
        widths["qk_rope_head_dim"] = (layer.rotary.width if layer.rotary else 0, ROPE_DIM)
    if layer.indexer is not None:
        widths["index_head_dim"] = (layer.indexer.width, INDEX_DIM)
    return widths

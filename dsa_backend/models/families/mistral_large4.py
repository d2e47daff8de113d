"""Mistral Large 4: latent attention, in which layers share selections and caches or skip RoPE."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Layer


def _describe(config: Any) -> tuple[Layer, ...]:
    if hasattr(config, "index_sharing"):  # as vLLM reads Mistral's own format
        indexer_types, unrotated = config.index_sharing, config.nope_layer_flags
        indexer_unrotated = config.indexer_nope_layer_flags
    else:
        indexer_types = config.indexer_types
        unrotated = indexer_unrotated = [not rotates for rotates in config.no_rope_layers]
    layers = []
    for number, layer in enumerate(latent.sparse_layers(config, indexer_types, interleaved=True)):
        if unrotated[number]:
            layer = replace(layer, rotary=None, key_width=layer.value_width)
        if layer.indexer and indexer_unrotated[number]:
            layer = replace(layer, indexer=replace(layer.indexer, rotary=None))
        if (source := config.kv_source_layers[number]) != number:
            layer = replace(layer, cache_from=source)
        layers.append(replace(layer, extras=("softmax scaling by position",)))
    return tuple(layers)


FAMILY = Family(
    name="Mistral Large 4",
    kind="latent",
    lineage="Mistral Large 4",
    model_types=("mistral_large4_text", "mistral_large_4"),
    architectures=("MistralLarge4ForCausalLM",),
    describe=_describe,
    wrappers=("PixtralForConditionalGeneration",),
)

"""Hunyuan: latent attention with shared selections and a sink."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Layer


def _describe(config: Any) -> tuple[Layer, ...]:
    # Only vLLM's configuration can turn the sink off or have dense layers.
    sink = getattr(config, "learnable_sink", True)
    kinds = config.layer_types or ["full_attention"] * config.num_hidden_layers
    sparse = latent.sparse_layers(config, config.indexer_types, interleaved=True)
    return tuple(
        replace(
            latent.dense_layer(config) if kind == "full_attention" else layer,
            sink=sink,
            extras=("gated output", "hyper-connections"),
        )
        for layer, kind in zip(sparse, kinds, strict=True)
    )


FAMILY = Family(
    name="Hunyuan",
    kind="latent",
    lineage="Hunyuan",
    model_types=("hy_v4",),
    architectures=("HYV4ForCausalLM",),
    describe=_describe,
    wrappers=("HYV4VLForConditionalGeneration",),
)

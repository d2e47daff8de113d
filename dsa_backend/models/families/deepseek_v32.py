"""DeepSeek-V3.2: latent attention with an indexer in every layer."""

from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Layer


def _describe(config: Any) -> tuple[Layer, ...]:
    interleaved = getattr(config, "indexer_rope_interleave", False)
    indexer_types = ["full"] * config.num_hidden_layers
    return latent.sparse_layers(config, indexer_types, interleaved=interleaved)


FAMILY = Family(
    name="DeepSeek-V3.2",
    kind="latent",
    model_types=("deepseek_v32",),
    architectures=("DeepseekV32ForCausalLM", "DeepseekV32MTPModel"),
    describe=_describe,
)

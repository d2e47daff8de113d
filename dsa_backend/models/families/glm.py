"""GLM-5: DeepSeek-V3.2's attention, in which a layer may share the selection of the one before."""

from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Layer


def _describe(config: Any) -> tuple[Layer, ...]:
    interleaved = getattr(config, "indexer_rope_interleave", True)
    return latent.sparse_layers(config, config.indexer_types, interleaved=interleaved)


FAMILY = Family(
    name="GLM-5",
    kind="latent",
    model_types=("glm_moe_dsa",),
    architectures=("GlmMoeDsaForCausalLM",),
    describe=_describe,
    implied={"indexer_rope_interleave": True},
)

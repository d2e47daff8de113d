"""What is particular to vLLM's code for each family that the backend serves.

`dsa_backend.models` says which family an architecture belongs to. The rest of the backend reads
these fields, and tests no model's name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dsa_backend import models
from dsa_backend.vllm import saved


@dataclass(frozen=True, kw_only=True)
class Adapter:
    kind: Literal["latent", "compressed", "grouped"]  # of its layers
    group: str  # what its patched names start with, in `internals.names`
    # It calls `fused_q` and `sparse_attn_indexer`, and never the indexer layer that it builds.
    bypasses_indexer_layer: bool = False
    has_triton_writers: bool = False  # which convert to E4M3 themselves
    has_dense_layers: bool = False  # wherever `layer_types` does not say otherwise
    has_context_parallelism: bool = False
    refused_speculation: tuple[str, ...] = ()
    # What transformers' model always does, so that a configuration that it saved need not say it.
    implied: Mapping[str, Any] = field(default_factory=dict)
    weight_name: Callable[[str], str] | None = None  # vLLM's, for one that transformers saved


_V32 = Adapter(
    kind="latent",
    group="v32",
    bypasses_indexer_layer=True,
    has_triton_writers=True,
    has_context_parallelism=True,
)
_OWN_DRAFTS = ("mtp", "dfly", "dspark")
_CONVERTED = Adapter(kind="grouped", group="converted")
_BY_MODEL_TYPE = {
    "deepseek_v32": _V32,
    "glm_moe_dsa": replace(_V32, implied={"indexer_rope_interleave": True}),
    "deepseek_v4": Adapter(
        kind="compressed",
        group="v4",
        implied={"topk_method": "noaux_tc"},
        weight_name=saved.v4_weight_name,
    ),
    # Under context parallelism, each rank's partial softmax would count its sink.
    "hy_v4": Adapter(
        kind="latent",
        group="hunyuan",
        has_dense_layers=True,
        refused_speculation=_OWN_DRAFTS,
        weight_name=saved.hunyuan_weight_name,
    ),
    "mistral_large4_text": Adapter(
        kind="latent", group="mistral", has_triton_writers=True, refused_speculation=_OWN_DRAFTS
    ),
}


def find(architecture: str) -> Adapter | None:
    """None unless the backend serves this architecture."""
    if (family := models.find_family(architecture)) is None:
        return None
    return _CONVERTED if family.converted_from else _BY_MODEL_TYPE.get(family.model_types[0])


def served() -> list[str]:
    causal = (family.architectures[0] for family in models.all_families())
    return [architecture for architecture in causal if find(architecture)]

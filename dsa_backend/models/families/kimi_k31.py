"""Kimi K3.1: delta attention, and sparse latent attention that rotates nothing."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Indexer, Layer, delta_layer


def _describe(config: Any) -> tuple[Layer, ...]:
    """Only vLLM has the configuration. Its lists count layers from 1."""
    config = config.get_text_config()
    linear, sparse = config.linear_attn_config, config.dsa_config
    delta = delta_layer(linear["num_heads"], linear["head_dim"])
    dense = replace(latent.dense_layer(config), rotary=None, extras=("gated output",))

    def layer(number: int) -> Layer:
        if number in linear["kda_layers"]:
            return delta
        if sparse is None or number not in sparse.dsa_layers:
            return dense
        sizes = sparse.index_num_heads, sparse.index_head_dim, sparse.index_topk
        return replace(dense, indexer=Indexer(*sizes, rotary=None))

    return tuple(layer(number) for number in range(1, config.num_hidden_layers + 1))


FAMILY = Family(
    name="Kimi K3.1",
    kind="latent",
    lineage="Kimi K3.1",
    model_types=("kimi_k31", "kimi_k3"),
    architectures=("KimiK31ForConditionalGeneration", "KimiK3ForConditionalGeneration"),
    describe=_describe,
)

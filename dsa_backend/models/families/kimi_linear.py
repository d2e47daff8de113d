"""Kimi Linear: delta attention, and dense latent attention that rotates nothing."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Layer, delta_layer


def _describe(config: Any) -> tuple[Layer, ...]:
    delta = delta_layer(config.linear_num_heads, config.linear_head_dim)
    dense = replace(latent.dense_layer(config), rotary=None)
    return tuple(delta if kind == "linear_attention" else dense for kind in config.layer_types)


FAMILY = Family(
    name="Kimi Linear",
    kind="delta",
    model_types=("kimi_linear",),
    architectures=("KimiLinearForCausalLM",),
    describe=_describe,
)

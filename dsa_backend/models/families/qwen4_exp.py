"""Qwen4-Exp: gated delta layers, and attention over small blocks that have one index key each."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import grouped
from dsa_backend.models.description import Family, Indexer, Layer


def _describe(config: Any) -> tuple[Layer, ...]:
    delta = Layer(
        kind="delta",
        heads=config.linear_num_value_heads,
        kv_heads=config.linear_num_key_heads,
        key_width=config.linear_key_head_dim,
        value_width=config.linear_value_head_dim,
        compression=None,
        extras=("one decay for each head", "hyper-connections"),
    )
    attention = replace(grouped.dense_layer(config), extras=("gated output", "hyper-connections"))
    rotary = attention.rotary
    if config.indexer_n_heads is not None:
        block = config.indexer_compress_ratio
        top_k = config.indexer_budget // block
        indexer = Indexer(config.indexer_n_heads, config.indexer_head_dim, top_k, rotary)
        attention = replace(attention, kind="blocked", indexer=indexer, block=block)
    return tuple(delta if kind == "linear_attention" else attention for kind in config.layer_types)


FAMILY = Family(
    name="Qwen4-Exp",
    kind="blocked",
    lineage="Qwen4-Exp",
    model_types=("qwen4_exp_text",),
    architectures=(
        "Qwen4ExpForCausalLM",
        "Qwen4ExpForConditionalGeneration",
        "Qwen4MoeForConditionalGeneration",
        "Qwen4ExpMTP",
    ),
    describe=_describe,
)

"""What the families with multi-head latent attention have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dsa_backend.models.description import Indexer, Layer, Rotary, index_sources


def dense_layer(config: Any) -> Layer:
    return Layer(
        kind="latent",
        heads=config.num_attention_heads,
        key_width=config.kv_lora_rank + config.qk_rope_head_dim,
        value_width=config.kv_lora_rank,
        rotary=Rotary(config.qk_rope_head_dim, interleaved=True, at_end=True),
    )


def sparse_layers(
    config: Any, indexer_types: Sequence[str], *, interleaved: bool
) -> tuple[Layer, ...]:
    """`interleaved` is the indexer's layout; the attention's always is."""
    rotary = Rotary(config.qk_rope_head_dim, interleaved)
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk, rotary)
    return tuple(
        replace(
            dense_layer(config), indexer=indexer if source is None else None, indices_from=source
        )
        for source in index_sources(indexer_types, config.num_hidden_layers)
    )

"""MiniMax-M3: each KV head selects blocks of tokens, by the best key in each."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import grouped
from dsa_backend.models.description import Family, Indexer, Layer

_SPARSE = ("indexed_attention", "minimax_m3_sparse")  # transformers renamed it in 5.26


def _describe(config: Any) -> tuple[Layer, ...]:
    dense = grouped.dense_layer(config)
    rotary = dense.rotary
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk_blocks, rotary)
    sparse = replace(dense, kind="blocked", indexer=indexer, block=config.index_block_size)
    return tuple(sparse if kind in _SPARSE else dense for kind in config.layer_types)


FAMILY = Family(
    name="MiniMax-M3",
    kind="blocked",
    lineage="MiniMax-M3",
    model_types=("minimax_m3_vl_text",),
    architectures=(
        "MiniMaxM3SparseForCausalLM",
        "MiniMaxM3SparseForConditionalGeneration",
        "MiniMaxM3MTP",
    ),
    describe=_describe,
)

"""DeepSeek-V4: a window and a sink, with selected, all or none of the compressed blocks."""

from typing import Any

from dsa_backend.models.description import Family, Indexer, Layer, Rotary


def _describe(config: Any) -> tuple[Layer, ...]:
    rotary = Rotary(config.qk_rope_head_dim, interleaved=True, at_end=True)
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk, rotary)
    return tuple(
        Layer(
            kind="compressed",
            heads=config.num_attention_heads,
            key_width=config.head_dim,
            value_width=config.head_dim,
            rotary=rotary,
            compression=config.compress_rates.get(kind),
            window=config.sliding_window,
            sink=True,
            indexer=indexer if kind == "compressed_sparse_attention" else None,
            extras=("hyper-connections",),
        )
        for kind in config.layer_types
    )


FAMILY = Family(
    name="DeepSeek-V4",
    kind="compressed",
    model_types=("deepseek_v4",),
    architectures=("DeepseekV4ForCausalLM", "DeepSeekV4MTPModel"),
    describe=_describe,
    implied={"topk_method": "noaux_tc"},
)

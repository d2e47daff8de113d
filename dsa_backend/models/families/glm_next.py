"""GLM without RoPE: delta attention, and latent attention whose indexer selects pools of tokens."""

from dataclasses import replace
from typing import Any

from dsa_backend.models import latent
from dsa_backend.models.description import Family, Indexer, Layer, delta_layer, index_sources

_EXTRAS = ("hyper-connections",)


def _describe(config: Any) -> tuple[Layer, ...]:
    config = config.get_text_config()
    delta = delta_layer(config.linear_num_heads, config.linear_head_dim, _EXTRAS)
    pool = config.index_kpool
    indexer = Indexer(config.index_n_heads, config.index_head_dim, config.index_topk // pool, None)
    unindexed = replace(latent.dense_layer(config), rotary=None, block=pool, extras=_EXTRAS)
    layers = [delta] * config.num_hidden_layers
    if sparse := [n for n, kind in enumerate(config.layer_types) if kind != "linear_attention"]:
        sources = index_sources([config.indexer_types[n] for n in sparse], len(sparse))
        for number, source in zip(sparse, sources, strict=True):
            if source is None:
                layers[number] = replace(unindexed, indexer=indexer)
            else:
                layers[number] = replace(unindexed, indices_from=sparse[source])
    return tuple(layers)


FAMILY = Family(
    name="GLM without RoPE",
    kind="latent",
    lineage="GLM without RoPE",
    model_types=("glm5_next_text", "glm5_next"),
    architectures=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration", "Glm5NextMTPModel"),
    describe=_describe,
    implied={
        "mhc": True,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
)

"""What the families with grouped-query attention have in common, native or converted."""

from typing import Any

from dsa_backend.models.description import Family, Indexer, Layer, Rotary, Trait, index_sources

FORMAT_VERSION = 1
INDEX_HEADS = 8
INDEX_WIDTH = 128
_INDEX_ROTARY = Rotary(64, interleaved=False)
_HEAD_WIDTHS = (64, 128, 256)


def dense_layer(config: Any) -> Layer:
    """Of a native model, which may rotate only a part of each head."""
    fraction = config.rope_parameters.get("partial_rotary_factor", 1)
    return Layer(
        kind="grouped",
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        key_width=config.head_dim,
        value_width=config.head_dim,
        rotary=Rotary(int(config.head_dim * fraction), interleaved=False),
    )


def converted_family(name: str, model_type: str, architecture: str, *traits: Trait) -> Family:
    """The family that `convert` makes of a dense one, which has these names."""
    return Family(
        name=f"converted {name}",
        kind="grouped",
        model_types=(f"dsa_{model_type}",),
        architectures=(f"Dsa{architecture}",),
        describe=_describe,
        converted_from=model_type,
        traits=traits,
    )


def check_format(config: Any) -> None:
    if config.dsa_format_version != FORMAT_VERSION:
        raise ValueError(
            f"the model has dsa_format_version {config.dsa_format_version}, and this release of "
            f"dsa-backend reads version {FORMAT_VERSION}; upgrade dsa-backend"
        )


def _describe(config: Any) -> tuple[Layer, ...]:
    check_format(config)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if width not in _HEAD_WIDTHS:
        raise ValueError(f"the model's head_dim is {width}; it must be 64, 128 or 256")
    if config.index_head_dim != INDEX_WIDTH:
        raise ValueError(f"index_head_dim is {config.index_head_dim}; it must be {INDEX_WIDTH}")
    if config.index_topk < 1:
        raise ValueError(f"index_topk must be at least 1, not {config.index_topk}")
    if _has_sliding_window(config):
        raise ValueError(f"the model has a sliding window, of {config.sliding_window} tokens")
    if getattr(config, "is_causal", True) is False:
        raise ValueError("the model attends in both directions (is_causal is false)")
    indexer = Indexer(config.index_n_heads, INDEX_WIDTH, config.index_topk, _INDEX_ROTARY)
    return tuple(
        Layer(
            kind="grouped",
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            key_width=width,
            value_width=width,
            rotary=Rotary(width, interleaved=False),
            indexer=indexer if source is None else None,
            indices_from=source,
        )
        for source in index_sources(config.indexer_types, config.num_hidden_layers)
    )


def _has_sliding_window(config: Any) -> bool:
    # Qwen names a window that perhaps no layer uses.
    if layer_types := getattr(config, "layer_types", None):
        return "sliding_attention" in layer_types
    return getattr(config, "sliding_window", None) is not None

"""What the backend refuses of a model that selects blocks."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, internals, support
from dsa_backend.vllm.blocks import PAGE_SIZE

_INDEX_WIDTH = 128
_LIMITS = {"selected blocks": 2048, "index heads": 64}


def unsupported(config: Any, family: models.Family) -> Iterator[str]:
    name, adapter = family.name, adapters.find(family)
    layers = family.describe(config.model_config.hf_text_config)
    if (layer := next((layer for layer in layers if layer.indexer), None)) is None:
        yield f"{name} without a sparse layer"
    else:
        yield from (f"{name} with {cause}" for cause in _unsupported_sizes(layer, adapter))
    if not internals.has_group(adapter.group):
        yield f"{name} on this release of vLLM (it needs a newer one)"
    yield from (f"{name} with {cause}" for cause in _unsupported_options(config, adapter))


def _unsupported_sizes(layer: models.Layer, adapter: adapters.Adapter) -> Iterator[str]:
    assert layer.indexer is not None
    choices = {
        "heads of width": (layer.key_width, adapter.head_widths),
        "index heads of width": (layer.indexer.width, (_INDEX_WIDTH,)),
        "blocks of": (layer.block, adapter.block_sizes),
    }
    for what, (value, accepted) in choices.items():
        if value not in accepted:
            yield f"{what} {value} (only {', '.join(map(str, accepted))})"
    counts = layer.indexer.top_k, layer.indexer.heads
    for (what, limit), count in zip(_LIMITS.items(), counts, strict=True):
        if count > limit:
            yield f"{count} {what} (at most {limit})"


def _unsupported_options(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
    cache, speculation = config.cache_config, config.speculative_config
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    if cache.cache_dtype == support.FP8_PAGES:
        yield f"--kv-cache-dtype {cache.cache_dtype} (use fp8)"
    if cache.user_specified_block_size and cache.block_size % PAGE_SIZE:
        yield f"--block-size {cache.block_size} (only multiples of {PAGE_SIZE})"
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "--decode-context-parallel-size above 1"
    if speculation and speculation.method in adapter.refused_speculation:
        yield f"{speculation.method} speculation"
    if (decoder := extra.get("decode_backend", "auto")) != "auto":
        yield f"decode_backend {decoder}, which has attention kernels of its own"
    if support.is_recording(config):
        yield support.SELECTIONS

"""What the backend refuses of DeepSeek-V4."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models

_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# vLLM's kernel that normalises the queries and writes the window is built for these alone.
_HEADS = (8, 16, 32, 64, 128)


def unsupported(config: Any, family: models.Family) -> Iterator[str]:
    model, parallel = config.model_config.hf_text_config, config.parallel_config
    if model.compress_rates != _RATIOS:
        yield f"DeepSeek-V4 with compress_rates={model.compress_rates} (only 4 and 128)"
    if getattr(model, "vision_n_layers", 0):
        yield "DeepSeek-V4 with a vision tower, whose image tokens attend in both directions"
    if (heads := model.num_attention_heads // parallel.tensor_parallel_size) not in _HEADS:
        yield f"DeepSeek-V4 with {heads} heads a rank (only {', '.join(map(str, _HEADS))})"
    if config.cache_config.cache_dtype == "bfloat16":
        yield "DeepSeek-V4 with --kv-cache-dtype bfloat16 (its pages are FP8)"
    if parallel.decode_context_parallel_size > 1:
        yield "DeepSeek-V4 with --decode-context-parallel-size above 1"
    if config.speculative_config and config.speculative_config.method == "dspark":
        yield "DeepSeek-V4 with DSpark speculation, whose drafts attend in both directions"

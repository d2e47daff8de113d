"""What the backend refuses of a converted model."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import internals
from dsa_backend.vllm.support import FP8_PAGES, PAGE_SIZE


def unsupported(config: Any, family: models.Family) -> Iterator[str]:
    model, cache = config.model_config.hf_config, config.cache_config
    parallel = config.parallel_config
    layers, stages = models.describe(model), parallel.pipeline_parallel_size
    if (fraction := model.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        yield f"a converted model with partial_rotary_factor={fraction}"
    if cache.cache_dtype == FP8_PAGES:
        yield f"a converted model with --kv-cache-dtype {FP8_PAGES} (use fp8)"
    if cache.user_specified_block_size and cache.block_size % PAGE_SIZE:
        yield f"--block-size {cache.block_size} (only multiples of {PAGE_SIZE})"
    # A connector that works layer by layer would leave the index keys behind.
    if config.kv_transfer_config is not None or cache.kv_offloading_size:
        yield "a converted model with a KV connector or --kv-offloading-size"
    if parallel.decode_context_parallel_size > 1:
        yield "a converted model with --decode-context-parallel-size above 1"
    for stage in range(1, stages):
        first, _ = internals.get_pp_indices(len(layers), stage, stages)
        if layers[first].indices_from is not None:
            yield (
                f"a pipeline stage that begins with layer {first}, which shares an earlier "
                "layer's selection (VLLM_PP_LAYER_PARTITION moves the boundary)"
            )

"""DeepSeek-V3.2 and GLM, whose whole attention layer is ours: see `layer`."""

from typing import Any

from dsa_backend.vllm import index_cache, indexer, layer, support
from dsa_backend.vllm.internals import patches


def prepare(worker: Any) -> None:
    patches.substitute("v32_layer", _build_layer)
    patches.plug_in("SparseAttnIndexer", indexer.IndexerLayer)
    patches.keep_fp32_index_scales("v32_uses_mx_scales", index_cache.IndexerMetadata)


def _build_layer(**options: Any) -> layer.LatentAttention:
    if support.is_offloading(options["vllm_config"]):
        from dsa_backend.vllm.offload import OffloadLayer

        return OffloadLayer(**options)
    return layer.LatentAttention(**options)

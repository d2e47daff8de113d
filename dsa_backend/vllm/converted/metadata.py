"""What a converted model's layers share in one step, and the cache of their index keys."""

from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend.vllm.builder import Step, StepBuilder
from dsa_backend.vllm.index_cache import IndexerBackend
from dsa_backend.vllm.internals import (
    AttentionLayerBase,
    FullAttentionManager,
    MLAAttentionSpec,
    SparseCacheRole,
    get_current_vllm_config,
)
from dsa_kernels.formats import FP8_INDEX_BYTES


class MetadataBuilder(StepBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        positions = torch.arange(self.top_k(), dtype=torch.int32, device=self.device)
        self._all_keys = positions.expand(self.most_rows, -1)

    def build(self, *arguments: Any, **options: Any) -> Step:
        step = super().build(*arguments, **options)
        if step.max_seq_len <= self._all_keys.shape[1]:  # no row sees more than top-k
            step.all_keys = self._all_keys
        return step


class IndexCache(nn.Module, AttentionLayerBase):
    """Has vLLM allocate a layer's index keys beside its keys and values."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.kv_cache = name, torch.tensor([])
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type:
        return IndexerBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=FP8_INDEX_BYTES,
            dtype=torch.uint8,
            cache_role=SparseCacheRole.INDEXER,
        )
        return FullAttentionManager.layer_config(spec)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)

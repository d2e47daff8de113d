"""What a converted model's layers share in one step, and the cache of their index keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.builder import RowsBuilder
from dsa_backend.vllm.index_cache import IndexerBackend
from dsa_backend.vllm.internals import (
    AttentionLayerBase,
    CommonAttentionMetadata,
    FullAttentionManager,
    MLAAttentionSpec,
    SparseCacheRole,
    get_current_vllm_config,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.segments import cut_step
from dsa_backend.vllm.support import PAGE_SIZE
from dsa_kernels.formats import FP8_INDEX_BYTES


@dataclass
class Metadata:
    segments: tuple[Segment, ...]
    slot_mapping: Tensor
    all_keys: Tensor | None  # every row's selection, if no row sees more than top-k


class MetadataBuilder(RowsBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        capacity = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._k = self.vllm_config.model_config.hf_config.index_topk
        self.rows = Rows(capacity, self._k, self.device)
        positions = torch.arange(self._k, dtype=torch.int32, device=self.device)
        self._all_keys = positions.expand(capacity, -1)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        decodes = split_decodes_and_prefills(batch, self.decode_tokens)[0]
        self.describe_rows(batch, decodes, batch.num_reqs)
        return Metadata(
            segments=cut_step(self.rows, PAGE_SIZE, batch, decodes),
            slot_mapping=batch.slot_mapping,
            all_keys=self._all_keys if batch.max_seq_len <= self._k else None,
        )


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

"""What DeepSeek-V4's layers share in one step, for each of its caches.

A layer has a window cache, and may have a compressed cache and an index cache. All are described
alike and split into the same segments; they differ in how many tokens a key stands for.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.builder import Step, StepBuilder
from dsa_backend.vllm.declared import OurMetadata
from dsa_backend.vllm.internals import (
    CommonAttentionMetadata,
    DeepseekSparseSWABackend,
    DeepseekV4IndexerBackend,
    DeepseekV4SparseMLABackend,
    get_compressed_slot_mapping,
)


@dataclass
class CacheMetadata(Step):
    # vLLM's cache writers and its indexer read these, and the slots.
    block_size: int
    max_seq_len: int
    num_decode_tokens: int
    num_prefill_tokens: int


class CacheMetadataBuilder(StepBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._ratio = self.kv_cache_spec.tokens_per_state
        self.page_rows = self.kv_cache_spec.block_size // self._ratio
        # Draft layers have only a window, whose slots the runner keeps current.
        self.supports_draft_decode_metadata_update = self._ratio == 1
        k = self.vllm_config.model_config.hf_text_config.index_topk
        self.rows = Rows(self.most_rows, k, self.device, ratio=self._ratio)
        self._slots = torch.empty(self.most_rows, dtype=torch.int64, device=self.device)

    def metadata_for(self, segments: tuple[Segment, ...], batch: Any, decode_tokens: int) -> Step:
        return CacheMetadata(
            segments=segments,
            batch=batch,
            slot_mapping=batch.slot_mapping if self._ratio == 1 else self._compressed_slots(batch),
            block_size=self.kv_cache_spec.block_size,
            max_seq_len=batch.max_seq_len,
            num_decode_tokens=decode_tokens,
            num_prefill_tokens=batch.num_actual_tokens - decode_tokens,
        )

    def _compressed_slots(self, batch: CommonAttentionMetadata) -> Tensor:
        return get_compressed_slot_mapping(
            num_tokens=batch.num_actual_tokens,
            slot_mapping=batch.slot_mapping,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            block_size=self.page_rows,
            compress_ratio=self._ratio,
            out=self._slots,
        )


class WindowBackend(OurMetadata, DeepseekSparseSWABackend):
    name, builder = "DSA_WINDOW", CacheMetadataBuilder


class CompressedBackend(OurMetadata, DeepseekV4SparseMLABackend):
    name, builder = "DSA_COMPRESSED", CacheMetadataBuilder


class IndexBackend(OurMetadata, DeepseekV4IndexerBackend):
    name, builder = "DSA_COMPRESSED_INDEXER", CacheMetadataBuilder

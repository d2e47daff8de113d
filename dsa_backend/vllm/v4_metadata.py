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
from dsa_backend.vllm.builder import RowsBuilder
from dsa_backend.vllm.declared import OurMetadata
from dsa_backend.vllm.internals import (
    CommonAttentionMetadata,
    DeepseekSparseSWABackend,
    DeepseekV4IndexerBackend,
    DeepseekV4SparseMLABackend,
    get_compressed_slot_mapping,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.segments import cut_step


@dataclass
class CacheMetadata:
    segments: tuple[Segment, ...]
    batch: CommonAttentionMetadata
    # vLLM's cache writers and its indexer read the rest.
    slot_mapping: Tensor
    block_size: int
    max_seq_len: int
    num_decode_tokens: int
    num_prefill_tokens: int


class CacheMetadataBuilder(RowsBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.vllm_config
        self._ratio = self.kv_cache_spec.tokens_per_state
        self._page_size = self.kv_cache_spec.block_size // self._ratio
        # Draft layers have only a window, whose slots the runner keeps current.
        self.supports_draft_decode_metadata_update = self._ratio == 1
        capacity = config.scheduler_config.max_num_batched_tokens
        k = config.model_config.hf_text_config.index_topk
        self.rows = Rows(capacity, k, self.device, ratio=self._ratio)
        self._slots = torch.empty(capacity, dtype=torch.int64, device=self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CacheMetadata:
        batch = common_attn_metadata
        decodes, _, decode_tokens, prefill_tokens = split_decodes_and_prefills(
            batch, self.decode_tokens
        )
        self.describe_rows(batch, decodes, batch.num_reqs)
        return CacheMetadata(
            segments=cut_step(self.rows, self._page_size, batch, decodes),
            batch=batch,
            slot_mapping=batch.slot_mapping if self._ratio == 1 else self._compressed_slots(batch),
            block_size=self.kv_cache_spec.block_size,
            max_seq_len=batch.max_seq_len,
            num_decode_tokens=decode_tokens,
            num_prefill_tokens=prefill_tokens,
        )

    def update_draft_decode_metadata(self, metadata: CacheMetadata) -> None:
        batch = metadata.batch
        self.describe_rows(batch, batch.num_reqs, batch.num_reqs)

    def _compressed_slots(self, batch: CommonAttentionMetadata) -> Tensor:
        return get_compressed_slot_mapping(
            num_tokens=batch.num_actual_tokens,
            slot_mapping=batch.slot_mapping,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            block_size=self._page_size,
            compress_ratio=self._ratio,
            out=self._slots,
        )


class WindowBackend(OurMetadata, DeepseekSparseSWABackend):
    name, builder = "DSA_WINDOW", CacheMetadataBuilder


class CompressedBackend(OurMetadata, DeepseekV4SparseMLABackend):
    name, builder = "DSA_COMPRESSED", CacheMetadataBuilder


class IndexBackend(OurMetadata, DeepseekV4IndexerBackend):
    name, builder = "DSA_COMPRESSED_INDEXER", CacheMetadataBuilder

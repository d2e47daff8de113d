"""Kimi K3.1's indexer and attention. vLLM's kernels write both caches and prepare the queries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_backend.vllm.builder import compressed_slots
from dsa_backend.vllm.declared import OurMetadata
from dsa_backend.vllm.hybrid import attention, kimi_delta
from dsa_backend.vllm.index_cache import IndexerMetadataBuilder
from dsa_backend.vllm.indexer import IndexerLayer
from dsa_backend.vllm.internals import (
    DeepseekV32IndexerMetadata,
    KimiK3DSAIndexer,
    KimiK3IndexerBackend,
    indexer_q_quant_fold_weights,
    patches,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.support import PAGE_SIZE


def prepare(worker: Any) -> None:
    patches.substitute("hybrid_layer", attention.build_layer)
    patches.substitute("KimiK3DSAIndexer", Indexer)
    patches.keep_fp32_index_scales("kimi_uses_mx_scales", IndexMetadata)
    patches.plug_in("KimiK3DeltaAttention", kimi_delta.DeltaAttention)
    patches.wrap("kimi_prefill", kimi_delta.prefill)


@dataclass
class IndexMetadata(DeepseekV32IndexerMetadata):
    """vLLM's writers insist on its class."""


class IndexMetadataBuilder(IndexerMetadataBuilder):
    supports_draft_decode_metadata_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        capacity = self.vllm_config.scheduler_config.max_num_batched_tokens
        self._slots = torch.empty(capacity, dtype=torch.int64, device=self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        # The runner's slots count whole blocks, and this cache's table their pages.
        slots = compressed_slots(batch, PAGE_SIZE, 1, self._slots)
        decodes, prefills, decode_tokens, prefill_tokens = split_decodes_and_prefills(batch)
        return IndexMetadata(
            seq_lens=batch.seq_lens,
            max_seq_len=batch.max_seq_len,
            slot_mapping=slots,
            block_table=batch.block_table_tensor,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            num_prefills=prefills,
            num_prefill_tokens=prefill_tokens,
        )


class IndexBackend(OurMetadata, KimiK3IndexerBackend):
    name, builder = "DSA_PACKED_INDEXER", IndexMetadataBuilder


class Attention(attention.Attention):
    index_backend = IndexBackend


class AttentionBackend(attention.AttentionBackend):
    impl = Attention


class _IndexerLayer(IndexerLayer):
    attention_backend = AttentionBackend


class Indexer(KimiK3DSAIndexer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.indexer_op = _IndexerLayer(self.k_cache, self.topk_indices_buffer)

    def score(
        self, hidden_states: Tensor, index_q: Tensor, index_weights: Tensor, index_k: Tensor | None
    ) -> Tensor:
        scale = self.index_softmax_scale * self.indexer_weight_scale
        q, weights = indexer_q_quant_fold_weights(index_q, index_weights, scale, index_q.shape[1])
        return self.indexer_op(hidden_states, q, index_k, weights)

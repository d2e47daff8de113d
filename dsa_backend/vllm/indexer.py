"""The indexer: fills vLLM's shared buffer with each query's selected positions.

vLLM's fused kernels have already written the keys and quantised the queries. The attention layer's
metadata describes the rows, so the index cache's own metadata is only its block table.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsa_backend.vllm.context_parallel import keep_global_top_k
from dsa_backend.vllm.internals import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    extract_layer_index,
    get_dcp_group,
    get_forward_context,
)
from dsa_backend.vllm.metadata import PAGE_SIZE, Metadata, Segment
from dsa_kernels import Selection, paged_indexer_topk
from dsa_kernels.runtime import workspace

# Every rank's candidates for this many rows are gathered at once: 16 MiB a rank.
_MERGED_ROWS = 1024


class Indexer:
    def __init__(self, prefix: str, config: Any, implementation: str, output_width: int) -> None:
        self._cache_name = f"{prefix}.k_cache"
        self._layer_name = f"{prefix.removesuffix('.indexer')}.attn"
        self._implementation = implementation
        self._output_width = output_width
        self._config = config
        self._is_sharded = config.parallel_config.decode_context_parallel_size > 1
        layers = config.model_config.hf_text_config.num_hidden_layers
        self._is_draft = extract_layer_index(prefix) >= layers

    def select(self, pages: Tensor, q: Tensor, weights: Tensor, indices: Tensor) -> None:
        """Rows that attend densely are left as they are, except in a draft layer."""
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):
            self._reserve_memory(q)
            return
        metadata: Metadata = step[self._layer_name]
        table = step[self._cache_name].block_table

        for segment in metadata.segments:
            self._select(pages, table, q[segment.rows], weights[segment.rows], segment, indices)
        # Later draft steps may reuse the selection of a row that itself attends densely.
        if self._is_draft and (dense := metadata.dense_segment):
            self._select(pages, table, q[dense.rows], weights[dense.rows], dense, indices)
        if metadata.shardq is not None:
            shard = metadata.shardq.attn_metadata
            own_q = q.view(torch.uint8).index_select(0, shard.tokens).view(q.dtype)
            own_weights = weights.index_select(0, shard.tokens)
            self._select(pages, table, own_q, own_weights, shard.segments[0], indices)

    def _select(
        self,
        pages: Tensor,
        table: Tensor,
        q: Tensor,
        weights: Tensor,
        segment: Segment,
        indices: Tensor,
    ) -> None:
        table, indices = table[segment.table_window], indices[segment.rows]

        def run(q: Tensor, weights: Tensor, requests: Tensor, ends: Tensor, out: Selection) -> None:
            paged_indexer_topk(
                q,
                pages,
                weights,
                table,
                requests,
                ends,
                indices.shape[1],
                return_scores=out.scores is not None,
                max_keys=segment.max_keys,
                tokens_per_request=segment.tokens_per_request,
                out=out,
                implementation=self._implementation,
            )

        if not self._is_sharded:
            run(q, weights, segment.requests, segment.ends, Selection(indices))
            return
        interleave = self._config.parallel_config.cp_kv_cache_interleave_size
        step = _MERGED_ROWS - _MERGED_ROWS % (segment.tokens_per_request or 1)
        for start in range(0, len(q), step):
            rows = slice(start, start + step)
            own = indices[rows]
            scores = own.new_empty(own.shape, dtype=torch.float32)
            selection = Selection(own, scores)
            run(q[rows], weights[rows], segment.requests[rows], segment.ends[rows], selection)
            keep_global_top_k(own, scores, get_dcp_group(), interleave, self._implementation)

    def _reserve_memory(self, q: Tensor) -> None:
        """vLLM sizes its cache by the peak of a run without metadata, which skips attention."""
        output = q.new_empty((len(q), self._output_width), dtype=self._config.model_config.dtype)
        if self._implementation == "sm90":
            workspace.reserve(q.device)
        del output


@dataclass
class IndexerMetadata:
    block_table: Tensor


class IndexerMetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:  # abstract in the base class
        super().__init__(*arguments, **options)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IndexerMetadata:
        return IndexerMetadata(common_attn_metadata.block_table_tensor)

    def update_draft_decode_metadata(self, metadata: IndexerMetadata) -> None:
        """The block table is a view of the runner's, which is already current."""


class IndexerBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "DSA_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return IndexerMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]

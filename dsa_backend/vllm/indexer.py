"""The indexer: fills vLLM's shared buffer with each query's selected positions.

vLLM's kernels write the keys and quantise the queries. The attention layer's metadata describes the
rows, so the index cache's own metadata is only its block table and slots.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend.vllm import kernels
from dsa_backend.vllm.context_parallel import keep_global_top_k
from dsa_backend.vllm.internals import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    eager_break_during_capture,
    extract_layer_index,
    get_dcp_group,
    get_forward_context,
    indexer_k_quant_and_cache,
)
from dsa_backend.vllm.metadata import Metadata
from dsa_backend.vllm.segments import Segment
from dsa_backend.vllm.support import PAGE_SIZE
from dsa_kernels import Selection, paged_indexer_topk

# Every rank's candidates for this many rows are gathered at once: 16 MiB a rank.
_MERGED_ROWS = 1024


class Indexer:
    def __init__(
        self, cache_name: str, config: Any, implementation: str, output_width: int
    ) -> None:
        self._cache_name = cache_name
        self._layer_name = f"{cache_name.removesuffix('.indexer.k_cache')}.attn"
        self._implementation = implementation
        self._output_width = output_width
        self._config = config
        self._is_sharded = config.parallel_config.decode_context_parallel_size > 1
        layers = config.model_config.hf_text_config.num_hidden_layers
        self._is_draft = extract_layer_index(cache_name) >= layers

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
        kernels.reserve_workspace(q.device, self._implementation)
        del output


class IndexerLayer(nn.Module):
    """Takes the place of vLLM's `SparseAttnIndexer`, which also writes the new keys."""

    topk_backend = logits_dtype = None  # DeepSeek-V3.2 reads these, and never calls the layer

    def __init__(self, k_cache: Any, topk_indices_buffer: Tensor, **_: Any) -> None:
        super().__init__()
        self.k_cache, self.topk_indices_buffer = k_cache, topk_indices_buffer

    @eager_break_during_capture
    def forward(
        self, hidden_states: Tensor, q: Tensor, keys: Tensor | None, weights: Tensor
    ) -> Tensor:
        """`keys` is None if the model has written them itself."""
        pages, step = self.k_cache.kv_cache, get_forward_context().attn_metadata
        if keys is not None and isinstance(step, dict):
            slots = step[self.k_cache.prefix].slot_mapping
            indexer_k_quant_and_cache(keys[: len(slots)], pages, slots, keys.shape[1], "ue8m0")
        self.k_cache.dsa_select(pages, q, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer


@dataclass
class IndexerMetadata:
    block_table: Tensor
    slot_mapping: Tensor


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
        batch = common_attn_metadata
        return IndexerMetadata(batch.block_table_tensor, batch.slot_mapping)

    def update_draft_decode_metadata(self, metadata: IndexerMetadata) -> None:
        """Both tensors are views of the runner's, which are already current."""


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

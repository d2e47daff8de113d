"""The indexer: fills vLLM's shared buffer with each query's selected positions.

vLLM's kernels write the keys and quantise the queries.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend import serving
from dsa_backend.vllm import kernels, recorder, support
from dsa_backend.vllm.context_parallel import keep_global_top_k
from dsa_backend.vllm.internals import (
    compute_skip_topk_layers,
    eager_break_during_capture,
    extract_layer_index,
    get_dcp_group,
    get_forward_context,
    get_pp_indices,
    indexer_k_quant_and_cache,
)
from dsa_backend.vllm.metadata import Metadata

# Every rank's candidates for this many rows are gathered at once: 16 MiB a rank.
_MERGED_ROWS = 1024


class Indexer:
    def __init__(
        self, cache_name: str, config: Any, implementation: str, output_width: int
    ) -> None:
        self._cache_name = cache_name
        self._layer_name = f"{cache_name.rsplit('.', 2)[0]}.attn"
        self._implementation = implementation
        self._output_width = output_width
        self.config = config
        self._is_sharded = config.parallel_config.decode_context_parallel_size > 1
        self._is_passed_on = is_passed_on(config, cache_name)

    def select(self, pages: Tensor, q: Tensor, weights: Tensor, indices: Tensor) -> None:
        """Select for the rows that this rank attends sparsely, or for all if they are passed on."""
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):
            self._reserve_memory(q)
            return
        metadata: Metadata = step[self._layer_name]
        table, segments = step[self._cache_name].block_table, list(metadata.segments)
        if self._is_passed_on and metadata.dense_segment:
            segments.append(metadata.dense_segment)
        if metadata.shardq is not None:
            shard = metadata.shardq.attn_metadata
            if self._is_passed_on:
                segments.append(shard.all_prefills)
            else:
                own_q = q.view(torch.uint8).index_select(0, shard.tokens).view(q.dtype)
                own_weights = weights.index_select(0, shard.tokens)
                packed = indices[shard.all_prefills.rows]
                self._select(shard.segments, own_q, own_weights, pages, packed, table)
        self._select(segments, q, weights, pages, indices, table)
        cache = get_forward_context().no_compile_layers[self._cache_name]
        recorder.note(cache, indices, metadata.num_actual_tokens)

    def _select(
        self,
        segments: Sequence[serving.Segment],
        q: Tensor,
        weights: Tensor,
        pages: Tensor,
        indices: Tensor,
        table: Tensor,
    ) -> None:
        inputs, implementation = (q, weights, pages, indices), self._implementation
        select = functools.partial(serving.select, implementation=implementation)
        if not self._is_sharded:
            select(segments, *inputs, block_table=table)
            return
        interleave = self.config.parallel_config.cp_kv_cache_interleave_size
        for part in (part for segment in segments for part in segment.split(_MERGED_ROWS)):
            (own,) = select([part], *inputs, block_table=table, return_scores=True)
            assert own.scores is not None
            keep_global_top_k(own.indices, own.scores, get_dcp_group(), interleave, implementation)

    def _reserve_memory(self, q: Tensor) -> None:
        """vLLM sizes its cache by the peak of a run without metadata, which skips attention."""
        output = q.new_empty((len(q), self._output_width), dtype=self.config.model_config.dtype)
        kernels.reserve_workspace(q.device, self._implementation)
        del output


def is_passed_on(config: Any, layer_name: str) -> bool:
    """Whether the selection that a layer uses is recorded, or outlives its draft step or stage.

    vLLM moves such indices as if every rank held every token's, in the token's own row. Otherwise
    a rank's share of a token-sharded prefill is packed behind the decodes.
    """
    model, layer = config.model_config.hf_text_config, extract_layer_index(layer_name)
    layers, stages = model.num_hidden_layers, config.parallel_config.pipeline_parallel_size
    if layer >= layers:
        draft = config.speculative_config.draft_model_config.hf_config
        return bool(getattr(draft, "index_share_for_mtp_iteration", False))
    if support.is_recording(config):
        return True
    shared = compute_skip_topk_layers(model)
    # A stage must begin with a shared layer, and no indexer may run between that and this one.
    starts = (get_pp_indices(layers, stage, stages)[0] for stage in range(1, stages))
    return any(
        {start, *range(min(layer, start) + 1, max(layer, start) + 1)} <= shared for start in starts
    )


class IndexerLayer(nn.Module):
    """Takes the place of vLLM's `SparseAttnIndexer`, which also writes the new keys."""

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

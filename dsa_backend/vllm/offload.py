"""V3.2 and GLM under vLLM's HiSparse, which keeps the latent cache in host memory.

vLLM moves the rows, and keeps each request's newest pages on the GPU. A step takes the path and the
kernels that it would take without offload, and only reads its rows from elsewhere:

| Rows | Read from |
|---|---|
| decodes | the GPU's pages, or the request's hot buffer, into which vLLM loads what is missing |
| prefills, while every page of the step is on the GPU | those pages |
| other prefills | a staged copy of their contexts, one layer at a time |
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.serving import Segment
from dsa_backend.vllm import backend
from dsa_backend.vllm.internals import (
    CommonAttentionMetadata,
    SparseMLAPrefillRoute,
    align_blocks_to_rows,
    build_hisparse_prefill_staging_plan,
    get_current_vllm_config,
    get_forward_context,
)
from dsa_backend.vllm.layer import LatentAttention
from dsa_backend.vllm.metadata import Metadata, MetadataBuilder
from dsa_backend.vllm.support import FP8_PAGES, PAGE_SIZE
from dsa_kernels.formats import FP8_LATENT_BYTES
from dsa_kernels.runtime.layout import ceil_div

Located = tuple[Segment, Tensor, Tensor]  # with the pages and the lists that it attends to

_LEAST_STAGED_PAGES = 2048


def _most_staged_pages(config: Any) -> int:
    """Many prefix hits in one step could otherwise ask for the whole host pool."""
    return max(ceil_div(config.model_config.max_model_len, PAGE_SIZE), _LEAST_STAGED_PAGES)


@functools.cache  # for good, since graphs keep its address
def _identity(pages: int, device: torch.device) -> Tensor:
    return torch.arange(pages, dtype=torch.int32, device=device)


@dataclass
class Prefills:
    """A segment of prefills, and what it takes to find their pages."""

    segment: Segment
    batch: CommonAttentionMetadata
    starts: np.ndarray  # each request's first row, and the last one's end
    most_pages: int

    @functools.cached_property
    def staged(self) -> list[tuple[Segment, Any]]:
        """Runs of requests whose contexts are staged together, each with vLLM's plan."""
        whole, runs = self.segment, []
        requests = whole.table_window[0]
        contexts = self.batch.seq_lens_cpu_upper_bound[requests].tolist()
        pages = [ceil_div(context, PAGE_SIZE) for context in contexts]
        for first, last in pairwise(_cuts(pages, self.most_pages)):
            rows = slice(int(self.starts[first]), int(self.starts[last]))
            if rows.start == rows.stop:  # other ranks have these requests' tokens
                continue
            plan = build_hisparse_prefill_staging_plan(
                whole.block_table[first:last],
                self.batch.seq_lens[requests][first:last],
                PAGE_SIZE,
                sum(pages[first:last]),
                requests.start + first,
            )
            own = slice(rows.start - whole.rows.start, rows.stop - whole.rows.start)
            run = replace(whole, rows=rows, ends=whole.ends[own], lengths=whole.lengths[own])
            run = replace(run, block_table=plan.block_table, requests=whole.requests[own] - first)
            runs.append((run, plan))
        return runs


def _cuts(sizes: list[int], most: int) -> Iterator[int]:
    """The bounds of the longest runs that each add up to at most `most`."""
    total = 0
    yield 0
    for number, size in enumerate(sizes):
        if total and total + size > most:
            total = 0
            yield number
        total += size
    yield len(sizes)


@dataclass(kw_only=True)
class OffloadMetadata(Metadata):
    prefills: Prefills | None = None


class OffloadBuilder(MetadataBuilder):
    metadata_cls = OffloadMetadata

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        layers = self.vllm_config.compilation_config.static_forward_context
        self._layer = layers[self.layer_names[0]]

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch, pages = common_attn_metadata, self._layer.hisparse_cache.view.cache
        _identity(len(pages), pages.device)  # outside any capture
        metadata = owner = super().build(common_prefix_len, batch, fast_build)
        if metadata.shardq is not None:
            owner = metadata.shardq.attn_metadata
        for segment in owner.segments:
            if segment.tokens_per_request is None:
                requests = segment.table_window[0]
                starts = batch.query_start_loc_cpu[requests.start : requests.stop + 1].numpy()
                if metadata.shardq is not None:
                    starts = metadata.shardq.local_token_ids_cpu.searchsorted(starts - starts[0])
                starts = np.append(starts[:-1], segment.rows.stop)  # with any padding
                most_pages = _most_staged_pages(self.vllm_config)
                owner.prefills = Prefills(segment, batch, starts, most_pages)
        return metadata

    def _prefill_route(self, prefill_max_seq_len: int, *_: Any, use_shardq: bool) -> Any:
        """The route without offload. vLLM would keep every prefill sparse, which rounds apart."""
        is_sparse = use_shardq or self.vllm_config.attention_config.sparse_mla_force_mqa
        if is_sparse or prefill_max_seq_len > self.topk_tokens or not self._layer.prefill_backend:
            return SparseMLAPrefillRoute.SPARSE_MQA
        return SparseMLAPrefillRoute.DENSE_MHA


class OffloadAttention(backend.Attention):
    def __init__(self, *, indexer: Any, index_group_builder: Any, **arguments: Any) -> None:
        super().__init__(indexer=indexer, **arguments)
        self.index_group, self.index_group_index = index_group_builder.register_layer(
            indexer is not None,
            get_current_vllm_config(),
            row_width=FP8_LATENT_BYTES if self.kv_cache_dtype == FP8_PAGES else self.head_size,
            kv_cache_dtype=self.kv_cache_dtype,
        )
        self._cache = self.index_group.cache(self.index_group_index)

    def forward_mqa(
        self, q: backend.Query, kv_cache: Tensor, metadata: Any, layer: Any
    ) -> tuple[Tensor, Any]:
        """`kv_cache` is in host memory. Nothing reads the LSE without context parallelism."""
        latent = q[0] if isinstance(q, tuple) else q
        out = latent.new_empty((*latent.shape[:2], self.kv_lora_rank))
        indices, prefills = self.selection(metadata, layer), metadata.prefills

        def attend(segment: Segment, pages: Tensor, lists: Tensor) -> None:
            serving.attend_latent(
                *([segment], q, pages, lists, self.scale, out),
                batch_invariant=self.batch_invariant,
                implementation=self.implementation,
            )

        if metadata.segments[0].tokens_per_request is not None:
            attend(*self.load_decodes(metadata))
        if prefills and self._cache.all_context_pages_on_device:
            attend(self._on_device(prefills.segment), self._cache.view.cache, indices)
        elif prefills:
            for segment, plan in prefills.staged:
                attend(segment, self._cache.stage_prefill_rows(kv_cache, plan), indices)
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        latent: Tensor,
        rope: Tensor,
        kv_cache: Tensor,
        metadata: Metadata,
        *arguments: Any,
        **options: Any,
    ) -> None:
        if metadata.prefill.chunked_context is not None:  # whose table names staged pages
            kv_cache = self._cache.stage_prefill_rows(kv_cache, metadata.prefill.host_staging_plan)
        super().forward_mha(q, latent, rope, kv_cache, metadata, *arguments, **options)

    def load_decodes(self, metadata: Metadata) -> Located:
        """Bring the selected rows to the GPU. Each list keeps its order, and so its sum's bits."""
        decodes, cache = metadata.segments[0], self._cache
        self.prepare_for_batch(metadata)
        self.record_logical_topk_ready()
        cache.resolve_residency(
            decodes.requests,
            cache.host_block_table,
            self.topk_indices_buffer[decodes.rows],
            block_size=PAGE_SIZE,
            num_valid_rows=metadata.query_start_loc[-1:],
        )
        pages, slots = cache.view.cache, cache.runtime.index_group.shared_topk.device_topk_rows
        # Kernels are chosen by the table's height. They share rows only between ascending lists.
        table = _identity(len(pages), pages.device).expand(len(decodes.block_table), -1)
        return replace(decodes, block_table=table, tokens_per_request=1), pages, slots

    def _on_device(self, segment: Segment) -> Segment:
        requests, pages = segment.table_window
        states = self._cache.runtime.request_state_indices[requests]
        return replace(segment, block_table=self._cache.block_table[:, pages][states])


class OffloadBackend(backend.AttentionBackend):
    builder, impl = OffloadBuilder, OffloadAttention

    @classmethod
    def supports_hisparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)


class OffloadLayer(LatentAttention):
    def __init__(self, *, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config=vllm_config, **options | {"attn_backend": OffloadBackend})
        self._staged_rows = _most_staged_pages(vllm_config) * PAGE_SIZE

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if get_forward_context().attn_metadata:
            return super().forward(positions, hidden_states)
        # vLLM sizes its cache by the peak of such a run. It stages through a second copy.
        runtime = self.hisparse_cache.runtime
        shape = (2, self._staged_rows, runtime.row_width)
        staged = positions.new_empty(shape, dtype=runtime.kv_dtype)
        out = super().forward(positions, hidden_states)
        del staged
        return out

    def _destination(self) -> tuple[Tensor, Tensor]:
        return self.hisparse_cache.view.cache, self.hisparse_cache.slot_mapping

    def _decodes(self, metadata: Metadata) -> Located:
        return self.impl.load_decodes(metadata)

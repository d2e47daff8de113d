"""The backend as vLLM sees it: one object per attention layer, which adopts the layer's indexer."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.vllm import internals, kernels
from dsa_backend.vllm.declared import OurAttention, OurBackend
from dsa_backend.vllm.index_cache import IndexerBackend
from dsa_backend.vllm.indexer import Indexer, IndexerLayer, is_passed_on
from dsa_backend.vllm.internals import (
    SparseMLACommonImpl,
    get_current_vllm_config,
    get_tp_group,
    patches,
)
from dsa_backend.vllm.metadata import Metadata, MetadataBuilder
from dsa_backend.vllm.support import FP8_PAGES, GPU_GENERATIONS, HOPPER, NAME
from dsa_backend.vllm.warm_up import Layer
from dsa_kernels import top_k
from dsa_kernels.formats import LATENT_DIM, ROPE_DIM

Query = Tensor | tuple[Tensor, Tensor]


class Attention(SparseMLACommonImpl):
    """Sparse attention over pages. The base class keeps vLLM's dense path for short prefills."""

    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False
    supports_shardq = True
    indexer_class: ClassVar[type[Indexer]] = Indexer
    index_backend: ClassVar[type] = IndexerBackend

    def __init__(
        self,
        *,
        indexer: Any,
        topk_indices_buffer: Tensor,
        index_group_builder: Any = None,
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> None:
        # Without the buffer, the base class sets up no translation of positions to cache rows.
        super().__init__(**arguments)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

        config = get_current_vllm_config()
        self._is_passed_on = functools.cache(functools.partial(is_passed_on, config))
        self.device = topk_indices_buffer.device
        self.implementation = kernels.implementation(self.device)
        self.batch_invariant = internals.is_batch_invariant()
        # Elsewhere, vLLM's dense kernels and its routes to them differ from card to card.
        is_hopper = kernels.capability(self.device) == HOPPER
        self.supports_dense_mha_prefill = is_hopper and self.dcp_world_size == 1 and sinks is None
        self.supports_dense_mha_prefill &= not self.batch_invariant
        self.sinks = self.sinks_of_all_ranks = sinks
        self.model = config.model_config.hf_text_config
        self.head_counts = {self.num_heads * self.dcp_world_size}
        if self.use_shardq:
            self.head_counts.add(self.num_heads * config.parallel_config.tensor_parallel_size)

        if indexer is not None:
            if not isinstance(getattr(indexer, "indexer_op", None), IndexerLayer):
                raise ValueError(
                    f"The {NAME} attention backend does not support the indexer "
                    f"{type(indexer).__module__}.{type(indexer).__qualname__}, or a draft "
                    "model whose target has another backend"
                )
            output_width = self.num_heads * self.dcp_world_size * self.kv_lora_rank
            cache_name = indexer.k_cache.prefix
            ours = self.indexer_class(cache_name, config, self.implementation, output_width)
            indexer.k_cache.dsa_select = ours.select  # (pages, q, weights, indices)
            patches.replace_cache_backend(indexer.k_cache, self.index_backend)

    def describe(self, heads: int) -> Layer:
        k, fp8_cache = self.topk_indices_buffer.shape[1], self.kv_cache_dtype == FP8_PAGES
        return Layer(self.model.index_n_heads, heads, k, fp8_cache, self.sinks is not None)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.sinks is not None and self.use_shardq:
            self.sinks_of_all_ranks = get_tp_group().all_gather(self.sinks.data, dim=0)
        for heads in sorted(self.head_counts):
            kernels.take_over(self.device, self.implementation, self.describe(heads))
        if self.dcp_world_size > 1:  # the merge of the ranks' selections has a kernel of its own
            scores = torch.zeros(1, 1, dtype=torch.float32, device=self.device)
            top_k(scores, scores[0].int(), 1, implementation=self.implementation)

    def selects(self, metadata: Metadata, layer: Any) -> bool:
        """Whether anything reads the layer's selection, in a step whose prefills are dense."""
        return bool(metadata.segments) or self._is_passed_on(layer.layer_name)

    def forward_mqa(
        self, q: Query, kv_cache: Tensor, metadata: Metadata, layer: Any
    ) -> tuple[Tensor, Tensor]:
        """Attend for the batch's leading rows, or for this rank's share of a sharded prefill."""
        segments, indices = metadata.segments, self.selection(metadata, layer)
        if self.dcp_world_size > 1:  # this rank kept only its part of the selection
            segments = tuple(
                replace(segment, lengths=(indices[segment.rows] >= 0).sum(1, dtype=torch.int32))
                for segment in segments
            )
        latent = q[0] if isinstance(q, tuple) else q
        out = latent.new_empty((*latent.shape[:2], self.kv_lora_rank))
        lse = serving.attend_latent(
            segments,
            q,
            kv_cache,
            indices,
            self.scale,
            out,
            sink=self.sinks if out.shape[1] == self.num_heads else self.sinks_of_all_ranks,
            batch_invariant=self.batch_invariant,
            implementation=self.implementation,
        )
        return out, lse

    def selection(self, metadata: Metadata, layer: Any) -> Tensor:
        """The lists of the rows that `forward_mqa` is given."""
        indices = self.topk_indices_buffer
        if metadata.tokens is None or metadata.all_prefills is None:
            return indices
        if self._is_passed_on(layer.layer_name):
            return indices.index_select(0, metadata.tokens)
        return indices[metadata.all_prefills.rows]


class AttentionBackend(OurAttention, OurBackend):
    builder = MetadataBuilder
    impl: type = Attention
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float32]  # `refusals` narrows this
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", FP8_PAGES]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_DIM + ROPE_DIM]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major in GPU_GENERATIONS

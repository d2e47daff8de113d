"""GLM without RoPE: its indexer selects `index_topk` tokens in pools, and the unfinished pool.

vLLM's kernels prepare the queries and list the pools' tokens. Its writer of the keys assumes that
each chunk of a prompt begins a pool, which its scheduler does not ensure, so ours runs instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dsa_backend import serving
from dsa_backend.serving.pools import write_pools
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.backend import Query
from dsa_backend.vllm.declared import OurMetadata
from dsa_backend.vllm.hybrid import attention, pooled_delta
from dsa_backend.vllm.index_cache import IndexerMetadataBuilder
from dsa_backend.vllm.indexer import Indexer, IndexerLayer
from dsa_backend.vllm.internals import (
    CommonAttentionMetadata,
    Glm5NextIndexerBackend,
    KpoolTailBackend,
    eager_break_during_capture,
    expand_pools_and_append_tail,
    get_forward_context,
    max_decode_query_len,
    patches,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.metadata import Metadata
from dsa_backend.vllm.support import FP8_PAGES
from dsa_backend.vllm.warm_up import Layer
from dsa_kernels.formats import LATENT_DIM


def prepare(worker: Any) -> None:
    patches.substitute("hybrid_layer", attention.build_layer)
    patches.plug_in("SparseAttnIndexerKpool", PoolIndexerLayer)
    patches.plug_in("Glm5NextLinearAttention", pooled_delta.DeltaAttention)


@dataclass
class PoolMetadata:
    batch: CommonAttentionMetadata
    block_table: Tensor
    # vLLM keeps its fused decode of the other layers only if these show a step of decodes.
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int


class PoolMetadataBuilder(IndexerMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        counts = split_decodes_and_prefills(batch, max_decode_query_len(self.vllm_config))
        return PoolMetadata(batch, batch.block_table_tensor, *counts[:3])


class PoolBackend(OurMetadata, Glm5NextIndexerBackend):
    name, builder = "DSA_POOLS", PoolMetadataBuilder


class RingBackend(OurMetadata, KpoolTailBackend):
    name, builder = "DSA_POOL_RING", PoolMetadataBuilder


class PoolIndexer(Indexer):
    def _select(
        self,
        segments: Sequence[serving.Segment],
        q: Tensor,
        weights: Tensor,
        pages: Tensor,
        indices: Tensor,
        table: Tensor,
    ) -> None:
        model = self.config.model_config.hf_text_config
        pool, heads = model.index_kpool, model.index_n_heads  # vLLM pads them for DeepGEMM
        for segment in segments:
            rows, ends = segment.rows, segment.ends
            chosen = indices.new_empty((len(ends), model.index_topk // pool))
            of_pools = replace(
                segment,
                rows=slice(0, len(ends)),
                ends=ends // pool,
                max_keys=max(segment.max_keys // pool, 1),
            )
            super()._select(
                [of_pools], q[rows, :heads], weights[rows, :heads], pages, chosen, table
            )
            # vLLM's kernel would compile again for another alignment.
            aligned = ends.clone() if rows.start else ends
            expand_pools_and_append_tail(chosen, aligned, pool, out=indices[rows])


class MetadataBuilder(attention.MetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        pool = self.vllm_config.model_config.hf_text_config.index_kpool
        # A list ends in -1 where the unfinished pool is shorter than it may be.
        self.rows = Rows(self.most_rows, self.topk_tokens + pool - 1, self.device)


class Attention(attention.Attention):
    indexer_class, index_backend = PoolIndexer, PoolBackend

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # The dense path would gather FP8 rows with their unused RoPE part.
        self.supports_dense_mha_prefill &= self.kv_cache_dtype != FP8_PAGES

    def describe(self, heads: int) -> Layer:
        pools = self.model.index_topk // self.model.index_kpool
        layer = super().describe(heads)
        return Layer(layer.index_heads, heads, layer.k, layer.fp8_cache, rope=False, pools=pools)

    def forward_mqa(
        self, q: Query, kv_cache: Tensor, metadata: Metadata, layer: Any
    ) -> tuple[Tensor, Tensor]:
        latent = q[0] if isinstance(q, tuple) else q
        return super().forward_mqa(latent, kv_cache, metadata, layer)


class AttentionBackend(attention.AttentionBackend):
    builder, impl = MetadataBuilder, Attention

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_DIM]


class PoolIndexerLayer(IndexerLayer):
    """Takes the place of vLLM's `SparseAttnIndexerKpool`."""

    attention_backend = AttentionBackend

    def __init__(self, tail_cache: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.tail_cache = tail_cache
        patches.replace_cache_backend(tail_cache, RingBackend)

    def forward(
        self,
        hidden_states: Tensor,
        q: Tensor,
        keys: Tensor,
        weights: Tensor,
        *,
        gate_score: Tensor,
        compress_ape: Tensor,
        **_: Any,
    ) -> Tensor:
        self._write_and_select(q, keys, weights, gate_score, compress_ape)
        return self.topk_indices_buffer

    @eager_break_during_capture
    def _write_and_select(
        self, q: Tensor, keys: Tensor, weights: Tensor, gates: Tensor, biases: Tensor
    ) -> None:
        pages, step = self.k_cache.kv_cache, get_forward_context().attn_metadata
        if isinstance(step, dict):
            pools, rings = step[self.k_cache.prefix], step[self.tail_cache.prefix]
            batch = pools.batch
            write_pools(
                keys,
                gates,
                biases,
                batch.query_start_loc,
                batch.seq_lens[: batch.num_reqs],
                batch.max_query_len,
                pages,
                pools.block_table,
                self.tail_cache.kv_cache,
                rings.block_table,
            )
        self.k_cache.dsa_select(pages, q, weights, self.topk_indices_buffer)

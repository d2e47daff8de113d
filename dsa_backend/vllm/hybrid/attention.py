"""Latent attention whose cache shares its blocks with recurrent states."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from dsa_backend.serving import Segment, pages
from dsa_backend.vllm import backend, metadata
from dsa_backend.vllm.internals import CommonAttentionMetadata, MLAAttention, MultipleOf
from dsa_backend.vllm.support import PAGE_SIZE

# Of the distance between blocks, in bytes. It keeps the pages of 2 TiB countable in an int32.
_ALIGNMENT = 1024


def build_layer(indexer: Any = None, **arguments: Any) -> Any:
    """vLLM's `MLAAttention`, on the backend that our layer in its indexer names."""
    ours = getattr(getattr(indexer, "indexer_op", None), "attention_backend", None)
    return MLAAttention(**arguments, indexer=indexer, attn_backend=ours)


class MetadataBuilder(metadata.MetadataBuilder):
    _table: pages.PageTable | None = None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> metadata.Metadata:
        batch, config = common_attn_metadata, self.vllm_config
        if self._table is None:  # the cache is bound after its builders are made
            blocks = config.compilation_config.static_forward_context[self.layer_names[0]].kv_cache
            shape = config.scheduler_config.max_num_seqs, batch.block_table_tensor.shape[1]
            self._table = pages.PageTable(blocks, PAGE_SIZE, *shape)
        self._pages = self._table.fill(batch.block_table_tensor, batch.max_seq_len)
        return super().build(common_prefix_len, batch, fast_build)

    def update_draft_decode_metadata(self, step: metadata.Metadata) -> None:
        assert self._table is not None
        self._table.fill(step.block_table)
        super().update_draft_decode_metadata(step)

    def cut_segment(
        self, batch: CommonAttentionMetadata, *requests: int, **options: Any
    ) -> Segment:
        in_pages = replace(batch, block_table_tensor=self._pages)
        return super().cut_segment(in_pages, *requests, **options)


class AttentionBackend(backend.AttentionBackend):
    builder = MetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_SIZE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return replace(spec, block_stride_alignment=_ALIGNMENT)


class Attention(backend.Attention):
    def forward_mqa(
        self, q: backend.Query, kv_cache: Tensor, metadata: metadata.Metadata, layer: Any
    ) -> tuple[Tensor, Tensor]:
        return super().forward_mqa(q, pages.subdivided(kv_cache, PAGE_SIZE), metadata, layer)

"""An index cache's metadata: its table and slots. The attention layer's describes the rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsa_backend.vllm.internals import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
)
from dsa_backend.vllm.support import PAGE_SIZE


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

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

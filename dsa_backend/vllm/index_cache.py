"""An index cache's metadata: its table and slots. The attention layer's describes the rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsa_backend.vllm.declared import OurBackend
from dsa_backend.vllm.internals import AttentionCGSupport, AttentionMetadataBuilder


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


class IndexerBackend(OurBackend):
    name, builder = "DSA_INDEXER", IndexerMetadataBuilder

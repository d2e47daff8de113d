"""What the attention layers' metadata builders have in common, whatever the model."""

from dataclasses import replace
from typing import Any

from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.internals import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)


class RowsBuilder(AttentionMetadataBuilder):
    """Describes each step in `rows`, whose buffers persist, so that decodes replay in graphs."""

    rows: Rows

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.decode_tokens = max_decode_query_len(self.vllm_config)
        self.reorder_batch_threshold = self.decode_tokens

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        # The bound on the keys is frozen into the graph.
        longest = self.vllm_config.model_config.max_model_len
        return self.build(0, replace(common_attn_metadata, max_seq_len=longest))

    def describe_rows(self, batch: Any, first_prefill: int, first_dense: int) -> None:
        """`batch` is vLLM's common metadata, or a layer's, which names these fields alike."""
        self.rows.describe(
            batch.query_start_loc,
            batch.seq_lens[: batch.num_reqs],
            batch.num_actual_tokens,
            first_prefill,
            first_dense,
        )

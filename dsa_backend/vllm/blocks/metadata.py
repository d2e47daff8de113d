"""What the sparse layers of one step share."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.builder import RowsBuilder
from dsa_backend.vllm.internals import CommonAttentionMetadata, split_decodes_and_prefills
from dsa_backend.vllm.segments import cut_step


@dataclass
class Metadata:
    segments: tuple[Segment, ...]
    batch: CommonAttentionMetadata
    # vLLM's layers read these.
    num_actual_tokens: int
    max_query_len: int
    slot_mapping: Tensor


class MetadataBuilder(RowsBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.vllm_config
        layer = config.compilation_config.static_forward_context[self.layer_names[0]]
        capacity = config.scheduler_config.max_num_batched_tokens
        # These lengths count tokens, so they only bound the blocks. The lists end in -1s.
        self.rows = Rows(capacity, layer.impl.sizes.k, self.device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        decodes = split_decodes_and_prefills(batch, self.decode_tokens)[0]
        self.describe_rows(batch, decodes, batch.num_reqs)
        return Metadata(
            segments=cut_step(self.rows, self.kv_cache_spec.block_size, batch, decodes),
            batch=batch,
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            slot_mapping=batch.slot_mapping,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        batch = metadata.batch
        self.describe_rows(batch, batch.num_reqs, batch.num_reqs)

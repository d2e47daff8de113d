"""What the sparse layers of one step share."""

from dataclasses import dataclass
from typing import Any

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.builder import Step, StepBuilder


@dataclass
class Metadata(Step):
    # vLLM's layers read these, and the slots.
    num_actual_tokens: int
    max_query_len: int


class MetadataBuilder(StepBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        layer = self.vllm_config.compilation_config.static_forward_context[self.layer_names[0]]
        self.page_rows = self.kv_cache_spec.block_size
        # These lengths count tokens, so they only bound the blocks. The lists end in -1s.
        self.rows = Rows(self.most_rows, layer.impl.sizes.k, self.device)

    def metadata_for(self, segments: tuple[Segment, ...], batch: Any, decode_tokens: int) -> Step:
        counts = batch.num_actual_tokens, batch.max_query_len
        return Metadata(segments, batch, batch.slot_mapping, *counts)

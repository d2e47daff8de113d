"""What the attention layers' metadata builders have in common, whatever the model."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.internals import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    get_compressed_slot_mapping,
    max_decode_query_len,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.support import PAGE_SIZE


class RowsBuilder(AttentionMetadataBuilder):
    """Describes each step in `rows`, whose buffers persist, so that decodes replay in graphs."""

    rows: Rows
    page_rows = PAGE_SIZE

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.most_rows = self.vllm_config.scheduler_config.max_num_batched_tokens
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

    def cut_segment(
        self, batch: CommonAttentionMetadata, first: int, last: int, *, is_decode: bool = False
    ) -> Segment:
        """The rows of requests [first, last). The batch's last segment includes its padding."""
        if first == 0 and last == batch.num_reqs:
            rows, longest = slice(0, batch.num_actual_tokens), batch.max_seq_len
            most_queries = batch.max_query_len
        else:
            starts = batch.query_start_loc_cpu[first : last + 1]
            stop = batch.num_actual_tokens if last == batch.num_reqs else int(starts[-1])
            rows = slice(int(starts[0]), stop)
            longest = int(batch.seq_lens_cpu_upper_bound[first:last].max())
            most_queries = int(starts.diff().max())

        max_keys = max(self.rows.most_keys_of_a_rank(longest), 1)
        tokens_per_request, pages = None, slice(-(-max_keys // self.page_rows))
        if is_decode:
            is_uniform = rows.stop - rows.start == most_queries * (last - first)
            tokens_per_request, pages = most_queries if is_uniform else 1, slice(None)
        window = (slice(first, last), pages)
        return Segment(
            rows=rows,
            table_window=window,
            block_table=batch.block_table_tensor[window],
            requests=self.rows.requests[rows],
            ends=self.rows.ends[rows],
            lengths=self.rows.lengths[rows],
            max_keys=max_keys,
            tokens_per_request=tokens_per_request,
        )


@dataclass
class Step:
    segments: tuple[Segment, ...]
    batch: CommonAttentionMetadata
    # vLLM's layers and cache writers read these.
    slot_mapping: Tensor
    block_size: int
    max_query_len: int
    max_seq_len: int
    num_actual_tokens: int
    num_decode_tokens: int
    num_prefill_tokens: int
    all_keys: Tensor | None = None  # every row's selection, if the step need not make one


class StepBuilder(RowsBuilder):
    """For layers that attend sparsely in every row: the decodes, and then the prefills."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ratio = self.kv_cache_spec.tokens_per_state
        self.page_rows = self.kv_cache_spec.block_size // self.ratio
        self.rows = Rows(self.most_rows, self.top_k(), self.device, ratio=self.ratio)

    def top_k(self) -> int:
        return self.vllm_config.model_config.hf_text_config.index_topk

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        decodes, _, *tokens = split_decodes_and_prefills(batch, self.decode_tokens)
        self.describe_rows(batch, decodes, batch.num_reqs)
        segments = tuple(
            self.cut_segment(batch, first, last, is_decode=is_decode)
            for first, last, is_decode in ((0, decodes, True), (decodes, batch.num_reqs, False))
            if first < last
        )
        sizes = batch.max_query_len, batch.max_seq_len, batch.num_actual_tokens, *tokens
        return Step(segments, batch, batch.slot_mapping, self.kv_cache_spec.block_size, *sizes)

    def update_draft_decode_metadata(self, step: Step) -> None:
        self.describe_rows(step.batch, step.batch.num_reqs, step.batch.num_reqs)


def compressed_slots(batch: Any, page_rows: int, ratio: int, out: Tensor) -> Tensor:
    """The step's slots in a cache whose keys each stand for `ratio` tokens."""
    return get_compressed_slot_mapping(
        num_tokens=batch.num_actual_tokens,
        slot_mapping=batch.slot_mapping,
        query_start_loc=batch.query_start_loc,
        seq_lens=batch.seq_lens,
        block_table=batch.block_table_tensor,
        block_size=page_rows,
        compress_ratio=ratio,
        out=out,
    )

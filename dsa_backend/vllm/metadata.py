"""What the layers of one step share: how its rows split into calls of the operators."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dsa_backend.vllm.internals import (
    AttentionCGSupport,
    CommonAttentionMetadata,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
    SparseMLAPrefillRoute,
    get_dcp_group,
    split_decodes_and_prefills,
)
from dsa_backend.vllm.rows import Rows

PAGE_SIZE = 64
# The dense path expands every cached key for every head, which fewer queries do not repay.
_MOST_QUERIES_KEPT_SPARSE = 128


@dataclass(frozen=True, slots=True)
class Segment:
    """Adjacent rows that one call of an operator serves: a step's decodes, or its prefills."""

    rows: slice  # of vLLM's buffer of selected indices
    table_window: tuple[slice, slice]  # the requests and pages in use
    block_table: Tensor  # that window of the latent cache's table
    requests: Tensor  # each query's row of the window
    ends: Tensor  # how many keys each query sees on this rank
    lengths: Tensor  # how many of them it selects
    max_keys: int
    tokens_per_request: int | None


@dataclass(kw_only=True)
class Metadata(SparseMLACommonMetadata):
    segments: tuple[Segment, ...] = ()  # the rows that attend sparsely
    dense_segment: Segment | None = None  # prefills that fit within top-k
    tokens: Tensor | None = None  # in a token-sharded prefill, this rank's rows of the batch


class MetadataBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = Metadata
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._decode_tokens = 1 + self.vllm_config.num_speculative_tokens
        self.reorder_batch_threshold = max(self._decode_tokens, _MOST_QUERIES_KEPT_SPARSE)
        self._rows = Rows(
            self.vllm_config.scheduler_config.max_num_batched_tokens,
            self.topk_tokens,
            self.device,
            rank=get_dcp_group().rank_in_group if self.dcp_world_size > 1 else 0,
            ranks=self.dcp_world_size,
            interleave=self.cp_kv_cache_interleave_size,
        )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.max_query_len <= self._decode_tokens:
            return self._build_decodes(batch)

        metadata = super().build(common_prefix_len, batch, fast_build)
        decodes = split_decodes_and_prefills(batch, self._decode_tokens)[0]
        prefill = metadata.prefill
        is_dense = prefill is not None and prefill.route is SparseMLAPrefillRoute.DENSE_MHA
        first_dense = metadata.num_decodes if is_dense else batch.num_reqs
        self._describe_rows(metadata, decodes, first_dense)

        segments = [self._segment(batch, 0, decodes, is_decode=True)] if decodes else []
        if metadata.shardq is not None:
            self._shard(metadata.shardq, self._segment(batch, decodes, batch.num_reqs))
        elif first_dense > decodes:
            segments.append(self._segment(batch, decodes, first_dense))
        metadata.segments = tuple(segments)
        if is_dense:
            metadata.dense_segment = self._segment(batch, first_dense, batch.num_reqs)
        return metadata

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> Metadata:
        # The bound on the keys is frozen into the graph.
        return self.build(
            0, replace(common_attn_metadata, max_seq_len=self.model_config.max_model_len)
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        self._describe_rows(metadata, metadata.num_reqs, metadata.num_reqs)

    def _build_decodes(self, batch: CommonAttentionMetadata) -> Metadata:
        """The common step, which needs none of the base class's work."""
        segment = self._segment(batch, 0, batch.num_reqs, is_decode=True)
        metadata = Metadata(
            num_reqs=batch.num_reqs,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            num_actual_tokens=batch.num_actual_tokens,
            query_start_loc=batch.query_start_loc,
            slot_mapping=batch.slot_mapping,
            block_table=batch.block_table_tensor,
            req_id_per_token=segment.requests,
            seq_lens=batch.seq_lens,
            num_decodes=batch.num_reqs,
            num_decode_tokens=batch.num_actual_tokens,
            segments=(segment,),
        )
        self._describe_rows(metadata, batch.num_reqs, batch.num_reqs)
        return metadata

    def _segment(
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

        max_keys = max(self._rows.most_keys_of_a_rank(longest), 1)
        tokens_per_request, pages = None, slice(-(-max_keys // PAGE_SIZE))
        if is_decode:
            is_uniform = rows.stop - rows.start == most_queries * (last - first)
            tokens_per_request, pages = most_queries if is_uniform else 1, slice(None)
        window = (slice(first, last), pages)
        return Segment(
            rows=rows,
            table_window=window,
            block_table=batch.block_table_tensor[window],
            requests=self._rows.requests[rows],
            ends=self._rows.ends[rows],
            lengths=self._rows.lengths[rows],
            max_keys=max_keys,
            tokens_per_request=tokens_per_request,
        )

    @staticmethod
    def _shard(shardq: Any, prefills: Segment) -> None:
        """Give this rank its share of the prefill rows, packed behind the decodes."""
        own, first = shardq.local_token_ids, shardq.num_decode_tokens
        shardq.attn_metadata.tokens = own + first
        shardq.attn_metadata.segments = (
            replace(
                prefills,
                rows=slice(first, first + len(own)),
                requests=prefills.requests.index_select(0, own),
                ends=prefills.ends.index_select(0, own),
                lengths=prefills.lengths.index_select(0, own),
            ),
        )

    def _describe_rows(self, metadata: Metadata, first_prefill: int, first_dense: int) -> None:
        self._rows.describe(
            metadata.query_start_loc,
            metadata.seq_lens[: metadata.num_reqs],
            metadata.num_actual_tokens,
            first_prefill,
            first_dense,
        )

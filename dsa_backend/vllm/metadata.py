"""What the latent-attention layers of one step share."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.builder import RowsBuilder
from dsa_backend.vllm.internals import (
    CommonAttentionMetadata,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
    SparseMLAPrefillRoute,
    get_dcp_group,
    split_decodes_and_prefills,
)

# The dense path expands every cached key for every head, which fewer queries do not repay.
_MOST_QUERIES_KEPT_SPARSE = 128


@dataclass(kw_only=True)
class Metadata(SparseMLACommonMetadata):
    segments: tuple[Segment, ...] = ()  # the rows that attend sparsely
    dense_segment: Segment | None = None  # prefills that fit within top-k
    # These describe a rank's share of a token-sharded prefill.
    all_prefills: Segment | None = None
    tokens: Tensor | None = None  # its rows of the batch

    def is_decode_of(self, tokens: int) -> bool:
        """Whether the step is that many rows of decodes, and nothing else."""
        segments = self.segments
        is_decode = len(segments) == 1 and segments[0].tokens_per_request is not None
        return is_decode and segments[0].rows.stop == tokens


class MetadataBuilder(RowsBuilder, SparseMLACommonMetadataBuilder):
    metadata_cls = Metadata
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.reorder_batch_threshold = max(self.decode_tokens, _MOST_QUERIES_KEPT_SPARSE)
        self.rows = Rows(
            self.most_rows,
            self.topk_tokens,
            self.device,
            rank=get_dcp_group().rank_in_group if self.dcp_world_size > 1 else 0,
            ranks=self.dcp_world_size,
            interleave=self.cp_kv_cache_interleave_size,
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        batch = common_attn_metadata
        if batch.max_query_len <= self.decode_tokens:
            return self._build_decodes(batch)

        metadata = super().build(common_prefix_len, batch, fast_build)
        decodes = split_decodes_and_prefills(batch, self.decode_tokens)[0]
        if metadata.shardq is not None:  # which vLLM 0.35 starts by a rule of its own
            decodes = int((batch.query_start_loc_cpu < metadata.shardq.num_decode_tokens).sum())
        prefill = metadata.prefill
        is_dense = prefill is not None and prefill.route is SparseMLAPrefillRoute.DENSE_MHA
        first_dense = metadata.num_decodes if is_dense else batch.num_reqs
        self.describe_rows(metadata, decodes, first_dense)

        segments = [self.cut_segment(batch, 0, decodes, is_decode=True)] if decodes else []
        if metadata.shardq is not None:
            self._shard(metadata.shardq, self.cut_segment(batch, decodes, batch.num_reqs))
        elif first_dense > decodes:
            segments.append(self.cut_segment(batch, decodes, first_dense))
        metadata.segments = tuple(segments)
        if is_dense:
            metadata.dense_segment = self.cut_segment(batch, first_dense, batch.num_reqs)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        self.describe_rows(metadata, metadata.num_reqs, metadata.num_reqs)

    def _build_decodes(self, batch: CommonAttentionMetadata) -> Metadata:
        """The common step, which needs none of the base class's work."""
        segment = self.cut_segment(batch, 0, batch.num_reqs, is_decode=True)
        metadata = self.metadata_cls(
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
        self.describe_rows(metadata, batch.num_reqs, batch.num_reqs)
        return metadata

    @staticmethod
    def _shard(shardq: Any, prefills: Segment) -> None:
        """Give this rank its share of the prefill rows."""
        own = shardq.local_token_ids
        shardq.attn_metadata.all_prefills = prefills
        shardq.attn_metadata.tokens = own + shardq.num_decode_tokens
        shardq.attn_metadata.segments = (
            replace(
                prefills,
                rows=slice(0, len(own)),
                requests=prefills.requests.index_select(0, own),
                ends=prefills.ends.index_select(0, own),
                lengths=prefills.lengths.index_select(0, own),
            ),
        )

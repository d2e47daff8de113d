"""How the rows of one step split into calls of the operators."""

from dsa_backend.serving import Segment
from dsa_backend.serving.rows import Rows
from dsa_backend.vllm.internals import CommonAttentionMetadata


def cut_step(
    described: Rows, page_size: int, batch: CommonAttentionMetadata, decodes: int
) -> tuple[Segment, ...]:
    """The first `decodes` requests, and the others."""
    return tuple(
        cut_segment(described, page_size, batch, first, last, is_decode=is_decode)
        for first, last, is_decode in ((0, decodes, True), (decodes, batch.num_reqs, False))
        if first < last
    )


def cut_segment(
    described: Rows,
    page_size: int,
    batch: CommonAttentionMetadata,
    first: int,
    last: int,
    *,
    is_decode: bool = False,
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

    max_keys = max(described.most_keys_of_a_rank(longest), 1)
    tokens_per_request, pages = None, slice(-(-max_keys // page_size))
    if is_decode:
        is_uniform = rows.stop - rows.start == most_queries * (last - first)
        tokens_per_request, pages = most_queries if is_uniform else 1, slice(None)
    window = (slice(first, last), pages)
    return Segment(
        rows=rows,
        table_window=window,
        block_table=batch.block_table_tensor[window],
        requests=described.requests[rows],
        ends=described.ends[rows],
        lengths=described.lengths[rows],
        max_keys=max_keys,
        tokens_per_request=tokens_per_request,
    )

"""The public selection operators: check the arguments, then run an implementation."""

import math

import torch
from torch import Tensor

from dsa_kernels.formats import FP8_INDEX_BYTES, INDEX_DIM
from dsa_kernels.indexer.call import IndexerCall, Selection
from dsa_kernels.mxfp8 import BLOCK, SCALE_DTYPES
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.dispatch import LAUNCHERS, Implementations
from dsa_kernels.runtime.library import Operator

_QUERY_DTYPES = (torch.float8_e4m3fn, *checks.FLOATS)
_SELECTION_NAMES = [f"out.{field}" for field in Selection._fields]

_TOP_K = Implementations("top_k", "indexer", "can_implement_top_k", **LAUNCHERS)
_SELECT = Implementations("indexer_topk", "indexer", **LAUNCHERS)
_SCORE = Implementations("indexer_scores", "indexer", portable="portable.launch")


def top_k(
    scores: Tensor,
    lengths: Tensor,
    k: int,
    *,
    out: Tensor | None = None,
    implementation: str | None = None,
) -> Tensor:
    """Return the columns of each row's k highest scores: int32 [R, k], ascending, then -1.

    Ties go to the lower column, +0 equals -0, -inf can be selected and NaN cannot.

    Args:
        scores: floating-point [R, N].
        lengths: int32 [R]; row r has only its first `lengths[r]` columns.
        out: a buffer for the result, with any row stride.
        implementation: "reference", "portable" or "sm90"; by default DSA_IMPLEMENTATION or the
            device decides.
    """
    device = checks.leading("scores", scores, (None, None), checks.FLOATS)
    rows = scores.shape[0]
    checks.tensor("lengths", lengths, (rows,), checks.INT32, device)
    checks.columns("k", k, 1, scores.shape[1])
    out = checks.output("out", out, (rows, k), torch.int32, device, any_row_stride=True)
    _top_k_op(scores.detach(), lengths, out, implementation)
    return out


def indexer_topk(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    key_scales: Tensor | None = None,
    block_scales: tuple[Tensor, Tensor] | None = None,
    return_scores: bool = False,
    return_softmax: bool = False,
    return_lse: bool = False,
    max_keys: int | None = None,
    out: Selection | None = None,
    implementation: str | None = None,
) -> Selection:
    """Score keys `[starts[t], ends[t])` for each query t and select the best k, as `top_k` does.

    The score is `key_scales[j] * sum_h weights[t, h] * relu(q[t, h] . keys[j])`. Indices are rows
    of `keys`. No result has a gradient.

    Args:
        q, keys: [T, heads, 128] and [N, 128], both E4M3 or both of one floating-point type.
        weights: [T, heads], holding every scale factor of the queries.
        starts, ends: int32 [T], clamped to `[0, N]`.
        key_scales: float32 [N].
        block_scales: for MXFP8, the E8M0 scales of E4M3 `q` and `keys`: [T, heads, 4] and [N, 4].
        return_scores, return_softmax, return_lse: which statistics of `Selection` to compute.
        max_keys: a bound on `ends - starts`. Keys past it are not seen; a tight one is faster.
        out: buffers for the results. Every buffer given is filled.
        implementation: "reference", "portable" or "sm90"; by default DSA_IMPLEMENTATION or the
            device decides.
    """
    call = _contiguous_call(q, keys, weights, starts, ends, key_scales, block_scales, max_keys)
    checks.columns("k", k, 1, keys.shape[0])
    out = _outputs(q, k, out, return_scores, return_softmax, return_lse)
    _select_op(call, out, implementation)
    return out


def indexer_scores(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    key_scales: Tensor | None = None,
    block_scales: tuple[Tensor, Tensor] | None = None,
    max_keys: int | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return every score that `indexer_topk` selects from, [T, max_keys], and their LSE, [T].

    Column j of row t is key `starts[t] + j`, and -inf past the row's keys. A NaN score stays NaN,
    and is left out of the LSE. Neither result has a gradient.

    Args:
        max_keys: the number of columns; N by default.
        out, lse: buffers for the results.
        implementation: "reference" or "portable"; by default DSA_IMPLEMENTATION or the device
            decides.
    """
    call = _contiguous_call(q, keys, weights, starts, ends, key_scales, block_scales, max_keys)
    columns = keys.shape[0] if max_keys is None else max_keys
    checks.columns("max_keys", columns, 0, keys.shape[0])
    out = checks.output("out", out, (q.shape[0], columns), checks.statistics_dtype(q), q.device)
    lse = checks.output("lse", lse, (q.shape[0],), out.dtype, q.device)
    _score_all_op(call, out, lse, implementation)
    return out, lse


def paged_indexer_topk(
    q: Tensor,
    pages: Tensor,
    weights: Tensor,
    block_table: Tensor,
    requests: Tensor,
    ends: Tensor,
    k: int,
    *,
    return_scores: bool = False,
    return_softmax: bool = False,
    return_lse: bool = False,
    max_keys: int | None = None,
    tokens_per_request: int | None = None,
    out: Selection | None = None,
    implementation: str | None = None,
) -> Selection:
    """`indexer_topk` over a paged cache. Query t sees positions `[0, ends[t])` of its request.

    Indices are positions within the request. A request outside the table has no keys, and a table
    entry outside the pool hides that page's positions.

    Args:
        pages: uint8 [P, page, 132] in the planar FP8 format, for E4M3 queries, or
            [P, page, 128] of the queries' type. Pages may be any distance apart.
        block_table: int32 [R, max_pages].
        requests: int32 [T], each query's row of `block_table`.
        tokens_per_request: for decode, how many adjacent rows each request has. It affects only
            the speed. Leave it None for prefill.
    """
    device = _check_queries(q, weights, ends)
    if q.dtype == torch.float8_e4m3fn:
        shape = (None, None, FP8_INDEX_BYTES)
        checks.tensor("pages (for FP8 queries)", pages, shape, (torch.uint8,), device)
        if pages.stride(2) != 1 or (pages.shape[1] > 1 and pages.stride(1) != FP8_INDEX_BYTES):
            raise ValueError(f"each FP8 page must be contiguous, but strides are {pages.stride()}")
    else:
        checks.tensor("pages", pages, (None, None, INDEX_DIM), (q.dtype,), device)
    checks.page_table(block_table, requests, q)
    if tokens_per_request is not None:
        checks.at_least("tokens_per_request", tokens_per_request, 1)
    capacity = block_table.shape[1] * pages.shape[1]
    checks.columns("k", k, 1, capacity)
    max_keys = _bound(max_keys, capacity)
    out = _outputs(q, k, out, return_scores, return_softmax, return_lse)
    paging = (block_table, requests, tokens_per_request)
    call = IndexerCall(q, pages, weights, ends, max_keys, None, None, *paging)
    _select_op(call, out, implementation)
    return out


def _check_queries(q: Tensor, weights: Tensor, ends: Tensor) -> torch.device:
    device = checks.leading("q", q, (None, None, INDEX_DIM), _QUERY_DTYPES)
    queries, heads, _ = q.shape
    checks.at_least("the number of heads", heads, 1)
    checks.tensor("weights", weights, (queries, heads), checks.FLOATS, device)
    checks.tensor("ends", ends, (queries,), checks.INT32, device)
    return device


def _contiguous_call(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    scales: Tensor | None,
    block_scales: tuple[Tensor, Tensor] | None,
    max_keys: int | None,
) -> IndexerCall:
    device = _check_queries(q, weights, ends)
    checks.tensor("keys", keys, (None, INDEX_DIM), (q.dtype,), device)
    checks.tensor("starts", starts, ends.shape, checks.INT32, device)
    if scales is not None:
        checks.tensor("key_scales", scales, (keys.shape[0],), (torch.float32,), device)
    inputs = (q, keys, weights, ends, _bound(max_keys, keys.shape[0]), starts, scales)
    return IndexerCall(*inputs, None, None, None, *_exponents(q, keys, block_scales))


def _exponents(
    q: Tensor, keys: Tensor, block_scales: tuple[Tensor, Tensor] | None
) -> tuple[Tensor | None, Tensor | None]:
    if block_scales is None:
        return None, None
    if not isinstance(block_scales, tuple | list) or len(block_scales) != 2:
        raise TypeError("block_scales must be a pair: the scales of q, and those of keys")
    if q.dtype != torch.float8_e4m3fn:
        raise TypeError(f"block_scales go with E4M3 queries and keys, not {q.dtype}")
    for side, values in enumerate((q, keys)):
        shape = (*values.shape[:-1], INDEX_DIM // BLOCK)
        checks.tensor(f"block_scales[{side}]", block_scales[side], shape, SCALE_DTYPES, q.device)
    return block_scales[0].view(torch.uint8), block_scales[1].view(torch.uint8)


def _bound(max_keys: int | None, existing: int) -> int:
    if max_keys is None:
        return existing
    checks.at_least("max_keys", max_keys, 0)
    return min(max_keys, existing)


def _outputs(
    q: Tensor, k: int, out: Selection | None, scores: bool, softmax: bool, lse: bool
) -> Selection:
    if out is not None and not isinstance(out, Selection):
        raise TypeError(f"out must be a Selection, not {type(out).__name__}")
    given = (None, None, None, None) if out is None else out
    shape, device = (q.shape[0], k), q.device

    def statistic(name: str, wanted: bool, buffer: Tensor | None, axes: int) -> Tensor | None:
        if buffer is None and not wanted:
            return None
        return checks.output(name, buffer, shape[:axes], checks.statistics_dtype(q), device)

    return Selection(
        checks.output("out.indices", given[0], shape, torch.int32, device, any_row_stride=True),
        statistic("out.scores", scores, given[1], 2),
        statistic("out.softmax", softmax, given[2], 2),
        statistic("out.lse", lse, given[3], 1),
    )


def _top_k(scores: Tensor, lengths: Tensor, out: Tensor, implementation: str | None) -> None:
    checks.disjoint({"out": out}, scores=scores, lengths=lengths)
    if scores.numel() == 0:
        out.fill_(-1)
        return
    _TOP_K.choose(out.device, implementation, scores, out.shape[1]).top_k(scores, lengths, out)


def _select(call: IndexerCall, out: Selection, implementation: str | None) -> None:
    _check_overlap(call, dict(zip(_SELECTION_NAMES, out, strict=True)))
    has_no_pages = call.block_table is not None and call.block_table.numel() == 0
    if has_no_pages or 0 in (call.max_keys, call.keys.numel(), call.q.numel()):
        for buffer, padding in zip(out, (-1, -math.inf, 0, -math.inf), strict=True):
            if buffer is not None:
                buffer.fill_(padding)
        return
    _SELECT.choose(call.q.device, implementation, call, out.indices.shape[1]).select(call, out)


def _score_all(call: IndexerCall, out: Tensor, lse: Tensor, implementation: str | None) -> None:
    _check_overlap(call, {"out": out, "lse": lse})
    out.fill_(-math.inf)
    if out.numel() == 0 or call.keys.numel() == 0:
        lse.fill_(-math.inf)
        return
    _SCORE.choose(out.device, implementation, call).score_all(call, out, lse)


def _check_overlap(call: IndexerCall, outputs: dict[str, Tensor | None]) -> None:
    keys = {"keys" if call.block_table is None else "pages": call.keys}
    scales = {"block_scales[0]": call.q_block_scales, "block_scales[1]": call.key_block_scales}
    checks.disjoint(
        outputs, q=call.q, weights=call.weights, key_scales=call.key_scales, **keys, **scales,
        starts=call.starts, ends=call.ends, block_table=call.block_table, requests=call.requests,
    )  # fmt: skip


_top_k_op = Operator("dsa::top_k", _top_k, mutates=("out",))
_select_op = Operator("dsa::indexer_topk", _select, mutates=("out",))
_score_all_op = Operator("dsa::indexer_scores", _score_all, mutates=("out", "lse"))

"""The indexer in plain PyTorch: the specification.

    score[t, j] = key_scale[j] * sum over heads of weights[t, h] * relu(q[t, h] . keys[j])

A tile of queries walks its keys and keeps its best k so far, so memory does not depend on the
context. A row's bits do not depend on its batch or layout: tiles count from the row's first key,
each row has its own matrix product of a fixed shape, heads are added in a fixed order, and all of
it is done in FP64 and rounded once. NaN stands for a key that cannot be selected.

On the CPU, where looking at a value is free, work that the mask hides is skipped.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dsa_kernels.indexer.call import IndexerCall, Selection
from dsa_kernels.runtime import checks, paging

_KEY_TILE = 256
_TILES_PER_MERGE = 32
_TILE_BYTES = 16 << 20
_SELECTION_BYTES_PER_SCORE = 64  # masks, running counts and int64 positions


@torch.no_grad()
def top_k(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    k = out.shape[1]
    window = min(scores.shape[1], _KEY_TILE * _TILES_PER_MERGE)
    step = max(1, _TILE_BYTES // ((window + k) * _SELECTION_BYTES_PER_SCORE))
    for first_row in range(0, len(scores), step):
        rows = slice(first_row, first_row + step)
        out[rows] = _keep_best(_masked_windows(scores[rows], lengths[rows], window), k)[0]


@torch.no_grad()
def select(call: IndexerCall, out: Selection) -> None:
    queries, heads, width = call.q.shape
    k = out.indices.shape[1]
    scoring = _KEY_TILE * (width + 2 * heads) * 8
    merging = (_KEY_TILE * _TILES_PER_MERGE + k) * _SELECTION_BYTES_PER_SCORE
    step = max(1, _TILE_BYTES // max(scoring, merging))
    for first_row in range(0, queries, step):
        _select_rows(call, slice(first_row, first_row + step), out)


def _select_rows(call: IndexerCall, rows: slice, out: Selection) -> None:
    ends = call.ends[rows].long()
    starts = torch.zeros_like(ends) if call.starts is None else call.starts[rows].long()
    starts = starts.clamp(min=0)
    counts = (ends - starts).clamp(0, call.max_keys)
    lse = torch.full_like(ends, -math.inf, dtype=torch.float64)

    def windows() -> Iterator[Tensor]:
        reach = max(1, int(counts.max())) if counts.is_cpu else call.max_keys
        firsts = range(0, reach, _KEY_TILE)
        q, weights = call.q[rows].double(), call.weights[rows].double()
        for at in range(0, len(firsts), _TILES_PER_MERGE):
            tiles = []
            for first in firsts[at : at + _TILES_PER_MERGE]:
                offsets = torch.arange(first, first + _KEY_TILE, device=q.device)[None]
                keys, scales, exists = _read_keys(call, rows, starts, offsets)
                tile = (_score(q, keys, weights) * scales).to(checks.statistics_dtype(call.q))
                tiles.append(tile.where(exists & (offsets < counts[:, None]), math.nan))
                if out.lse is not None:
                    lse.copy_(lse.logaddexp(_without_nan(tiles[-1]).double().logsumexp(1)))
            yield torch.cat(tiles, 1)

    positions, scores = _keep_best(windows(), out.indices.shape[1])
    out.indices[rows] = (positions + starts[:, None]).where(positions >= 0, -1)
    scores = _without_nan(scores)
    if out.scores is not None:
        out.scores[rows] = scores
    if out.softmax is not None:
        out.softmax[rows] = scores.double().softmax(1).where(scores > -math.inf, 0)
    if out.lse is not None:
        out.lse[rows] = lse


def _read_keys(
    call: IndexerCall, rows: slice, starts: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor | float, Tensor]:
    """Return `(keys, scales, exists)`, with one leading row if all queries share their keys."""
    if call.block_table is None or call.requests is None:
        positions = _collapse(starts)[:, None] + offsets
        inside = positions.clamp(max=len(call.keys) - 1)
        scales = 1.0 if call.key_scales is None else call.key_scales[inside]
        return call.keys[inside].double(), scales, positions == inside

    requests = _collapse(call.requests[rows])
    page, slot, exists = paging.locate(call.keys, call.block_table, requests, offsets)
    if call.keys.dtype != torch.uint8:
        return call.keys[page, slot].double(), 1.0, exists
    # A planar page holds all of its keys, and then all of their scales.
    page_size, width = call.keys.shape[1], call.q.shape[2]
    values, scale_bytes = call.keys.flatten(1).split([page_size * width, page_size * 4], 1)
    keys = values.unflatten(1, (page_size, width))[page, slot].view(torch.float8_e4m3fn)
    scales = scale_bytes.unflatten(1, (page_size, 4))[page, slot].view(torch.float32)
    return keys.double(), scales.squeeze(2), exists


def _collapse(values: Tensor) -> Tensor:
    return values[:1] if values.is_cpu and bool((values == values[0]).all()) else values


def _score(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    terms = torch.bmm(q, keys.mT.expand(len(q), -1, -1)).relu_().mul_(weights[:, :, None])
    heads = terms.shape[1]
    while heads > 1:
        half = heads // 2
        terms[:, :half] += terms[:, heads - half : heads]
        heads -= half
    return terms[:, 0]


def _masked_windows(scores: Tensor, lengths: Tensor, window: int) -> Iterator[Tensor]:
    for first in range(0, scores.shape[1], window):
        part = scores[:, first : first + window].to(checks.statistics_dtype(scores))
        columns = torch.arange(first, first + part.shape[1], device=scores.device)
        yield part.where(columns < lengths[:, None], math.nan)


def _keep_best(windows: Iterable[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Return the columns (ascending, then -1) and scores (then NaN) of each row's best k."""
    seen = 0
    for window in windows:
        rows, width = window.shape
        if seen == 0:
            best_columns = window.new_full((rows, k), -1, dtype=torch.int64)
            best = window.new_full((rows, k), math.nan)
        fresh = torch.arange(seen, seen + width, device=window.device).expand(rows, -1)
        columns, scores = torch.cat([best_columns, fresh], 1), torch.cat([best, window], 1)
        seen += width

        threshold = _without_nan(scores).topk(k, sorted=False).values.amin(1, keepdim=True)
        above, tied = scores > threshold, scores == threshold
        keep = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))
        slots = (keep.cumsum(1) - 1).where(keep, k)  # slot k collects whatever is dropped
        best_columns = columns.new_full((rows, k + 1), -1).scatter_(1, slots, columns)[:, :k]
        best = scores.new_full((rows, k + 1), math.nan).scatter_(1, slots, scores)[:, :k]
    return best_columns, best


def _without_nan(scores: Tensor) -> Tensor:
    return scores.nan_to_num(-math.inf, math.inf, -math.inf)

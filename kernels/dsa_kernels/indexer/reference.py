"""The indexer in plain PyTorch: the specification.

    score[t, j] = key_scale[j] * sum over heads of weights[t, h] * relu(q[t, h] . keys[j])

A tile of queries walks its keys and keeps its best k so far, so memory does not depend on the
context. A row's bits do not depend on its batch or layout: tiles count from the row's first key,
each row has its own matrix product of a fixed shape, heads are added in a fixed order, and all of
it is done in FP64 and rounded once. NaN stands for a key that cannot be selected.

On the CPU, where looking at a value is free, work that the mask hides is skipped.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dsa_kernels.formats import planes
from dsa_kernels.indexer.call import IndexerCall, Selection
from dsa_kernels.mxfp8 import dequantise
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
    for rows in _row_tiles(call, out.indices.shape[1]):
        _select_rows(call, rows, out)


@torch.no_grad()
def score_all(call: IndexerCall, out: Tensor, lse: Tensor) -> None:
    """Overwrite the columns of `out` that hold a visible key."""
    for rows in _row_tiles(call, 0):
        total, first = torch.full_like(lse[rows], -math.inf, dtype=torch.float64), 0
        for tile, visible in _score_tiles(call, rows):
            total = _add_to_lse(total, tile.where(visible, math.nan))
            part = out[rows, first : first + _KEY_TILE]
            part.copy_(tile.where(visible, -math.inf)[:, : part.shape[1]])
            first += _KEY_TILE
        lse[rows] = total


def _row_tiles(call: IndexerCall, k: int) -> Iterator[slice]:
    queries, heads, width = call.q.shape
    scoring = _KEY_TILE * (width + 2 * heads) * 8
    merging = (_KEY_TILE * _TILES_PER_MERGE + k) * _SELECTION_BYTES_PER_SCORE
    step = max(1, _TILE_BYTES // max(scoring, merging))
    return (slice(first, first + step) for first in range(0, queries, step))


def _starts(call: IndexerCall, rows: slice) -> Tensor:
    starts = torch.zeros_like(call.ends[rows]) if call.starts is None else call.starts[rows]
    return starts.long().clamp(min=0)


def _score_tiles(call: IndexerCall, rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield scores [rows, _KEY_TILE] from each row's first key on, and which are visible."""
    starts = _starts(call, rows)
    counts = (call.ends[rows] - starts).clamp(0, call.max_keys)
    reach = max(1, int(counts.max())) if counts.is_cpu else call.max_keys
    q, weights = _read(call.q, call.q_block_scales, rows), call.weights[rows].double()
    for first in range(0, reach, _KEY_TILE):
        offsets = torch.arange(first, first + _KEY_TILE, device=q.device)[None]
        keys, scales, exists = _read_keys(call, rows, starts, offsets)
        tile = (_score(q, keys, weights) * scales).to(checks.statistics_dtype(call.q))
        yield tile, exists & (offsets < counts[:, None])


def _add_to_lse(lse: Tensor, tile: Tensor) -> Tensor:
    return lse.logaddexp(_without_nan(tile).double().logsumexp(1))


def _select_rows(call: IndexerCall, rows: slice, out: Selection) -> None:
    starts = _starts(call, rows)
    lse = torch.full_like(starts, -math.inf, dtype=torch.float64)

    def windows() -> Iterator[Tensor]:
        tiles = (tile.where(visible, math.nan) for tile, visible in _score_tiles(call, rows))
        while window := list(itertools.islice(tiles, _TILES_PER_MERGE)):
            if out.lse is not None:
                lse.copy_(functools.reduce(_add_to_lse, window, lse))
            yield torch.cat(window, 1)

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
        return _read(call.keys, call.key_block_scales, inside), scales, positions == inside

    requests = _collapse(call.requests[rows])
    page, slot, exists = paging.locate(call.keys, call.block_table, requests, offsets)
    if call.keys.dtype != torch.uint8:
        return call.keys[page, slot].double(), 1.0, exists
    keys, scales = (plane[page, slot] for plane in planes(call.keys))
    return keys.view(torch.float8_e4m3fn).double(), scales.view(torch.float32).squeeze(2), exists


def _read(values: Tensor, block_scales: Tensor | None, which: Tensor | slice) -> Tensor:
    if block_scales is None:
        return values[which].double()
    return dequantise(values[which], block_scales[which], torch.float64)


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

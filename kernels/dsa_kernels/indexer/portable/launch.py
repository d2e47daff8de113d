"""Size the indexer's Triton kernels for the card and launch them, a chunk of rows at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.indexer.call import IndexerCall, Selection
from dsa_kernels.indexer.portable import dequantise, score, selection, summarise
from dsa_kernels.indexer.portable.ranks import TILE
from dsa_kernels.portable import gpu
from dsa_kernels.portable.rows import heads_of
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import (
    ceil_div,
    chunked,
    chunks,
    contiguous,
    dense_rows,
    dot_size,
    from_row,
)
from dsa_kernels.verdict import Unsupported, Verdict

MAX_HEADS = 128
MAX_KEYS = 31 << 20  # one row of scores has to fit the workspace

_FP8 = torch.float8_e4m3fn
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PADDING = 4  # of the workspace's rows, for 16-byte loads
_DEPTH, _TILE = dequantise.DEPTH.value, TILE.value


def can_implement_top_k(scores: Tensor, k: int) -> Verdict:
    if scores.dtype not in _FLOATS:
        return Unsupported(f"the scores are {scores.dtype}, not FP32, BF16 or FP16")
    if scores.shape[1] > 1 and scores.stride(1) != 1:
        return Unsupported("the scores of a row are not adjacent")
    if scores.shape[1] > 1 << 30:
        return Unsupported(f"a row has {scores.shape[1]} scores, above {1 << 30}")
    return True


def can_implement(call: IndexerCall, k: int = 0) -> Verdict:
    q, keys = call.q, call.keys
    if q.dtype not in (_FP8, torch.bfloat16, torch.float16):
        return Unsupported(f"the queries are {q.dtype}, not E4M3, BF16 or FP16")
    if q.shape[1] > MAX_HEADS:
        return Unsupported(f"{q.shape[1]} heads; at most {MAX_HEADS} fit")
    if call.weights.dtype not in _FLOATS:
        return Unsupported(f"the weights are {call.weights.dtype}, not FP32, BF16 or FP16")
    if keys.dtype == torch.uint8 and (keys.data_ptr() | keys.stride(0)) % 4:
        return Unsupported("the scales in the FP8 pages are not aligned to 4 bytes")
    if call.max_keys > MAX_KEYS:
        return Unsupported(f"a row may see {call.max_keys} keys, above {MAX_KEYS}")
    return True


def top_k(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    card, (count, width) = gpu.describe(scores.device), scores.shape
    segments, lengths = _segments(card, count, width), lengths.contiguous()
    fitting, (notes,) = _carve(scores.device, (_notes_per_row(segments),))
    with torch.cuda.device_of(scores):
        for first, size in chunks(count, fitting, 8):  # which keeps every chunk's alignment
            part = slice(first, first + size)
            rows = _Rows(scores[part], scores.stride(0), lengths[part], width)
            _choose(rows, 1, notes, segments, None, out[part])


def select(call: IndexerCall, out: Selection) -> None:
    device, count, k = call.q.device, len(call.q), out.indices.shape[1]
    scorer, pitch = _Scorer(call), ceil_div(call.max_keys, 32) * 32
    segments = _segments(scorer.card, min(count, workspace.BYTES // (4 * pitch)), pitch)
    words = (pitch, _notes_per_row(segments), scorer.words_per_row, _PADDING)
    fitting, (scores, notes, staged, lengths) = _carve(device, words)
    scores = scores.view(torch.float32)
    with torch.cuda.device_of(call.q):
        for first, size in chunks(count, fitting, min(scorer.group, fitting)):
            part = slice(first, first + size)
            starts, indices = from_row(scorer.starts, first), out.indices[part]
            rows = _Rows(scores, pitch, lengths, call.max_keys)
            scorer.run(part, rows, staged)
            _choose(rows, _PADDING, notes, segments, starts, indices)
            if out.scores is not None or out.softmax is not None:
                chosen = from_row(out.scores, first), from_row(out.softmax, first)
                summarise.dsa_chosen_scores[size,](
                    scores, pitch, k, starts, indices, indices.stride(0), *chosen, num_warps=8
                )
            if out.lse is not None:
                summarise.dsa_row_lse[size,](*rows, out.lse[part], num_warps=8)


def score_all(call: IndexerCall, out: Tensor, lse: Tensor) -> None:
    """Overwrite the columns of `out` that hold a visible key."""
    scorer = _Scorer(call)
    most, (lengths, staged) = _carve(out.device, (_PADDING, scorer.words_per_row))
    with torch.cuda.device_of(out):
        for first, size in chunks(len(out), most, 1):
            part = slice(first, first + size)
            rows = _Rows(out[part], out.shape[1], lengths, call.max_keys)
            scorer.run(part, rows, staged)
            summarise.dsa_row_lse[size,](*rows, lse[part], num_warps=8)


def _carve(device: torch.device, words: tuple[int, ...]) -> tuple[int, tuple[Tensor, ...]]:
    """Split the workspace into int32 arrays with so many words to a row; say how many rows fit."""
    rows = workspace.BYTES // (4 * sum(words))
    scratch = workspace.borrow(device).view(torch.int32)[: rows * sum(words)]
    return rows, scratch.split([rows * size for size in words])


class _Rows(NamedTuple):
    scores: Tensor
    pitch: int
    lengths: Tensor
    width: int


def _segments(card: gpu.Gpu, rows: int, width: int) -> int:
    """How many blocks shortlist one row."""
    wanted = ceil_div(2 * card.multiprocessors, rows)
    return min(wanted, ceil_div(width, _TILE), selection.MOST_SEGMENTS.value)


def _notes_per_row(segments: int) -> int:
    return selection.LISTS.value + segments * _TILE


def _choose(
    rows: _Rows, padding: int, notes: Tensor, segments: int, starts: Tensor | None, indices: Tensor
) -> None:
    count, k = indices.shape
    shared = (rows.scores, rows.pitch // padding, rows.lengths, rows.width, k, notes, segments)
    # Short rows need neither of the first two, but skipping them would leave them to be compiled
    # when the first long request arrives.
    selection.dsa_deal[count, _TILE // selection.HANDS_PER_BLOCK.value](*shared, padding)
    selection.dsa_shortlist[count, segments](*shared, padding, num_warps=8)
    selection.dsa_choose[count,](*shared, starts, indices, indices.stride(0), padding, num_warps=8)


class _Scorer:
    """The scoring kernel's arguments for one call."""

    def __init__(self, call: IndexerCall) -> None:
        self.call, self.card = call, gpu.describe(call.q.device)
        self.q, self.weights = chunked(call.q), dense_rows(call.weights)
        bounds = call.starts, call.ends, call.requests
        self.starts, self.ends, self.requests = map(contiguous, bounds)
        self.q_scales = contiguous(call.q_block_scales)
        self.group = min(call.tokens_per_request or score.GROUP.value, score.GROUP.value)

        heads = call.q.shape[1]
        native = self.card.has_fp8 if self.q_scales is None else self.card.capability >= 100
        self.dequantises = call.q.dtype == _FP8 and not native
        self.words_per_row = heads * _DEPTH // 2 if self.dequantises else 0
        self.heads = {"HEADS": heads, "PADDED_HEADS": dot_size(heads)}

        # The warps fix the order of the heads' sum, so nothing about the batch may change them.
        self.warps = 4 if heads <= 64 else 8

        self.keys = _keys(call, torch.uint8 if self.dequantises else call.q.dtype)
        self.paging: tuple[Tensor | int | None, ...] = (None, 0, 0, 0)
        self.page, self.existing = 1, len(call.keys)
        if call.block_table is not None:
            table = dense_rows(call.block_table)
            self.paging = (table, table.stride(0), len(table), len(call.keys))
            self.page, self.existing = call.keys.shape[1], call.max_keys

    def run(self, part: slice, out: _Rows, staged: Tensor) -> None:
        q, q_scales = self.q[part], from_row(self.q_scales, part.start)
        count, has_fp8 = len(q), self.card.has_fp8
        if self.dequantises:
            wide = staged.view(torch.float16 if q_scales is None else torch.bfloat16)
            wide = wide[: q.numel()].view(q.shape)
            dequantise.dsa_dequantise_queries[count,](
                heads_of(q.view(torch.uint8)), q_scales, wide, **self.heads, HAS_FP8=has_fp8
            )
            q, q_scales = wide, None
        weights = self.weights[part]
        groups = ceil_div(count, self.group)
        # Many waves of blocks, so that neither the last wave nor one long row leaves the card idle.
        blocks = self.card.multiprocessors * (16 if self.group == 1 else 32)
        splits = min(ceil_div(blocks, groups), ceil_div(self.call.max_keys, score.KEYS.value))
        score.dsa_score[groups, splits](
            score.Queries(heads_of(q), q_scales, weights, weights.stride(0)),
            self.keys,
            *(from_row(bound, part.start) for bound in (self.starts, self.ends, self.requests)),
            *(count, self.group, self.existing, self.call.max_keys),
            *self.paging,
            *(out.scores, out.pitch, out.lengths),
            **self.heads,
            PAGE=self.page,
            ONE_ROW=self.group == 1,
            HAS_FP8=has_fp8,
            num_warps=self.warps,
            enable_fp_fusion=False,  # or two specialisations might round the heads' sum differently
        )


def _keys(call: IndexerCall, dtype: torch.dtype) -> score.Keys:
    keys = call.keys.view(dtype)
    if call.block_table is None:
        scales, block_scales = contiguous(call.key_scales), contiguous(call.key_block_scales)
        return score.Keys(keys, keys.stride(0), 0, keys.stride(1), scales, 1, block_scales)
    if call.keys.dtype != torch.uint8:
        return score.Keys(keys, keys.stride(0), keys.stride(1), keys.stride(2), None, 0, None)
    planar = call.keys.flatten(1)[:, keys.shape[1] * _DEPTH :].view(torch.float32)
    return score.Keys(keys, keys.stride(0), _DEPTH, 1, planar, planar.stride(0), None)

"""Which keys each span of queries reads, and which queries keep each key.

Causal, whole-sequence and dense masks differ only here. Nothing waits for the GPU.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.dynamic_mask.call import MaskCall
from dsa_kernels.dynamic_mask.portable.select import dsa_mask_select
from dsa_kernels.runtime.layout import ceil_div

SPAN = 128
_SCAN = 2048


class Plan(NamedTuple):
    """A walk is the offset of a span's list, how many leading keys need no mask, and its length."""

    spans: Tensor  # int32 [spans, 4]: its queries [first, stop), and their sequence's keys likewise
    walks: Tensor  # int64 [key heads, spans, 3]
    lists: Tensor  # int32 keys
    run_starts: Tensor  # int32 [key heads, keys]: no query outside [start, end) keeps the key
    run_ends: Tensor


def make_plan(call: MaskCall) -> Plan:
    if call.bounds is None:
        return _dense_plan(call)
    importance, (key_heads, tokens) = call.bias, call.bias.shape
    keep = min(call.keep, tokens)
    # Padding becomes a last sequence, whose range of keys is empty.
    starts, ends = call.bounds, torch.cat([call.bounds[1:], call.bounds[-1:]])
    position = torch.arange(tokens, device=importance.device)
    sequence = torch.searchsorted(starts[1:], position, right=True)
    spans, order = _spans(starts, ends, tokens), _best_first(importance, sequence, len(starts))
    weightless = importance == -math.inf
    if call.causal:
        lists = spans.new_empty((key_heads, tokens // SPAN * keep + tokens))
        walks = starts.new_zeros((key_heads, len(spans), 3))
        run_ends = ends[sequence].int().repeat(key_heads, 1)
        dsa_mask_select[len(spans), key_heads](
            importance, order.int(), tokens, keep, spans, lists, lists.stride(0), walks, run_ends,
            SPAN=SPAN, SCAN=_SCAN, num_warps=8,
        )  # fmt: skip
        run_ends.masked_fill_(weightless, 0)
        return Plan(spans, walks, lists, position.int().repeat(key_heads, 1), run_ends)

    start, end = starts[sequence], ends[sequence]
    ranked_ends = end.where(position - start < keep, start).int().expand_as(order)
    run_ends = spans.new_empty(order.shape).scatter_(1, order, ranked_ends)
    run_ends.masked_fill_(weightless, 0)
    offsets = spans[:, 2] + tokens * torch.arange(key_heads, device=order.device)[:, None]
    weighty = torch.nn.functional.pad((~weightless).cumsum(1), (1, 0))
    counts = (weighty[:, spans[:, 3]] - weighty[:, spans[:, 2]]).clamp(max=keep)
    walks = torch.stack([offsets, counts, counts], 2)
    return Plan(spans, walks, order.int(), start.int().repeat(key_heads, 1), run_ends)


def keys_by_run(call: MaskCall, plan: Plan) -> tuple[Tensor, Tensor]:
    """Order each sequence's keys so that neighbours have nearly the same queries, and cut spans.

    Runs whose lengths are within a factor of two go together, the longest first, by position. A
    tile of them then walks at most twice its shortest run, plus the distance between their starts.
    No tile holds keys of two sequences, since 0 x NaN would pass from one to the other.
    """
    keys, spans, starts = torch.arange(len(call.k), device=call.k.device), plan.spans, call.bounds
    if starts is None:
        sequences, _, length = call.dense_shape
        starts = length * torch.arange(sequences + 1, device=keys.device)
        spans = _spans(starts, (starts + length).clamp(max=len(keys)), len(keys))
    lengths = plan.run_ends - plan.run_starts
    kinds = lengths.clamp(min=SPAN // 2).float().log2().where(lengths > 0, 0).long()
    places = 32 * torch.searchsorted(starts[1:], keys, right=True) - kinds
    short = places.to(torch.int16 if len(starts) < 2**10 else torch.int64)  # fewer radix passes
    return short.argsort(dim=1, stable=True).int(), spans


def _spans(starts: Tensor, ends: Tensor, tokens: int) -> Tensor:
    """No span crosses into another sequence. The number of spans is a bound, so some are empty."""
    first_spans = starts // SPAN + torch.arange(len(starts), device=starts.device)
    span = torch.arange(tokens // SPAN + len(starts), device=starts.device)
    sequence = torch.searchsorted(first_spans[1:], span, right=True)
    start, end = starts[sequence], ends[sequence]
    first = start + (span - first_spans[sequence]) * SPAN
    stop = torch.minimum(first + SPAN, end.where(sequence < len(starts) - 1, tokens))
    return torch.stack([first, stop, start, end], 1).int()


def _best_first(importance: Tensor, sequence: Tensor, sequences: int) -> Tensor:
    """Each sequence's keys by falling importance, then by position. Adding 0 turns -0 into +0."""
    order = (importance + 0.0).argsort(dim=1, descending=True, stable=True)
    short = sequence.to(torch.int16 if sequences < 2**15 else torch.int32)  # fewer radix passes
    return order.gather(1, short[order].argsort(dim=1, stable=True))


def _dense_plan(call: MaskCall) -> Plan:
    """A span lists the keys that any of its queries keeps. The bias masks the other pairs.

    Keys that are not finite come last, where the kernels keep them from the other queries.
    """
    sequences, queries, length = call.dense_shape
    active = (call.bias != -math.inf).unflatten(1, (sequences, length)).view(torch.uint8)
    sequence = torch.arange(sequences, device=active.device)[:, None]
    first_query, start = sequence * queries, sequence * length
    first = first_query + SPAN * torch.arange(ceil_div(queries, SPAN), device=active.device)
    columns = first, torch.minimum(first + SPAN, first_query + queries), start, start + length
    spans = torch.stack(torch.broadcast_tensors(*columns), 2).flatten(0, 1).int()

    padded = torch.nn.functional.pad(active, (0, -queries % SPAN))
    used = padded.unflatten(3, (-1, SPAN)).amax(4).mT  # [key heads, sequences, spans, keys]
    finite = (call.k.isfinite() & call.v.isfinite()).all(2).T.unflatten(1, (sequences, 1, length))
    plain = used * finite
    lists = ((used + plain).argsort(dim=3, descending=True, stable=True) + start[:, :, None]).int()
    counts = used.sum(3).flatten(1)
    offsets = length * torch.arange(counts.numel(), device=active.device).view_as(counts)
    run_starts = first_query + active.argmax(3)
    run_ends = (first_query + queries - active.flip(3).argmax(3)).where(used.amax(2) > 0, 0)
    runs = (x.flatten(1).int().contiguous() for x in (run_starts, run_ends))
    walks = torch.stack([offsets, plain.sum(3).flatten(1), counts], 2)
    return Plan(spans, walks, lists.contiguous(), *runs)

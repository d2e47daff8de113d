"""Launch the backward pass's kernels, a chunk of queries at a time."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90 import grouping
from dsa_kernels.attention.sm90.describe import describe
from dsa_kernels.attention.sm90.parameters import (
    HEAD_BLOCKS,
    LEAST_COMMON,
    P_DS_BYTES,
    PREPROCESS_ROWS,
    TILE,
    UNION_SLOTS,
    Attend,
    Backward,
    Mixed,
    PairLists,
    Postprocess,
    Preprocess,
    SegmentedReduction,
    TwoStep,
    channel_slices,
)
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, chunked, chunks, from_row
from dsa_kernels.sm90.strided import ByRow
from dsa_kernels.sm90.sums import in_channel_order
from dsa_kernels.verdict import Unsupported, Verdict

SCRATCH_BYTES = 2560 << 20  # for P, dS and partial dKV, unless one query needs more
MOST_UNITS = 8192  # that use it at a time; keeps the two-step kernel's arithmetic within 32 bits
CACHED_BYTES = 24 << 20  # of dKV's sums; more than these need `sweep.py` to stay in the L2 cache
REDUCING_SHARE = 5  # one in this many multiprocessors reduces from the start of `mixed.py`

_Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # `targets`, `partial_dkv` and `p_ds`

_PREPROCESS = Variant.of("attention.sm90.backward.preprocess")
_POSTPROCESS = Variant.of("attention.sm90.backward.postprocess")
_PAIR_LISTS = Variant.of("attention.sm90.backward.pair_lists")
_REDUCTION = Variant.of("attention.sm90.backward.segmented_reduction")


def variants() -> list[Variant]:
    found = [_PREPROCESS, _POSTPROCESS, _PAIR_LISTS, _REDUCTION]
    for rope in (False, True):
        found += [_two_step(rope, *kind) for kind in ((False, False), (True, False), (False, True))]
        for queries in map(grouping.queries_per_block, grouping.HEAD_CLASSES):
            found += [_fused(rope, queries), _mixed(rope, queries)]
    return found


def can_implement(call: AttentionCall) -> Verdict:
    """For a call that the forward pass's kernels took."""
    return call.kv.dtype != torch.uint8 or Unsupported("the rows are FP8")


def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ of the whole queries, dKV of contiguous rows, and the sink's gradient."""
    p, device = describe(call, out, lse), out.device
    dout, dlse = chunked(dout.contiguous()), dlse.contiguous()
    stats, sink_parts = lse.new_empty(*lse.shape, 4), torch.empty_like(lse)
    queries = grouping.queries_per_union(p)
    shared_lengths = _copy_lengths(p) if queries > 1 else None
    tensors = (p.sink, out, lse, dout, dlse, stats, sink_parts, shared_lengths)
    saved = Preprocess(lse.numel(), p.heads, call.scale, *tensors)
    driver.run(_PREPROCESS, device, (ceil_div(lse.numel(), PREPROCESS_ROWS), 1, 1), saved)

    width, sums = call.kv.shape[1], lse.new_zeros(call.kv.shape)
    dq = workspace.allocate((*lse.shape, width), out.dtype, device)
    shared = p if shared_lengths is None else p._replace(lengths=shared_lengths)
    _run(shared, queries, (dout, stats, dq), sums)
    dkv = in_channel_order(sums, call.kv.dtype)
    if shared_lengths is not None:
        kept_apart = Postprocess(p, shared_lengths, dq, dkv, width)
        driver.run(_POSTPROCESS, device, (ceil_div(p.tokens, PREPROCESS_ROWS), 1, 1), kept_apart)
    return dq, dkv, sink_parts.sum(0)


def _run(p: Attend, queries: int, per_token: tuple[Tensor, ...], sums: Tensor) -> None:
    deterministic, has_two_steps = torch.are_deterministic_algorithms_enabled(), p.heads > TILE
    may_pair = TILE // 2 < p.heads <= TILE and LEAST_COMMON <= p.slots <= UNION_SLOTS
    common = cursor = None
    may_drift = queries == 1 and p.tokens > p.multiprocessors and sums.nbytes > CACHED_BYTES
    if not deterministic and may_drift:
        cursor = p.indices.address.new_zeros(1)
    if not deterministic and may_pair:
        paired, common = _pair_lists(p)
        _run_two_steps(_chunks_of_pairs(paired, per_token, sums, common))
    parts = _chunks(p, queries, per_token, sums, common, cursor)
    if has_two_steps:
        _run_two_steps(parts)
    elif deterministic:
        _run_mixed(parts, queries)
    else:
        for part in parts:
            driver.run(_fused(_has_rope(p), queries), sums.device, (part.units, 1, 1), part)


def _has_rope(p: Attend) -> bool:
    return p.q_rope.address is not None


def _copy_lengths(p: Attend) -> Tensor:
    if p.lengths is None:
        return p.indices.address.new_full((p.tokens,), p.slots)
    return p.lengths.clamp(min=0)


class _Needs(NamedTuple):
    """The scratch memory of one unit."""

    targets: int
    partial_bytes: int
    p_ds_bytes: int

    @classmethod
    def of(cls, p: Attend, queries: int, width: int) -> "_Needs":
        has_two_steps, deterministic = p.heads > TILE, torch.are_deterministic_algorithms_enabled()
        slots = queries * p.split_tiles * TILE
        return cls(
            slots if has_two_steps or deterministic else 0,
            slots * 2 * width if deterministic else 0,
            slots * HEAD_BLOCKS * P_DS_BYTES // TILE if has_two_steps else 0,
        )

    def most_units(self) -> int:
        copies = 1 if self.p_ds_bytes else 2
        return min(SCRATCH_BYTES // (2 * self.p_ds_bytes + copies * self.partial_bytes), MOST_UNITS)

    def buffers(self, units: int, count: int, device: torch.device) -> list[_Buffers]:
        """Those of two steps share their partial dKV, which is reduced after every launch."""

        def allocate(size: int, dtype: torch.dtype = torch.uint8) -> Tensor | None:
            return workspace.allocate((units, size), dtype, device) if size else None

        shared = allocate(self.partial_bytes) if self.p_ds_bytes else None
        return [
            (
                allocate(self.targets, torch.int32),
                shared if self.p_ds_bytes else allocate(self.partial_bytes),
                allocate(self.p_ds_bytes),
            )
            for _ in range(count)
        ]


def _chunks(
    p: Attend,
    queries: int,
    per_token: tuple[Tensor, ...],
    sums: Tensor,
    common: Tensor | None,
    cursor: Tensor | None,
) -> Iterator[Backward]:
    """Neighbouring chunks are in use together, so two buffers alternate."""
    needs, per_list = _Needs.of(p, queries, sums.shape[1]), ceil_div(p.heads, HEAD_BLOCKS * TILE)
    lists = ceil_div(p.tokens, queries)
    most = max(needs.most_units() // per_list, 1) if needs.targets else lists
    step = p.multiprocessors if p.multiprocessors <= most < lists else 1  # whole waves of blocks
    _, at_once = next(chunks(lists, most, step))
    buffers = needs.buffers(at_once * per_list, 1 + (at_once < lists), sums.device)

    groups = grouping.in_groups(p, queries, False, most, step)
    for (first, part), buffer in zip(groups, itertools.cycle(buffers)):
        units = ceil_div(part.tokens, queries) * per_list
        own = (from_row(x, first) for x in per_token)
        chunk = Backward._make((part, units, *own, sums, *buffer, common, cursor))
        if needs.partial_bytes and part.lengths is not None:
            chunk.targets.fill_(-1)  # for the tiles past a list's end
        yield chunk


def _pair_lists(p: Attend) -> tuple[Attend, Tensor]:
    """The call with reordered lists, and each pair's common tiles."""
    pairs, new = ceil_div(p.tokens, 2), p.indices.address.new_empty
    lists, lengths, common = new(2 * pairs, p.slots), new(2 * pairs), new(pairs)
    driver.run(_PAIR_LISTS, lists.device, (pairs, 1, 1), PairLists(p, lists, lengths, common))
    return p._replace(indices=ByRow.of(lists), lengths=lengths), common


def _chunks_of_pairs(
    p: Attend, per_token: tuple[Tensor, ...], sums: Tensor, common: Tensor
) -> Iterator[Backward]:
    """A pair is one unit, with room for both lists."""
    p = p._replace(split_tiles=2 * p.split_tiles)
    needs = _Needs(p.split_tiles * TILE, 0, p.split_tiles * HEAD_BLOCKS * P_DS_BYTES)
    pairs, most = len(common), max(needs.most_units(), 1)
    spans = list(chunks(pairs, most, p.multiprocessors if p.multiprocessors <= most < pairs else 1))
    buffers = needs.buffers(spans[0][1], min(len(spans), 2), sums.device)
    for (first, count), buffer in zip(spans, itertools.cycle(buffers)):
        part = grouping.some_tokens(p, 2 * first, min(2 * count, p.tokens - 2 * first))
        own = (from_row(x, 2 * first) for x in per_token)
        yield Backward._make((part, count, *own, sums, *buffer, common[first:], None))


def _run_two_steps(parts: Iterator[Backward]) -> None:
    waiting = next(parts)
    rope, deterministic = _has_rope(waiting.call), waiting.partial_dkv is not None
    variant = _two_step(rope, deterministic, waiting.call.heads <= TILE)

    def launch(p_ds: Backward, gemms: Backward) -> None:
        blocks = p_ds.units * HEAD_BLOCKS + gemms.units * channel_slices(rope)
        driver.run(variant, p_ds.dkv.device, (blocks, 1, 1), TwoStep(p_ds, gemms))
        _reduce_partials(gemms)

    launch(waiting, waiting._replace(units=0))
    for part in parts:
        launch(part, waiting)
        waiting = part
    launch(waiting._replace(units=0), waiting)


def _run_mixed(parts: Iterator[Backward], queries: int) -> None:
    waiting = next(parts)
    variant, device = _mixed(_has_rope(waiting.call), queries), waiting.dkv.device
    nothing = SegmentedReduction(None, None, None, None, 0)
    driver.run(variant, device, (waiting.units, 1, 1), Mixed(waiting, nothing, 0))
    for part in parts:
        trailing = part.call.multiprocessors
        mixed = Mixed(part, _sorted(waiting), trailing // REDUCING_SHARE)
        driver.run(variant, device, (mixed.leading + part.units + trailing, 1, 1), mixed)
        waiting = part
    _reduce_partials(waiting)


def _reduce_partials(part: Backward) -> None:
    """Add the partials, if there are any, to their rows in the order of their queries."""
    if part.partial_dkv is not None and part.units:
        driver.run(_REDUCTION, part.dkv.device, (len(part.dkv), 1, 1), _sorted(part))


def _sorted(part: Backward) -> SegmentedReduction:
    (rows, width), device = part.dkv.shape, part.dkv.device
    narrow = torch.int16 if rows <= 1 << 15 else torch.int32  # fewer radix passes
    ordered, order = part.targets[: part.units].flatten().to(narrow).sort(stable=True)
    previous_rows = torch.arange(-2, rows, dtype=narrow, device=device)  # -2 gives the spare 0
    bounds = torch.searchsorted(ordered, previous_rows, right=True, out_int32=True)
    return SegmentedReduction(part.partial_dkv, order, bounds[1:], part.dkv, width)


@functools.cache
def _fused(rope: bool, queries: int) -> Variant:
    module = "attention.sm90.backward.fused"
    return Variant.of(module, rope=rope, queries=queries, deterministic=False)


@functools.cache
def _mixed(rope: bool, queries: int) -> Variant:
    return Variant.of("attention.sm90.backward.mixed", rope=rope, queries=queries)


@functools.cache
def _two_step(rope: bool, deterministic: bool, pairs: bool) -> Variant:
    module = "attention.sm90.backward.two_step"
    return Variant.of(module, rope=rope, deterministic=deterministic, pairs=pairs)

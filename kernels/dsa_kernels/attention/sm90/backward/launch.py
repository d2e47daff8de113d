"""Launch the backward pass's kernels, a chunk of queries at a time."""

import functools
import itertools
from collections.abc import Iterator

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
    shared_lengths = None
    if queries > 1 and p.lengths is None:
        shared_lengths = call.indices.new_full((p.tokens,), p.slots)
    elif queries > 1:
        shared_lengths = p.lengths.clamp(min=0)
    tensors = (p.sink, out, lse, dout, dlse, stats, sink_parts, shared_lengths)
    saved = Preprocess(lse.numel(), p.heads, call.scale, *tensors)
    driver.run(_PREPROCESS, device, (ceil_div(lse.numel(), PREPROCESS_ROWS), 1, 1), saved)

    width, sums = call.kv.shape[1], lse.new_zeros(call.kv.shape)
    dq = workspace.allocate((*lse.shape, width), out.dtype, device)
    shared = p if shared_lengths is None else p._replace(lengths=shared_lengths)
    _run(Backward(shared, 0, dout, stats, dq, sums), queries)
    dkv = in_channel_order(sums, call.kv.dtype)
    if shared_lengths is not None:
        kept_apart = Postprocess(p, shared_lengths, dq, dkv, width)
        driver.run(_POSTPROCESS, device, (ceil_div(p.tokens, PREPROCESS_ROWS), 1, 1), kept_apart)
    return dq, dkv, sink_parts.sum(0)


def _run(whole: Backward, queries: int) -> None:
    p, sums, deterministic = whole.call, whole.dkv, torch.are_deterministic_algorithms_enabled()
    may_pair = TILE // 2 < p.heads <= TILE and LEAST_COMMON <= p.slots <= UNION_SLOTS
    may_drift = queries == 1 and p.tokens > p.multiprocessors and sums.nbytes > CACHED_BYTES
    cursor = p.indices.address.new_zeros(1) if may_drift and not deterministic else None
    if may_pair and not deterministic:
        paired, common = _pair_lists(p)
        whole = whole._replace(common_tiles=common)
        _run_two_steps(_chunks(whole._replace(call=paired), 1, pairs=True))
    parts = _chunks(whole._replace(cursor=cursor), queries)
    if p.heads > TILE:
        _run_two_steps(parts)
    elif deterministic:
        _run_mixed(parts, queries)
    else:
        for part in parts:
            driver.run(_fused(_has_rope(p), queries), sums.device, (part.units, 1, 1), part)


def _has_rope(p: Attend) -> bool:
    return p.q_rope.address is not None


def _chunks(whole: Backward, queries: int, *, pairs: bool = False) -> Iterator[Backward]:
    """Cut a call so that its scratch memory fits. With `pairs`, two lists make one unit."""
    p, deterministic = whole.call, torch.are_deterministic_algorithms_enabled()
    two_steps, together = pairs or p.heads > TILE, 1 + pairs
    p = p._replace(split_tiles=together * p.split_tiles)
    slots = queries * p.split_tiles * TILE  # these three are for one unit
    partial_bytes = slots * 2 * whole.dkv.shape[1] if deterministic else 0
    p_ds_bytes = slots * HEAD_BLOCKS * P_DS_BYTES // TILE if two_steps else 0

    # Neighbouring chunks are in use together, so two buffers alternate. Two steps need only one
    # for their partial dKV, which is reduced after every launch.
    unit_bytes = 2 * p_ds_bytes + (1 if two_steps else 2) * partial_bytes
    groups = most = ceil_div(p.tokens, together * queries)
    per_group = ceil_div(p.heads, HEAD_BLOCKS * TILE)
    if unit_bytes:
        most = max(min(SCRATCH_BYTES // unit_bytes, MOST_UNITS) // per_group, 1)
    step = p.multiprocessors if p.multiprocessors <= most < groups else 1  # whole waves of blocks
    _, at_once = next(chunks(groups, most, step))
    copies = 1 + (at_once < groups)

    def buffers(size: int, count: int, dtype: torch.dtype = torch.uint8) -> Iterator[Tensor | None]:
        shape, device = (at_once * per_group, size), whole.dkv.device
        made = [workspace.allocate(shape, dtype, device) if size else None for _ in range(count)]
        return itertools.cycle(made)

    targets = buffers(slots if unit_bytes else 0, copies, torch.int32)
    partials, p_ds = buffers(partial_bytes, 1 if two_steps else copies), buffers(p_ds_bytes, copies)
    for first, part in grouping.in_groups(p, queries, False, together * most, together * step):
        units = ceil_div(part.tokens, together * queries) * per_group
        own = (from_row(x, first) for x in (whole.dout, whole.stats, whole.dq))
        scratch = next(targets), next(partials), next(p_ds)
        common = from_row(whole.common_tiles, first // 2)
        chunk = Backward._make((part, units, *own, whole.dkv, *scratch, common, whole.cursor))
        if partial_bytes and part.lengths is not None:
            chunk.targets.fill_(-1)  # for the tiles past a list's end
        yield chunk


def _pair_lists(p: Attend) -> tuple[Attend, Tensor]:
    """The call with reordered lists, and each pair's common tiles."""
    pairs, new = ceil_div(p.tokens, 2), p.indices.address.new_empty
    lists, lengths, common = new(2 * pairs, p.slots), new(2 * pairs), new(pairs)
    driver.run(_PAIR_LISTS, lists.device, (pairs, 1, 1), PairLists(p, lists, lengths, common))
    return p._replace(indices=ByRow.of(lists), lengths=lengths), common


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

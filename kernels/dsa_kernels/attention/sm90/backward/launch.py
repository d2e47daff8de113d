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
    P_DS_BYTES,
    PREPROCESS_ROWS,
    TILE,
    Attend,
    Backward,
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
from dsa_kernels.sm90.sums import in_channel_order
from dsa_kernels.verdict import Unsupported, Verdict

SCRATCH_BYTES = 2560 << 20  # for P, dS and partial dKV, unless one query needs more
MOST_UNITS = 8192  # that use it at a time; keeps the two-step kernel's arithmetic within 32 bits

_Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # `targets`, `partial_dkv` and `p_ds`

_PREPROCESS = Variant.of("attention.sm90.backward.preprocess")
_POSTPROCESS = Variant.of("attention.sm90.backward.postprocess")
_REDUCTION = Variant.of("attention.sm90.backward.segmented_reduction")


def variants() -> list[Variant]:
    found = [_PREPROCESS, _POSTPROCESS, _REDUCTION]
    for rope, deterministic in itertools.product((False, True), repeat=2):
        groups = map(grouping.queries_per_block, grouping.HEAD_CLASSES)
        found += [
            _two_step(rope, deterministic),
            *(_fused(rope, queries, deterministic) for queries in groups),
        ]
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
    parts = _chunks(shared, queries, (dout, stats, dq), sums)
    if p.heads > TILE:
        _run_two_steps(parts)
    else:
        for part in parts:
            variant = _fused(p.q_rope is not None, queries, part.partial_dkv is not None)
            driver.run(variant, device, (part.units, 1, 1), part)
            _reduce_partials(part)
    dkv = in_channel_order(sums, call.kv.dtype)
    if shared_lengths is not None:
        kept_apart = Postprocess(p, shared_lengths, dq, dkv, width)
        driver.run(_POSTPROCESS, device, (ceil_div(p.tokens, PREPROCESS_ROWS), 1, 1), kept_apart)
    return dq, dkv, sink_parts.sum(0)


def _copy_lengths(p: Attend) -> Tensor:
    if p.lengths is None:
        return p.indices.new_full((p.tokens,), p.slots)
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
        return min(SCRATCH_BYTES // (2 * self.p_ds_bytes + self.partial_bytes), MOST_UNITS)

    def buffers(self, units: int, count: int, device: torch.device) -> list[_Buffers]:
        """They share their partial dKV, which is reduced after every launch."""

        def allocate(size: int, dtype: torch.dtype = torch.uint8) -> Tensor | None:
            return workspace.allocate((units, size), dtype, device) if size else None

        partial_dkv = allocate(self.partial_bytes)
        return [
            (allocate(self.targets, torch.int32), partial_dkv, allocate(self.p_ds_bytes))
            for _ in range(count)
        ]


def _chunks(
    p: Attend, queries: int, per_token: tuple[Tensor, ...], sums: Tensor
) -> Iterator[Backward]:
    """Neighbouring chunks of the two-step kernel are in use together, so two buffers alternate."""
    needs, per_list = _Needs.of(p, queries, sums.shape[1]), ceil_div(p.heads, HEAD_BLOCKS * TILE)
    lists = ceil_div(p.tokens, queries)
    most = max(needs.most_units() // per_list, 1) if needs.targets else lists
    step = p.multiprocessors if p.multiprocessors <= most < lists else 1  # whole waves of blocks
    _, at_once = next(chunks(lists, most, step))
    alternates = p.heads > TILE and at_once < lists
    buffers = needs.buffers(at_once * per_list, 1 + alternates, sums.device)

    groups = grouping.in_groups(p, queries, False, most, step)
    for (first, part), buffer in zip(groups, itertools.cycle(buffers)):
        units = ceil_div(part.tokens, queries) * per_list
        chunk = Backward._make(
            (part, units, *(from_row(x, first) for x in per_token), sums, *buffer)
        )
        if needs.partial_bytes:
            chunk.targets.fill_(-1)  # for the tiles past a list's end
        yield chunk


def _run_two_steps(parts: Iterator[Backward]) -> None:
    def launch(p_ds: Backward, gemms: Backward) -> None:
        rope = p_ds.call.q_rope is not None
        blocks = p_ds.units * HEAD_BLOCKS + gemms.units * channel_slices(rope)
        variant, device = _two_step(rope, p_ds.partial_dkv is not None), p_ds.dkv.device
        driver.run(variant, device, (blocks, 1, 1), TwoStep(p_ds, gemms))
        _reduce_partials(gemms)

    waiting = next(parts)
    launch(waiting, waiting._replace(units=0))
    for part in parts:
        launch(part, waiting)
        waiting = part
    launch(waiting._replace(units=0), waiting)


def _reduce_partials(part: Backward) -> None:
    """Add the partials, if there are any, to their rows in the order of their queries."""
    if part.partial_dkv is None or part.units == 0:
        return
    (rows, width), device = part.dkv.shape, part.dkv.device
    narrow = torch.int16 if rows <= 1 << 15 else torch.int32  # fewer radix passes
    ordered, order = part.targets[: part.units].flatten().to(narrow).sort(stable=True)
    previous_rows = torch.arange(-1, rows, dtype=narrow, device=device)
    bounds = torch.searchsorted(ordered, previous_rows, right=True, out_int32=True)
    reduction = SegmentedReduction(part.partial_dkv, order, bounds, part.dkv, width)
    driver.run(_REDUCTION, device, (rows, 1, 1), reduction)


@functools.cache
def _fused(rope: bool, queries: int, deterministic: bool) -> Variant:
    return Variant.of(
        "attention.sm90.backward.fused", rope=rope, queries=queries, deterministic=deterministic
    )


@functools.cache
def _two_step(rope: bool, deterministic: bool) -> Variant:
    return Variant.of("attention.sm90.backward.two_step", rope=rope, deterministic=deterministic)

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
    FACTOR_BYTES,
    HEAD_BLOCKS,
    TERM_ROWS,
    TILE,
    Attend,
    Backward,
    Collect,
    Terms,
    WideBackward,
    channel_slices,
)
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, chunked, chunks, from_row

SCRATCH_BYTES = 2560 << 20  # for factors and pieces, unless one query needs more
MOST_UNITS = 8192  # that use it at a time; keeps the wide kernel's arithmetic within 32 bits

_Buffers = tuple[Tensor | None, Tensor | None, Tensor | None]  # targets, pieces and factors

_TERMS = Variant.of("attention.sm90.terms")
_COLLECTOR = Variant.of("attention.sm90.collect")


def variants() -> list[Variant]:
    found = [_TERMS, _COLLECTOR]
    for rope, pieces in itertools.product((False, True), repeat=2):
        groups = map(grouping.queries_per_block, grouping.HEAD_CLASSES)
        found += [_wide(rope, pieces), *(_narrow(rope, queries, pieces) for queries in groups)]
    return found


def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the whole queries, of contiguous `kv` and of the sink."""
    p, device = describe(call, out, lse), out.device
    out_grad, lse_grad = chunked(out_grad.contiguous()), lse_grad.contiguous()
    terms, sink_parts = lse.new_empty(*lse.shape, 4), torch.empty_like(lse)
    saved = Terms(
        lse.numel(), p.heads, call.scale, p.sink, out, lse, out_grad, lse_grad, terms, sink_parts
    )
    driver.run(_TERMS, device, (ceil_div(lse.numel(), TERM_ROWS), 1, 1), saved)

    size = (*lse.shape, call.kv.shape[1])
    q_grad = workspace.allocate(size, out.dtype, device)
    sums, queries = lse.new_zeros(call.kv.shape), grouping.queries_to_unite(p)
    parts = _chunks(p, queries, (out_grad, terms, q_grad), sums)
    if p.heads > TILE:
        _run_wide(parts)
    else:
        for part in parts:
            variant = _narrow(p.q_rope is not None, queries, part.pieces is not None)
            driver.run(variant, device, (part.units, 1, 1), part)
            _collect(part)
    kv_grad = workspace.allocate(call.kv.shape, call.kv.dtype, device)
    kv_grad.view(-1, 2, 4, 2).copy_(sums.view(-1, 4, 2, 2).transpose(1, 2))
    return q_grad, kv_grad, sink_parts.sum(0)


class _Needs(NamedTuple):
    """The scratch memory of one unit."""

    targets: int
    piece_bytes: int
    factor_bytes: int

    @classmethod
    def of(cls, p: Attend, queries: int, width: int) -> "_Needs":
        is_wide, has_pieces = p.heads > TILE, torch.are_deterministic_algorithms_enabled()
        slots = queries * p.split_tiles * TILE
        return cls(
            slots if is_wide or has_pieces else 0,
            slots * 2 * width if has_pieces else 0,
            slots * HEAD_BLOCKS * FACTOR_BYTES // TILE if is_wide else 0,
        )

    def most_units(self) -> int:
        return min(SCRATCH_BYTES // (2 * self.factor_bytes + self.piece_bytes), MOST_UNITS)

    def buffers(self, units: int, count: int, device: torch.device) -> list[_Buffers]:
        """They share their pieces, which are collected after every launch."""

        def allocate(size: int, dtype: torch.dtype = torch.uint8) -> Tensor | None:
            return workspace.allocate((units, size), dtype, device) if size else None

        pieces = allocate(self.piece_bytes)
        return [
            (allocate(self.targets, torch.int32), pieces, allocate(self.factor_bytes))
            for _ in range(count)
        ]


def _chunks(
    p: Attend, queries: int, per_token: tuple[Tensor, ...], sums: Tensor
) -> Iterator[Backward]:
    """Neighbouring chunks of the wide kernel are in use together, so two buffers alternate."""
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
        if needs.piece_bytes:
            chunk.targets.fill_(-1)  # for the tiles past a list's end
        yield chunk


def _run_wide(parts: Iterator[Backward]) -> None:
    def launch(factored: Backward, multiplied: Backward) -> None:
        rope = factored.call.q_rope is not None
        blocks = factored.units * HEAD_BLOCKS + multiplied.units * channel_slices(rope)
        variant, device = _wide(rope, factored.pieces is not None), factored.kv_grad.device
        driver.run(variant, device, (blocks, 1, 1), WideBackward(factored, multiplied))
        _collect(multiplied)

    waiting = next(parts)
    launch(waiting, waiting._replace(units=0))
    for part in parts:
        launch(part, waiting)
        waiting = part
    launch(waiting._replace(units=0), waiting)


def _collect(part: Backward) -> None:
    """Add the pieces, if there are any, to their rows in the order of their queries."""
    if part.pieces is None or part.units == 0:
        return
    (rows, width), device = part.kv_grad.shape, part.kv_grad.device
    narrow = torch.int16 if rows <= 1 << 15 else torch.int32  # fewer radix passes
    ordered, order = part.targets[: part.units].flatten().to(narrow).sort(stable=True)
    previous_rows = torch.arange(-1, rows, dtype=narrow, device=device)
    bounds = torch.searchsorted(ordered, previous_rows, right=True, out_int32=True)
    collect = Collect(part.pieces, order, bounds, part.kv_grad, width)
    driver.run(_COLLECTOR, device, (rows, 1, 1), collect)


@functools.cache
def _narrow(rope: bool, queries: int, pieces: bool) -> Variant:
    return Variant.of("attention.sm90.backward", rope=rope, queries=queries, pieces=pieces)


@functools.cache
def _wide(rope: bool, pieces: bool) -> Variant:
    return Variant.of("attention.sm90.wide_backward", rope=rope, pieces=pieces)

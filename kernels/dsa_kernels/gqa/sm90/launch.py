"""Choose grouped-query attention's Hopper kernels by shape and launch them."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_kernels.gqa.bound import kv_grad_scales
from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.gqa.sm90.describe import can_implement as can_implement
from dsa_kernels.gqa.sm90.describe import describe, some_tokens
from dsa_kernels.gqa.sm90.parameters import (
    COMBINE_THREADS,
    DECODE_HEADS,
    DECODE_KEYS,
    DECODE_WARPS,
    QUERY_ROWS,
    UNION_PASS_BYTES,
    UNION_STRETCH,
    UNION_TILE,
    Attend,
    Backward,
    Combine,
    Decode,
    IndexUnion,
    Partials,
    Prefill,
    Unions,
)
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, chunked, chunks
from dsa_kernels.sm90.policies import READ_AGAIN, READ_ONCE
from dsa_kernels.sm90.sums import FixedSums, in_channel_order

_COMBINERS = {n: Variant.of("gqa.sm90.combine", splits=n) for n in (4, 16, 32)}
_UNION = Variant.of("gqa.sm90.union")
_INVARIANT_SPLITS = 4  # steps are dealt in turn, so a fixed number fixes the order of every sum


def variants(width: int, fp8: bool) -> list[Variant]:
    return [_decoder(width, fp8), *_COMBINERS.values(), _UNION, _prefiller(width, fp8)]


def backward_variants(width: int) -> list[Variant]:
    return [_backward(width, fixed) for fixed in (False, True)]


def attend(call: GqaCall, out: Tensor, lse: Tensor) -> None:
    width, fp8 = call.q.shape[2], call.k.dtype != call.q.dtype
    if call.batch_invariant:
        p = describe(call, out, lse, DECODE_HEADS)
        fitting = workspace.BYTES // (_INVARIANT_SPLITS * p.heads * (width + 1) * 4)
        for first, size in chunks(p.tokens, fitting, 1):
            _decode(call, some_tokens(p, first, size), width, fp8)
    elif _is_prefill(call):
        for _, p, unions, grid in _with_unions(call, describe(call, out, lse, QUERY_ROWS)):
            driver.run(_prefiller(width, fp8), out.device, grid, Prefill(p, unions))
    else:
        _decode(call, describe(call, out, lse, DECODE_HEADS), width, fp8)


def backward(
    call: GqaCall, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    device, (rows, _, kv_heads, width) = out.device, call.k.shape
    dout, dlse = chunked(dout.contiguous()), dlse.contiguous()
    dq, shape = workspace.allocate(out.shape, out.dtype, device), (2, rows, kv_heads, width)
    fixed = None
    if torch.are_deterministic_algorithms_enabled():
        fixed = FixedSums.zeros(torch.Size(shape), kv_grad_scales(call, lse, dout, dlse))
    sums, scales = fixed or (lse.new_zeros(shape), None)
    for first, p, unions, grid in _with_unions(call, describe(call, out, lse, QUERY_ROWS)):
        per_token = (x[first:] for x in (dout, dlse, dq))
        parameters = Backward._make((p, unions, call.scale, *per_token, kv_heads, *sums, scales))
        driver.run(_backward(width, fixed is not None), device, grid, parameters)
    k_sums, v_sums = sums if fixed is None else fixed.as_floats()
    return dq, in_channel_order(k_sums, out.dtype), in_channel_order(v_sums, out.dtype)


def _is_prefill(call: GqaCall) -> bool:
    """A union pays off when neighbours mostly share a request, and are enough to fill the GPU."""
    tokens, requests = len(call.q), 1 if call.block_table is None else len(call.block_table)
    fills = tokens * call.kv_heads >= 3 * driver.multiprocessors(call.q.device)
    return fills and tokens >= 8 * requests


def _decode(call: GqaCall, p: Attend, width: int, fp8: bool) -> None:
    device, units, rows = p.out.device, call.kv_heads * p.head_blocks, p.tokens * p.heads
    splits = _splits(p.tokens * units, call.slots, driver.multiprocessors(device))
    splits = _INVARIANT_SPLITS if call.batch_invariant else splits
    partials = Partials(None, None, 1)
    if splits > 1:
        scratch = workspace.borrow(device)
        partials = Partials(scratch, scratch.data_ptr() + rows * splits * width * 4, splits)
    policy = READ_ONCE if p.lists.table_rows == p.tokens else READ_AGAIN
    grid = p.tokens * units, splits, 1
    driver.run(_decoder(width, fp8), device, grid, Decode(p, units, partials, policy))
    if splits > 1:
        combiner = next(variant for most, variant in _COMBINERS.items() if splits <= most)
        combine = Combine(partials, rows, width.bit_length() - 1, p.out, p.lse)
        driver.run(combiner, device, (ceil_div(rows * width, 4 * COMBINE_THREADS), 1, 1), combine)


def _splits(blocks: int, slots: int, multiprocessors: int) -> int:
    """As many as are resident at once, while every warp still has a step."""
    most = min(ceil_div(slots, DECODE_WARPS * DECODE_KEYS), max(_COMBINERS))
    return max(1, min(2 * multiprocessors // blocks, most))


def _with_unions(
    call: GqaCall, p: Attend
) -> Iterator[tuple[int, Attend, Unions, tuple[int, int, int]]]:
    """Yield a chunk's first token, parameters, unions and grid. The next overwrites them."""
    device, lists = p.out.device, call.indices.shape[1]
    passes = min(ceil_div(p.lists.positions, UNION_STRETCH), call.slots)
    per_query = (ceil_div(call.slots, UNION_TILE) + passes) * UNION_TILE  # passes are padded

    def group_bytes(queries: int) -> int:
        return lists * (queries * per_query * (32 + queries) // 8 + 4)

    queries = max(1, QUERY_ROWS // p.group_size)
    while group_bytes(queries) > workspace.BYTES and queries > 1:
        queries //= 2
    capacity, scratch = queries * per_query, workspace.borrow(device)
    pass_rows = 8 * UNION_PASS_BYTES // (32 + (queries | 1)) // UNION_TILE * UNION_TILE
    for first, size in chunks(p.tokens, workspace.BYTES // group_bytes(queries) * queries, queries):
        part, groups = some_tokens(p, first, size), ceil_div(size, queries)
        masks = scratch.data_ptr() + groups * lists * capacity * 4
        sizes = masks + groups * lists * capacity * queries // 8
        unions = Unions(queries, lists, capacity, sizes, scratch, masks)
        driver.run(
            _UNION, device, (groups, lists, 1), IndexUnion(part.lists, size, unions, pass_rows)
        )
        yield first, part, unions, (groups, call.kv_heads * p.head_blocks, 1)


@functools.cache
def _decoder(width: int, fp8: bool) -> Variant:
    return Variant.of("gqa.sm90.decode", width=width, fp8=fp8)


@functools.cache
def _prefiller(width: int, fp8: bool) -> Variant:
    return Variant.of("gqa.sm90.prefill", width=width, fp8=fp8)


@functools.cache
def _backward(width: int, fixed: bool) -> Variant:
    return Variant.of("gqa.sm90.backward", width=width, fixed=fixed)

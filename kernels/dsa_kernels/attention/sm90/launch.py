"""Choose sparse attention's Hopper kernels by shape and launch them."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dsa_kernels.attention.bound import bound_on_kv_grad
from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90.parameters import (
    LATENT,
    ROPE,
    TERM_ROWS,
    TILE,
    UNITED_SLOTS,
    WIDENED_ROWS,
    Attend,
    Backward,
    Merge,
    Terms,
    Unite,
    Widen,
)
from dsa_kernels.runtime import driver, workspace
from dsa_kernels.runtime.compile_cache import Variant
from dsa_kernels.sm90.layout import (
    READ_AGAIN,
    READ_ONCE,
    ceil_div,
    chunked,
    chunks,
    dense_rows,
    from_row,
    is_chunked,
    strides,
)
from dsa_kernels.sm90.sums import FixedSums

HEAD_CLASSES = (8, 16, 32, 64)
NARROW_HEADS = 16
NARROW_TILES = 12  # with fewer, its slower start costs more than it saves
WIDE_ROW_BYTES = 2 * (LATENT + ROPE)

_PER_TOKEN = ("q_latent", "q_rope", "indices", "lengths", "requests", "out", "lse")
_MERGERS = {n: Variant.of("attention.sm90.merge", splits=n) for n in (4, 8, 32)}
_WIDENER = Variant.of("attention.sm90.widen")
_TERMS = Variant.of("attention.sm90.terms")
_UNITERS = {n: Variant.of("attention.sm90.unite", queries=n) for n in (2, 4, 8)}


def variants(heads: int, rope: bool, fp8: bool) -> list[Variant]:
    found = [_attender(fp8, rope, 1), *_MERGERS.values()]
    if (queries := _queries_per_block(heads)) > 1:
        found += [_UNITERS[queries], _attender(fp8, rope, queries)]
    if fp8 and heads <= NARROW_HEADS:
        found.append(_narrow_attender(rope, ceil_div(heads, 8) * 8))
    elif fp8:
        found += [_WIDENER, _attender(False, rope, 1)]
    return found


def backward_variants() -> list[Variant]:
    options = itertools.product((False, True), (1, *_UNITERS), (False, True))
    return [_TERMS, *itertools.starmap(_differentiator, options)]


def obstacle(call: AttentionCall) -> str | None:
    q, kv = call.q_latent, call.kv
    if q.dtype != torch.bfloat16 or kv.dtype not in (torch.bfloat16, torch.uint8):
        return f"the queries are {q.dtype} and the cache {kv.dtype}, not BF16 or FP8 pages"
    if call.window is not None or kv.shape[-1] == 584:
        return "the Hopper kernels read neither a window nor planar pages"
    if not call.scale > 0:
        return f"the scale, {call.scale}, is not positive"
    if not is_chunked(kv):
        return "the cache's rows are not dense and aligned to 16 bytes"
    if call.block_table is not None and kv.shape[1] & (kv.shape[1] - 1):
        return f"the page size, {kv.shape[1]}, is not a power of two"
    return None


def attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    p = _describe(call, out, lse)
    if (queries := _queries_to_unite(p)) > 1:
        attender = _attender(p.kv.dtype == torch.uint8, p.q_rope is not None, queries)
        for _, united in _united_chunks(p, queries):
            driver.run(attender, out.device, (ceil_div(united.tokens, queries), 1, 1), united)
    elif _is_worth_widening(p):
        _attend_singly(_widened(p), may_split=False)  # the workspace is taken
    else:
        _attend_singly(p)


def backward_obstacle(call: AttentionCall) -> str | None:
    return "the rows are FP8" if call.kv.dtype == torch.uint8 else None


def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the whole queries, of contiguous `kv` and of the sink."""
    p, device = _describe(call, out, lse), out.device
    (tokens, heads), width = lse.shape, call.kv.shape[1]
    out_grad, lse_grad = chunked(out_grad.contiguous()), lse_grad.contiguous()
    terms, sink_parts = lse.new_empty(tokens, heads, 4), torch.empty_like(lse)
    q_grad, fixed = out.new_empty(tokens, heads, width), None
    if torch.are_deterministic_algorithms_enabled():
        fixed = FixedSums.zeros(call.kv.shape, bound_on_kv_grad(call, lse, out_grad, lse_grad))
    sums = fixed or (lse.new_zeros(call.kv.shape), None)
    saved = Terms(
        lse.numel(), heads, call.scale, p.sink, out, lse, out_grad, lse_grad, terms, sink_parts
    )
    driver.run(_TERMS, device, (ceil_div(lse.numel(), TERM_ROWS), 1, 1), saved)
    queries = _queries_to_unite(p)
    variant = _differentiator(p.q_rope is not None, queries, fixed is not None)
    for first, part in _united_chunks(p, queries) if queries > 1 else [(0, p)]:
        grid = ceil_div(part.tokens, queries) * ceil_div(heads, TILE), 1, 1
        per_token = (from_row(tensor, first) for tensor in (out_grad, terms, q_grad))
        driver.run(variant, device, grid, Backward._make((part, *per_token, *sums)))
    kv_grad = sums[0] if fixed is None else fixed.as_floats()
    in_order = kv_grad.view(-1, 4, 2, 2).transpose(1, 2).reshape(kv_grad.shape)
    return q_grad, in_order, sink_parts.sum(0)


def _describe(call: AttentionCall, out: Tensor, lse: Tensor) -> Attend:
    kv, latent, indices = call.kv, chunked(call.q_latent), dense_rows(call.indices)
    rope = None if call.q_rope is None else chunked(call.q_rope)
    table = None if call.block_table is None else dense_rows(call.block_table)
    page_stride, row_stride = strides(kv, 2)
    return Attend._make((
        latent, *strides(latent, 2),
        rope, *((0, 0) if rope is None else strides(rope, 2)),
        *latent.shape[:2],
        kv, page_stride, *((0, 0) if table is None else (row_stride, kv.shape[1].bit_length() - 1)),
        kv.shape[0],
        indices, *strides(indices, 1), indices.shape[1],
        None if call.lengths is None else call.lengths.contiguous(),
        table, *((0, 0, 0) if table is None else (*strides(table, 1), *table.shape)),
        None if call.requests is None else call.requests.contiguous(),
        call.scale * math.log2(math.e),
        None if call.sink is None else call.sink.float().contiguous(),
        out, lse,
        ceil_div(indices.shape[1], TILE), None, None,
        driver.multiprocessors(out.device),
        READ_ONCE if table is not None and len(table) == len(latent) else READ_AGAIN,
    ))  # fmt: skip


def _attend_singly(p: Attend, may_split: bool = True) -> None:
    device, blocks = p.out.device, p.tokens * ceil_div(p.heads, TILE)
    fp8, rope = p.kv.dtype == torch.uint8, p.q_rope is not None
    padded_heads = ceil_div(p.heads, 8) * 8
    splits = 1
    if may_split:
        splits = _splits(blocks, p.split_tiles, p.tokens * padded_heads, p.multiprocessors)
    tiles = ceil_div(p.split_tiles, splits)
    narrow = fp8 and padded_heads <= NARROW_HEADS and tiles >= NARROW_TILES
    attender = _narrow_attender(rope, padded_heads) if narrow else _attender(fp8, rope, 1)
    if splits == 1:
        driver.run(attender, device, (blocks, 1, 1), p)
        return
    scratch = workspace.borrow(device)
    lses = scratch.data_ptr() + p.tokens * splits * padded_heads * LATENT * 4
    p = p._replace(split_tiles=tiles, partial_out=scratch, partial_lse=lses)
    driver.run(attender, device, (blocks, splits, 1), p)
    merger = next(variant for most, variant in _MERGERS.items() if splits <= most)
    merge = Merge(scratch, lses, splits, p.heads, p.sink, p.out, p.lse)
    driver.run(merger, device, (padded_heads, p.tokens, 1), merge)


def _queries_to_unite(p: Attend) -> int:
    """United lists pay off when they still fill the GPU and neighbours mostly share a request."""
    queries = _queries_per_block(p.heads)
    prefill = 2 * p.tokens >= queries * max(p.multiprocessors, 4 * p.table_rows)
    return queries if prefill and 0 < p.slots <= UNITED_SLOTS else 1


def _united_chunks(p: Attend, queries: int) -> Iterator[tuple[int, Attend]]:
    """Yield a first token and the call for the tokens from it, with their lists united."""
    device, list_bytes = p.out.device, queries * p.slots * 8
    scratch = workspace.borrow(device)
    for first, size in chunks(p.tokens, workspace.BYTES // (list_bytes + 4) * queries, queries):
        part = p._replace(tokens=size, **{n: from_row(getattr(p, n), first) for n in _PER_TOKEN})
        groups = ceil_div(size, queries)
        lengths = scratch.data_ptr() + groups * list_bytes
        driver.run(_UNITERS[queries], device, (groups, 1, 1), Unite(part, scratch, lengths))
        united = part._replace(
            indices=scratch,
            indices_stride=list_bytes,
            slots=queries * p.slots,
            lengths=lengths,
            split_tiles=queries * p.split_tiles,
        )
        yield first, united


def _is_worth_widening(p: Attend) -> bool:
    """Whether the table's FP8 pages fit the workspace as BF16, and are each read many times."""
    rows = p.table_rows * p.table_width << p.page_shift
    return (
        p.kv.dtype == torch.uint8
        and p.heads > NARROW_HEADS
        and p.tokens >= 2 * p.multiprocessors
        and 0 < rows * (WIDE_ROW_BYTES + 4) <= workspace.BYTES
        and 16 * rows <= p.tokens * p.slots
        and p.table_rows < 1 << 16  # the grid's limit
    )


def _widened(p: Attend) -> Attend:
    pages, page_bytes = p.table_rows * p.table_width, WIDE_ROW_BYTES << p.page_shift
    scratch = workspace.borrow(p.out.device)
    table = scratch.data_ptr() + pages * page_bytes
    grid = ceil_div(p.table_width << p.page_shift, WIDENED_ROWS), p.table_rows, 1
    driver.run(_WIDENER, p.out.device, grid, Widen(p, scratch, table))
    return p._replace(
        kv=scratch.view(torch.bfloat16),
        page_stride=page_bytes,
        row_stride=WIDE_ROW_BYTES,
        pages=pages,
        block_table=table,
        table_stride=4 * p.table_width,
    )


def _queries_per_block(heads: int) -> int:
    return TILE // next((size for size in HEAD_CLASSES if heads <= size), TILE)


@functools.cache
def _attender(fp8: bool, rope: bool, queries: int) -> Variant:
    return Variant.of("attention.sm90.attend", fp8=fp8, rope=rope, queries=queries)


@functools.cache
def _narrow_attender(rope: bool, heads: int) -> Variant:
    return Variant.of("attention.sm90.narrow", rope=rope, heads=heads)


@functools.cache
def _differentiator(rope: bool, queries: int, fixed: bool) -> Variant:
    return Variant.of("attention.sm90.backward", rope=rope, queries=queries, fixed=fixed)


@functools.lru_cache(maxsize=4096)
def _splits(blocks: int, tiles: int, partial_rows: int, multiprocessors: int) -> int:
    """The number of key splits with the least estimated time, in units of one tile's time."""
    start_up, merging, rows_per_unit = 3.0, 1.5, 2500

    def time(splits: int) -> float:
        waves = ceil_div(blocks * splits, multiprocessors)
        merge = merging + splits * partial_rows / rows_per_unit if splits > 1 else 0
        return waves * (ceil_div(tiles, splits) + start_up) + merge

    fitting = workspace.BYTES // (partial_rows * (LATENT + 1) * 4)
    return min(range(1, max(min(fitting, tiles, max(_MERGERS)), 1) + 1), key=time)

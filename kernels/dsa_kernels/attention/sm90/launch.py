"""Choose sparse attention's Hopper kernels by shape and launch them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_kernels.attention.bound import bound_on_kv_grad
from dsa_kernels.attention.call import FP8_ROW_BYTES, AttentionCall
from dsa_kernels.attention.sm90 import splitting
from dsa_kernels.attention.sm90.describe import cache_obstacle, describe, is_planar
from dsa_kernels.attention.sm90.parameters import (
    LATENT,
    ROPE,
    TERM_ROWS,
    TILE,
    UNITED_SLOTS,
    WIDENED_ROWS,
    Attend,
    Backward,
    Cache,
    Merge,
    Terms,
    Unite,
    Widen,
)
from dsa_kernels.runtime import driver, workspace
from dsa_kernels.runtime.compile_cache import Variant
from dsa_kernels.runtime.layout import ceil_div, chunked, chunks, from_row
from dsa_kernels.sm90.sums import FixedSums

HEAD_CLASSES = (8, 16, 32, 64)
NARROW_HEADS = 16
NARROW_TILES = 12  # with fewer, its slower start costs more than it saves
MAX_WINDOW = 1 << 16  # eight united windows must fit the workspace many times

_PER_TOKEN = (
    "q_latent", "q_rope", "indices", "lengths", "requests", "window_ends", "out", "lse"
)  # fmt: skip
_MERGERS = {n: Variant.of("attention.sm90.merge", splits=n) for n in (4, 8, splitting.MOST_SPLITS)}
_WIDENERS = {planar: Variant.of("attention.sm90.widen", planar=planar) for planar in (False, True)}
_TERMS = Variant.of("attention.sm90.terms")


class Format(NamedTuple):
    """What the kernels must know of the rows. FP8 rows with `window` are planar."""

    fp8: bool
    rope: bool
    window: bool


def variants(heads: int, rows: Format) -> list[Variant]:
    found = [_attender(rows, 1), *_MERGERS.values()]
    if (queries := _queries_per_block(heads)) > 1:
        found += [_uniter(queries, rows.window), _attender(rows, queries)]
    if rows.fp8 and heads > NARROW_HEADS:
        found += [_WIDENERS[rows.window], _attender(rows._replace(fp8=False), 1)]
    elif rows.fp8 and not rows.window:
        found.append(_narrow_attender(rows.rope, ceil_div(heads, 8) * 8))
    return found


def backward_variants() -> list[Variant]:
    options = itertools.product((False, True), map(_queries_per_block, HEAD_CLASSES), (False, True))
    return [_TERMS, *itertools.starmap(_differentiator, options)]


def obstacle(call: AttentionCall) -> str | None:
    q, kv = call.q_latent, call.kv
    if q.dtype != torch.bfloat16 or kv.dtype not in (torch.bfloat16, torch.uint8):
        return f"the queries are {q.dtype} and the cache {kv.dtype}, not BF16 or FP8 pages"
    if not call.scale > 0:
        return f"the scale, {call.scale}, is not positive"
    if (window := call.window) is not None:
        if call.q_rope is not None or kv.shape[2] == FP8_ROW_BYTES:
            return "a window needs BF16 rows of 512 channels, or planar pages"
        if window.size > MAX_WINDOW:
            return f"the window has {window.size} positions, above {MAX_WINDOW}"
        if found := cache_obstacle(window.pages, True):
            return f"in the window, {found}"
    return cache_obstacle(kv, call.block_table is not None)


def attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    p = describe(call, out, lse)
    windowed = call.window is not None or is_planar(call.kv)
    rows = Format(call.kv.dtype == torch.uint8, call.q_rope is not None, windowed)
    if (queries := _queries_to_unite(p)) > 1:
        for _, united in _united_chunks(p, queries, windowed):
            grid = ceil_div(united.tokens, queries), 1, 1
            driver.run(_attender(rows, queries), out.device, grid, united)
    elif rows.fp8 and _is_worth_widening(p, rows):
        # The workspace is taken, so the keys cannot be split.
        _attend_singly(_widened(p, rows), rows._replace(fp8=False), splits=1)
    else:
        for first, size, splits in splitting.plan(
            p.tokens, p.heads, p.split_tiles, p.multiprocessors
        ):
            _attend_singly(_some_tokens(p, first, size), rows, splits)


def backward_obstacle(call: AttentionCall) -> str | None:
    return "the rows are FP8" if call.kv.dtype == torch.uint8 else None


def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the whole queries, of contiguous `kv` and of the sink."""
    p, device = describe(call, out, lse), out.device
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
    for first, part in _united_chunks(p, queries, False) if queries > 1 else [(0, p)]:
        grid = ceil_div(part.tokens, queries) * ceil_div(heads, TILE), 1, 1
        per_token = (from_row(tensor, first) for tensor in (out_grad, terms, q_grad))
        driver.run(variant, device, grid, Backward._make((part, *per_token, *sums)))
    kv_grad = sums[0] if fixed is None else fixed.as_floats()
    in_order = kv_grad.view(-1, 4, 2, 2).transpose(1, 2).reshape(kv_grad.shape)
    return q_grad, in_order, sink_parts.sum(0)


def _some_tokens(p: Attend, first: int, count: int) -> Attend:
    if count == p.tokens:
        return p
    moved: dict[str, Any] = {name: from_row(getattr(p, name), first) for name in _PER_TOKEN}
    return p._replace(tokens=count, **moved)


def _attend_singly(p: Attend, rows: Format, splits: int) -> None:
    device, blocks = p.out.device, p.tokens * ceil_div(p.heads, TILE)
    padded_heads = ceil_div(p.heads, 8) * 8
    tiles = ceil_div(p.split_tiles, splits)
    narrow = rows.fp8 and not rows.window and p.heads <= NARROW_HEADS and tiles >= NARROW_TILES
    attender = _narrow_attender(rows.rope, padded_heads) if narrow else _attender(rows, 1)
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
    prefill = 2 * p.tokens >= queries * max(p.multiprocessors, 4 * p.cache.table_rows)
    return queries if prefill and p.slots <= UNITED_SLOTS else 1


def _united_chunks(p: Attend, queries: int, window: bool) -> Iterator[tuple[int, Attend]]:
    """Yield a first token and the call for the tokens from it, with their lists united."""
    device, slots = p.out.device, queries * (p.slots + p.window_size)
    list_bytes, uniter = slots * 8, _uniter(queries, window)
    scratch = workspace.borrow(device)
    for first, size in chunks(p.tokens, workspace.BYTES // (list_bytes + 4) * queries, queries):
        part = _some_tokens(p, first, size)
        groups = ceil_div(size, queries)
        lengths = scratch.data_ptr() + groups * list_bytes
        driver.run(uniter, device, (groups, 1, 1), Unite(part, scratch, lengths))
        united = part._replace(
            indices=scratch,
            indices_stride=list_bytes,
            slots=slots,
            lengths=lengths,
            split_tiles=queries * p.split_tiles,
        )
        yield first, united


def _caches_in_use(p: Attend) -> dict[str, Cache]:
    used = {"cache": p.slots, "window": p.window_size}
    return {name: getattr(p, name) for name, slots in used.items() if slots > 0}


def _widened_row_bytes(rows: Format) -> int:
    return 2 * (LATENT if rows.window else LATENT + ROPE)


def _is_worth_widening(p: Attend, rows: Format) -> bool:
    """Whether the tables' FP8 pages fit the workspace as BF16, and are each read many times."""
    if p.heads <= NARROW_HEADS or p.tokens < 2 * p.multiprocessors:
        return False
    caches = _caches_in_use(p).values()
    count = sum(cache.table_rows * cache.table_width << cache.page_shift for cache in caches)
    return (
        0 < count * (_widened_row_bytes(rows) + 4) <= workspace.BYTES
        and 16 * count <= p.tokens * (p.slots + p.window_size)
        and all(cache.table_rows < 1 << 16 for cache in caches)  # the grid's limit
    )


def _widened(p: Attend, rows: Format) -> Attend:
    """Rows fill the workspace from its start, and their tables from its end."""
    scratch, row_bytes = workspace.borrow(p.out.device), _widened_row_bytes(rows)
    for name, cache in _caches_in_use(p).items():
        pages, page_bytes = cache.table_rows * cache.table_width, row_bytes << cache.page_shift
        wide, scratch, table = scratch.tensor_split([pages * page_bytes, -4 * pages])
        grid = ceil_div(cache.table_width << cache.page_shift, WIDENED_ROWS), cache.table_rows, 1
        driver.run(_WIDENERS[rows.window], p.out.device, grid, Widen(cache, wide, table))
        layout = {"page_stride": page_bytes, "row_stride": row_bytes, "pages": pages}
        widened = cache._replace(rows=wide, table=table, table_stride=4 * cache.table_width)
        p = p._replace(**{name: widened._replace(**layout)})
    return p


def _queries_per_block(heads: int) -> int:
    return TILE // next((size for size in HEAD_CLASSES if heads <= size), TILE)


@functools.cache
def _attender(rows: Format, queries: int) -> Variant:
    return Variant.of("attention.sm90.attend", **rows._asdict(), queries=queries)


@functools.cache
def _uniter(queries: int, window: bool) -> Variant:
    return Variant.of("attention.sm90.unite", window=window, queries=queries)


@functools.cache
def _narrow_attender(rope: bool, heads: int) -> Variant:
    return Variant.of("attention.sm90.narrow", rope=rope, heads=heads)


@functools.cache
def _differentiator(rope: bool, queries: int, fixed: bool) -> Variant:
    return Variant.of("attention.sm90.backward", rope=rope, queries=queries, fixed=fixed)

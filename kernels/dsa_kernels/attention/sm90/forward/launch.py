"""Choose the forward pass's kernels by shape and launch them."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90 import grouping
from dsa_kernels.attention.sm90.describe import can_read, describe
from dsa_kernels.attention.sm90.forward import split_kv
from dsa_kernels.attention.sm90.parameters import (
    BLOCK_UNION_ROWS,
    CHANNEL_SLICE,
    DEQUANTISED_ROWS,
    HEAD_GROUP,
    SCORE_BYTES,
    TILE,
    Attend,
    Combine,
    Dequantise,
    Redo,
)
from dsa_kernels.formats import FP8_LATENT_BYTES, LATENT_DIM, ROPE_DIM, is_planar
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div
from dsa_kernels.verdict import Unsupported, Verdict

SWAP_AB_HEADS = 16
SWAP_AB_COLUMNS = 32  # the most that its registers hold
# The most tiles in a block for which latency counts: by whether rows are planar, and the heads.
FEW_HEADS_TILES = {(False, 8): 1, (False, 16): 1, (True, 8): 5, (True, 16): 2}
SPECULATION_TILES = 12  # for each multiprocessor; with fewer, latency counts and not the rows
SPLIT_CHANNEL_WAVES = 3
SPLIT_CHANNEL_TILES = range(8, 129)  # fewer are quick anyway, and more take too much memory
MAX_WINDOW = 1 << 16  # the union of eight windows must fit the workspace many times

_COMBINE = {
    n: Variant.of("attention.sm90.forward.combine", splits=n) for n in (4, 8, split_kv.MOST_SPLITS)
}
_SPLIT_CHANNELS = {
    fp8: Variant.of("attention.sm90.forward.split_channels", fp8=fp8) for fp8 in (False, True)
}
_DEQUANTISE = {
    planar: Variant.of("attention.sm90.forward.dequantise", planar=planar)
    for planar in (False, True)
}


class Format(NamedTuple):
    """What the kernels must know of the rows. FP8 rows with `window` are planar."""

    fp8: bool
    rope: bool
    window: bool


def variants(heads: int, rows: Format) -> list[Variant]:
    found = [_attend_variant(rows, 1), *_COMBINE.values()]
    if (queries := grouping.queries_per_block(heads)) > 1:
        found += [grouping.union_variant(queries, rows.window), _attend_variant(rows, queries)]
        found.append(_redo_variant(rows))
    if rows.fp8 and heads > SWAP_AB_HEADS:
        found += [_DEQUANTISE[rows.window], _attend_variant(rows._replace(fp8=False), 1)]
    elif _can_swap(rows, heads):
        padded = ceil_div(heads, 8) * 8
        found.append(_few_heads_variant(rows, padded))
        if not rows.window:
            kinds = itertools.product({1, 2, SWAP_AB_COLUMNS // padded}, (1, 2))
            found += [_swap_ab_variant(rows.rope, padded, *kind) for kind in kinds]
    if not rows.window:
        found += [_attend_variant(rows, 1, scores=True), _SPLIT_CHANNELS[rows.fp8]]
    return found


def can_implement(call: AttentionCall) -> Verdict:
    q, kv = call.q_latent, call.kv
    if q.dtype != torch.bfloat16 or kv.dtype not in (torch.bfloat16, torch.uint8):
        return Unsupported(
            f"the queries are {q.dtype} and the cache {kv.dtype}, not BF16 or FP8 pages"
        )
    if not call.scale > 0:
        return Unsupported(f"the scale, {call.scale}, is not positive")
    if (window := call.window) is not None:
        if call.q_rope is not None or kv.shape[2] == FP8_LATENT_BYTES:
            return Unsupported("a window needs BF16 rows of 512 channels, or planar pages")
        if window.size > MAX_WINDOW:
            return Unsupported(f"the window has {window.size} positions, above {MAX_WINDOW}")
        if (verdict := can_read(window.pages, True)) is not True:
            return Unsupported(f"in the window, {verdict.reason}")
    return can_read(kv, call.block_table is not None)


def attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    _combine(attend_before_combine(call, out, lse))


def attend_before_combine(call: AttentionCall, out: Tensor, lse: Tensor) -> Combine | None:
    """If one launch splits every query's keys, return its partials instead of filling `out`."""
    p = describe(call, out, lse)
    windowed = call.window is not None or is_planar(call.kv)
    rows = Format(call.kv.dtype == torch.uint8, call.q_rope is not None, windowed)
    if not call.batch_invariant and (speculation := _speculation(p, rows)):
        return _launch(*speculation)
    if not call.batch_invariant and (queries := grouping.queries_per_union(p)) > 1:
        for _, grouped in grouping.in_groups(p, queries, windowed, p.tokens):
            grid = ceil_div(grouped.tokens, queries), 1, 1
            driver.run(_attend_variant(rows, queries), out.device, grid, grouped)
        groups = ceil_div(p.tokens, queries)
        driver.run(_redo_variant(rows), out.device, (groups, 1, 1), Redo(p, queries))
    elif rows.fp8 and _is_worth_dequantising(p, rows):
        # The workspace is taken, so the keys cannot be split.
        _attend_singly(_dequantised(p, rows), rows._replace(fp8=False), splits=1)
    elif call.batch_invariant:
        _attend_invariantly(p, rows)
    else:
        for first, size, splits in split_kv.plan(
            p.tokens, p.heads, p.split_tiles, p.multiprocessors
        ):
            partials = _attend_singly(grouping.some_tokens(p, first, size), rows, splits)
            if size == p.tokens:
                return partials
            _combine(partials)
    return None


def _can_swap(rows: Format, heads: int) -> bool:
    return rows.fp8 and heads <= SWAP_AB_HEADS


def _attend_singly(p: Attend, rows: Format, splits: int) -> Combine | None:
    variant = _attend_variant(rows, 1)
    if _can_swap(rows, p.heads):
        heads = ceil_div(p.heads, 8) * 8
        if ceil_div(p.split_tiles, splits) <= FEW_HEADS_TILES[rows.window, heads]:
            variant = _few_heads_variant(rows, heads)
        elif not rows.window:
            return _launch(*_swap_ab(p, rows, 1, p.tokens, splits))
    return _launch(p, variant, p.tokens * ceil_div(p.heads, TILE), splits)


def _speculation(p: Attend, rows: Format) -> tuple[Attend, Variant, int, int] | None:
    """The launch in which a request's tokens share rows, if that pays."""
    cache, heads, each = p.cache, ceil_div(p.heads, 8) * 8, p.tokens_per_request
    if each == 1 or rows.window or not _can_swap(rows, heads):
        return None
    if p.tokens * p.split_tiles < SPECULATION_TILES * p.multiprocessors:
        return None
    if max(cache.pages, cache.table_width) << cache.page_shift >= BLOCK_UNION_ROWS:
        return None
    queries = 2 if each == 2 else SWAP_AB_COLUMNS // heads
    if each == queries + 1:  # the last token's block would cost more than the others save
        return None
    blocks = p.tokens // each * ceil_div(each, queries) + ceil_div(p.tokens % each, queries)
    splits = split_kv.splits_of_unions(blocks, queries, heads, p.split_tiles, p.multiprocessors)
    if splits is None:
        return None
    return _swap_ab(p, rows, queries, blocks, splits)


def _swap_ab(
    p: Attend, rows: Format, queries: int, blocks: int, splits: int
) -> tuple[Attend, Variant, int, int]:
    """Two splits are a cluster, which combines them itself."""
    cluster = 2 if splits == 2 else 1
    variant = _swap_ab_variant(rows.rope, ceil_div(p.heads, 8) * 8, queries, cluster)
    p = p._replace(split_tiles=ceil_div(p.split_tiles, cluster))
    return p, variant, blocks * cluster, splits // cluster


def _attend_invariantly(p: Attend, rows: Format) -> None:
    """Only `attend` without split-KV, or what has its bits."""
    blocks = p.tokens * ceil_div(p.heads, TILE)
    grid = LATENT_DIM // CHANNEL_SLICE, ceil_div(p.heads, HEAD_GROUP), p.tokens
    is_small = math.prod(grid) <= SPLIT_CHANNEL_WAVES * p.multiprocessors
    if rows.window or not is_small or p.split_tiles not in SPLIT_CHANNEL_TILES:
        _launch(p, _attend_variant(rows, 1), blocks, 1)
        return
    splits = min(p.multiprocessors // blocks, p.split_tiles, split_kv.MOST_SPLITS)
    tiles = ceil_div(p.split_tiles, splits) * splits
    size = blocks * (TILE // HEAD_GROUP) * tiles * SCORE_BYTES
    p = p._replace(scores=workspace.allocate((size,), torch.uint8, p.out.device))
    _launch(p, _attend_variant(rows, 1, scores=True), blocks, splits)  # for its scores alone
    driver.run(_SPLIT_CHANNELS[rows.fp8], p.out.device, grid, p._replace(split_tiles=tiles))


def _launch(p: Attend, variant: Variant, blocks: int, splits: int) -> Combine | None:
    device = p.out.device
    if splits == 1:
        driver.run(variant, device, (blocks, 1, 1), p)
        return None
    scratch, tiles = workspace.borrow(device), ceil_div(p.split_tiles, splits)
    lses = scratch.data_ptr() + p.tokens * splits * ceil_div(p.heads, 8) * 8 * LATENT_DIM * 4
    p = p._replace(split_tiles=tiles, partial_out=scratch, partial_lse=lses)
    driver.run(variant, device, (blocks, splits, 1), p)
    return Combine(scratch, lses, splits, p.heads, p.sink, p.out, p.lse)


def _combine(p: Combine | None) -> None:
    if p is not None:
        variant = next(variant for most, variant in _COMBINE.items() if p.splits <= most)
        driver.run(variant, p.out.device, (ceil_div(p.heads, 8) * 8, len(p.out), 1), p)


def _caches_in_use(p: Attend) -> dict[str, Any]:
    used = {"cache": p.slots, "window": p.window_size}
    return {name: getattr(p, name) for name, slots in used.items() if slots > 0}


def _bf16_row_bytes(rows: Format) -> int:
    return 2 * (LATENT_DIM if rows.window else LATENT_DIM + ROPE_DIM)


def _is_worth_dequantising(p: Attend, rows: Format) -> bool:
    """Whether the tables' FP8 pages fit the workspace as BF16, and are each read many times."""
    if p.heads <= SWAP_AB_HEADS or p.tokens < 2 * p.multiprocessors:
        return False
    caches = _caches_in_use(p).values()
    count = sum(cache.table_rows * cache.table_width << cache.page_shift for cache in caches)
    return (
        0 < count * (_bf16_row_bytes(rows) + 4) <= workspace.BYTES
        and 16 * count <= p.tokens * (p.slots + p.window_size)
        and all(cache.table_rows < 1 << 16 for cache in caches)  # the grid's limit
    )


def _dequantised(p: Attend, rows: Format) -> Attend:
    """Rows fill the workspace from its start, and their tables from its end."""
    scratch, row_bytes = workspace.borrow(p.out.device), _bf16_row_bytes(rows)
    for name, cache in _caches_in_use(p).items():
        pages, page_bytes = cache.table_rows * cache.table_width, row_bytes << cache.page_shift
        bf16, scratch, table = scratch.tensor_split([pages * page_bytes, -4 * pages])
        blocks = ceil_div(cache.table_width << cache.page_shift, DEQUANTISED_ROWS)
        grid = blocks, cache.table_rows, 1
        driver.run(_DEQUANTISE[rows.window], p.out.device, grid, Dequantise(cache, bf16, table))
        layout = {"page_stride": page_bytes, "row_stride": row_bytes, "pages": pages}
        dequantised = cache._replace(rows=bf16, table=table, table_stride=4 * cache.table_width)
        p = p._replace(**{name: dequantised._replace(**layout)})
    return p


@functools.cache
def _attend_variant(rows: Format, queries: int, scores: bool = False) -> Variant:
    options = {"queries": queries, "scores": scores}
    return Variant.of("attention.sm90.forward.attend", **rows._asdict(), **options)


@functools.cache
def _redo_variant(rows: Format) -> Variant:
    return Variant.of("attention.sm90.forward.redo", **rows._asdict())


@functools.cache
def _few_heads_variant(rows: Format, heads: int) -> Variant:
    options = {"rope": rows.rope, "planar": rows.window, "heads": heads}
    return Variant.of("attention.sm90.forward.few_heads", **options)


@functools.cache
def _swap_ab_variant(rope: bool, heads: int, queries: int, cluster: int) -> Variant:
    options = {"heads": heads, "queries": queries, "cluster": cluster}
    return Variant.of("attention.sm90.forward.swap_ab", rope=rope, **options)

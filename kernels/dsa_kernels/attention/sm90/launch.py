"""Choose sparse attention's Hopper kernels by shape and launch them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.sm90 import gradients, grouping, splitting
from dsa_kernels.attention.sm90.describe import can_read, describe
from dsa_kernels.attention.sm90.parameters import TILE, WIDENED_ROWS, Attend, Cache, Merge, Widen
from dsa_kernels.formats import FP8_LATENT_BYTES, LATENT_DIM, ROPE_DIM, is_planar
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div
from dsa_kernels.verdict import Unsupported, Verdict

NARROW_HEADS = 16
NARROW_TILES = 12  # with fewer, its slower start costs more than it saves
MAX_WINDOW = 1 << 16  # eight united windows must fit the workspace many times

_MERGERS = {n: Variant.of("attention.sm90.merge", splits=n) for n in (4, 8, splitting.MOST_SPLITS)}
_WIDENERS = {planar: Variant.of("attention.sm90.widen", planar=planar) for planar in (False, True)}


class Format(NamedTuple):
    """What the kernels must know of the rows. FP8 rows with `window` are planar."""

    fp8: bool
    rope: bool
    window: bool


def variants(heads: int, rows: Format) -> list[Variant]:
    found = [_attender(rows, 1), *_MERGERS.values()]
    if (queries := grouping.queries_per_block(heads)) > 1:
        found += [grouping.uniter(queries, rows.window), _attender(rows, queries)]
    if rows.fp8 and heads > NARROW_HEADS:
        found += [_WIDENERS[rows.window], _attender(rows._replace(fp8=False), 1)]
    elif rows.fp8 and not rows.window:
        found.append(_narrow_attender(rows.rope, ceil_div(heads, 8) * 8))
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
    p = describe(call, out, lse)
    windowed = call.window is not None or is_planar(call.kv)
    rows = Format(call.kv.dtype == torch.uint8, call.q_rope is not None, windowed)
    if (queries := grouping.queries_to_unite(p)) > 1:
        for _, united in grouping.in_groups(p, queries, windowed, p.tokens):
            grid = ceil_div(united.tokens, queries), 1, 1
            driver.run(_attender(rows, queries), out.device, grid, united)
    elif rows.fp8 and _is_worth_widening(p, rows):
        # The workspace is taken, so the keys cannot be split.
        _attend_singly(_widened(p, rows), rows._replace(fp8=False), splits=1)
    else:
        for first, size, splits in splitting.plan(
            p.tokens, p.heads, p.split_tiles, p.multiprocessors
        ):
            _attend_singly(grouping.some_tokens(p, first, size), rows, splits)


def can_implement_backward(call: AttentionCall) -> Verdict:
    return call.kv.dtype != torch.uint8 or Unsupported("the rows are FP8")


backward = gradients.backward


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
    lses = scratch.data_ptr() + p.tokens * splits * padded_heads * LATENT_DIM * 4
    p = p._replace(split_tiles=tiles, partial_out=scratch, partial_lse=lses)
    driver.run(attender, device, (blocks, splits, 1), p)
    merger = next(variant for most, variant in _MERGERS.items() if splits <= most)
    merge = Merge(scratch, lses, splits, p.heads, p.sink, p.out, p.lse)
    driver.run(merger, device, (padded_heads, p.tokens, 1), merge)


def _caches_in_use(p: Attend) -> dict[str, Cache]:
    used = {"cache": p.slots, "window": p.window_size}
    return {name: getattr(p, name) for name, slots in used.items() if slots > 0}


def _widened_row_bytes(rows: Format) -> int:
    return 2 * (LATENT_DIM if rows.window else LATENT_DIM + ROPE_DIM)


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


@functools.cache
def _attender(rows: Format, queries: int) -> Variant:
    return Variant.of("attention.sm90.attend", **rows._asdict(), queries=queries)


@functools.cache
def _narrow_attender(rope: bool, heads: int) -> Variant:
    return Variant.of("attention.sm90.narrow", rope=rope, heads=heads)

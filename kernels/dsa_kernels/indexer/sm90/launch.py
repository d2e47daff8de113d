"""Choose the indexer's Hopper kernels by shape and launch them, a chunk of rows at a time."""

import functools

import torch
from torch import Tensor

from dsa_kernels.indexer.call import IndexerCall, Selection
from dsa_kernels.indexer.sm90.parameters import (
    DEPTH,
    MAX_K,
    PER_THREAD,
    SPAN,
    WIDTH_STEP,
    Rows,
    Score,
    Select,
    Stage,
    Summarise,
)
from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import (
    ceil_div,
    chunked,
    chunks,
    contiguous,
    dense_rows,
    from_row,
    is_chunked,
    strides,
)
from dsa_kernels.sm90.policies import READ_AGAIN, READ_ONCE
from dsa_kernels.sm90.strided import ByHead, ByRow, from_token
from dsa_kernels.verdict import Unsupported, Verdict

HEAD_CLASSES = (8, 16, 32, 64)
MAX_KEYS = 4 << 20  # keeps the schedule's arithmetic within 32 bits
SMALLEST_PAGE = 16

_ELEMENTS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_STAGERS = {d: Variant.of("indexer.sm90.stage", element=name) for d, name in _ELEMENTS.items()}
_SELECTORS = {n: Variant.of("indexer.sm90.select", threads=n) for n in (256, 512)}
_CLUSTERS = {n: Variant.of("indexer.sm90.cluster_select", blocks=n) for n in (8, 4)}
_SUMMARISER = Variant.of("indexer.sm90.summarise")


def top_k_variants() -> list[Variant]:
    return [*_STAGERS.values(), *_SELECTORS.values(), *_CLUSTERS.values()]


def variants(heads: int, fp8: bool) -> list[Variant]:
    if heads > HEAD_CLASSES[-1]:
        return []
    scorers = [_scorer(heads, fp8, tokens)[0] for tokens in (1, 2, 4, None)]
    return [*scorers, *_SELECTORS.values(), *_CLUSTERS.values(), _SUMMARISER]


def can_implement_top_k(scores: Tensor, k: int) -> Verdict:
    if scores.dtype not in _ELEMENTS:
        return Unsupported(f"the scores are {scores.dtype}, not FP32, BF16 or FP16")
    return _can_select(scores.shape[1], k)


def can_implement(call: IndexerCall, k: int) -> Verdict:
    q, keys = call.q, call.keys
    if call.q_block_scales is not None:
        return Unsupported("the Hopper kernels do not take MXFP8")
    if q.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
        return Unsupported(f"the queries are {q.dtype}, not BF16 or E4M3")
    if q.element_size() != keys.element_size() or keys.dtype == torch.float16:
        return Unsupported(f"the queries are {q.dtype} and the keys {keys.dtype}")
    if q.shape[2] != DEPTH or q.shape[1] > HEAD_CLASSES[-1]:
        return Unsupported(
            f"{q.shape[1]} heads of {q.shape[2]}; at most {HEAD_CLASSES[-1]} of {DEPTH} fit"
        )
    if call.weights.dtype != torch.float32:
        return Unsupported(f"the weights are {call.weights.dtype}, not FP32")
    if call.key_scales is not None and q.dtype == torch.bfloat16:
        return Unsupported("BF16 keys come with scales")
    if call.block_table is not None:
        page = keys.shape[1]
        if page < SMALLEST_PAGE or page & (page - 1):
            return Unsupported(f"the page size, {page}, is not a power of two from {SMALLEST_PAGE}")
        if keys.stride()[1:] != (keys.shape[2], 1) or not is_chunked(keys[:, 0]):
            return Unsupported("the pages are not dense and aligned to 16 bytes")
    return _can_select(call.max_keys, k)


def _can_select(keys: int, k: int) -> Verdict:
    if k > MAX_K:
        return Unsupported(f"k is {k}, above {MAX_K}")
    if keys > MAX_KEYS:
        return Unsupported(f"a row may see {keys} keys, above {MAX_KEYS}")
    return True


def top_k(scores: Tensor, lengths: Tensor, out: Tensor) -> None:
    device, (count, keys) = scores.device, scores.shape
    width, pitch = _pyramid(keys)
    pyramids, lengths = ByRow(workspace.borrow(device), pitch), lengths.contiguous()
    for first, size in chunks(count, workspace.BYTES // pitch, 1):
        rows = Rows(None, from_row(lengths, first), None, 1, keys, keys, pyramids, width)
        stage = Stage(rows, from_token(ByRow.of(scores), first), strides(scores, 2)[1])
        driver.run(_STAGERS[scores.dtype], device, (size, width // 2048, 1), stage)
        _select_rows(rows, first, size, Selection(out))


def select(call: IndexerCall, out: Selection) -> None:
    q, weights, device = ByHead.of(call.q), ByRow.of(dense_rows(call.weights)), call.q.device
    starts, ends, requests, scales = (
        contiguous(tensor) for tensor in (call.starts, call.ends, call.requests, call.key_scales)
    )
    (count, heads, _), fp8 = call.q.shape, call.q.dtype == torch.float8_e4m3fn
    source: tuple[Tensor | int | None, ...]
    if call.block_table is None:
        keys, table_rows, existing = chunked(call.keys.contiguous()), 1, len(call.keys)
        source = keys, scales, 0, 0, 1, None, 0
    else:
        keys, table = call.keys, dense_rows(call.block_table)
        pages, page, _ = keys.shape
        table_rows, existing = table.shape[0], table.shape[1] * page
        planar_scales = keys.data_ptr() + page * DEPTH if fp8 else None
        shift = page.bit_length() - 1
        source = keys, planar_scales, *strides(keys, 1), shift, pages, table, *strides(table, 1)

    scorer, tile_rows, most_tiles = _scorer(heads, fp8, call.tokens_per_request)
    width, pitch = _pyramid(call.max_keys + (0 if starts is None else SPAN - 1))
    # Decode reads each key once, and its scores should stay in L2 for the selector.
    policy = READ_ONCE if call.tokens_per_request == tile_rows else READ_AGAIN
    fitting = workspace.BYTES // pitch
    tile_rows = min(tile_rows, fitting)
    pyramids, grid = ByRow(workspace.borrow(device), pitch), (driver.multiprocessors(device), 1, 1)
    for first, size in chunks(count, min(fitting, most_tiles * tile_rows), tile_rows):
        bounds = (from_row(tensor, first) for tensor in (starts, ends, requests))
        rows = Rows._make((*bounds, table_rows, existing, call.max_keys, pyramids, width))
        queries = from_token(q, first), heads, from_token(weights, first)
        score = Score._make((rows, size, tile_rows, *queries, *source, policy))
        driver.run(scorer, device, grid, score)
        _select_rows(rows, first, size, out)


@functools.cache
def _scorer(heads: int, fp8: bool, tokens_per_request: int | None) -> tuple[Variant, int, int]:
    """The variant, the rows in its tiles, and how many tiles one launch can take."""
    padded = next(size for size in HEAD_CLASSES if heads <= size)
    if tokens_per_request is not None and tokens_per_request <= 4:
        queries, warpgroups = 1 << (tokens_per_request - 1).bit_length(), 1
    else:
        queries, warpgroups = 8 if fp8 and padded == 8 else 4, 2 if padded == 64 else 3
    if queries < 8:
        padded = max(padded, 16)
    variant = Variant.of(
        "indexer.sm90.score", fp8=fp8, heads=padded, queries=queries, warpgroups=warpgroups
    )
    most_rows = queries * warpgroups
    return variant, min(tokens_per_request or most_rows, most_rows), 128 * (warpgroups + 1)


def _pyramid(columns: int) -> tuple[int, int]:
    """The width of a row's pyramid, and its size in bytes."""
    width = max(ceil_div(columns, WIDTH_STEP), 1) * WIDTH_STEP
    return width, width * 37 // 32 * 4  # 37/32 covers 1 + 1/8 + 1/64 + 1/512


def _select_rows(rows: Rows, first: int, size: int, out: Selection) -> None:
    indices, grid = out.indices, (size, 1, 1)
    device = indices.device
    select = Select(rows, indices.shape[1], from_token(ByRow.of(indices), first))
    blocks = next((n for n in _CLUSTERS if n * size <= driver.multiprocessors(device)), None)
    if blocks and rows.width > 512 * PER_THREAD:
        driver.run(_CLUSTERS[blocks], device, (blocks * size, 1, 1), select)
    else:
        driver.run(_SELECTORS[256 if rows.width <= 256 * PER_THREAD else 512], device, grid, select)
    if any(tensor is not None for tensor in out[1:]):
        statistics = (from_row(tensor, first) for tensor in out[1:])
        driver.run(_SUMMARISER, device, grid, Summarise._make((*select, *statistics)))

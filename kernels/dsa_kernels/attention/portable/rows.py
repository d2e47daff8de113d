"""Finding and loading the rows of queries and of every cache format.

A tile is a tuple of BF16 panels `[rows, 64]`: eight of latent channels, then RoPE's if it has its
own. At that width a panel has one scale and one type in every format, and eight threads copy a
row's 128 bytes, so a thread keeps two addresses where a 512-wide load would give it 16.

Strides of rows arrive in units of 16 bytes, which tells the compiler their alignment.
"""

import triton
import triton.language as tl

from dsa_kernels import formats
from dsa_kernels.portable import fp8
from dsa_kernels.portable.rows import pointer_to

LATENT = tl.constexpr(formats.LATENT_DIM)
PANEL = tl.constexpr(64)
LATENT_PANELS = tl.constexpr(formats.LATENT_DIM // PANEL.value)

_FP8 = tl.constexpr(formats.FP8_LATENT_BYTES)
_FP8_SCALES = tl.constexpr(formats.LATENT_DIM // formats.GROUP_SIZE)
_PLANAR = tl.constexpr(formats.PLANAR_LATENT_BYTES)
_PLANAR_VALUE_BYTES = tl.constexpr(formats.PLANAR_VALUE_BYTES)


@triton.jit
def list_length(lengths: tl.tensor, token: tl.tensor, slots: tl.tensor) -> tl.tensor:
    if lengths is not None:
        slots = tl.minimum(tl.maximum(tl.load(lengths + token), 0), slots)
    return slots


@triton.jit
def read_list(
    entries: tl.tensor, length: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    slot = tile * ROWS + tl.arange(0, ROWS)
    return tl.load(entries + slot, slot < length, -1)


@triton.jit
def locate_contiguous(
    positions: tl.tensor, kv: tl.tensor, count: tl.tensor, stride: tl.tensor
) -> tl.tuple:
    """What `locate_paged` gives, for rows that are never planar."""
    row = pointer_to(kv, tl.uint8) + positions.to(tl.int64) * stride * 16
    return row, row, (positions >= 0) & (positions < count)


@triton.jit
def locate_paged(
    positions: tl.tensor,
    request: tl.tensor,
    cache: tl.tuple,
    page_size: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Each row's first byte, that of its scales in a planar page, and whether it exists."""
    pages, page_count, page_stride, row_stride, table, table_rows, table_width, table_stride = cache
    unsigned, divisor = positions.to(tl.uint32), tl.cast(page_size, tl.uint32)  # to allow shifts
    column, slot = (unsigned // divisor).to(tl.int32), (unsigned % divisor).to(tl.int64)
    listed = (positions >= 0) & (column < table_width) & (request >= 0) & (request < table_rows)
    page = tl.load(table + request * table_stride + column, listed, -1)
    start = pointer_to(pages, tl.uint8) + page.to(tl.int64) * page_stride * 16
    row = start + slot * (_PLANAR_VALUE_BYTES if WIDTH == _PLANAR else row_stride * 16)
    scales = start + page_size * _PLANAR_VALUE_BYTES + slot * 8
    return row, scales, (page >= 0) & (page < page_count)


@triton.jit
def request_keys(
    located: tl.tuple,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tuple:
    """Start on a tile, one iteration before `receive_keys`. `WIDTH` is the cache's last axis.

    FP8 rows wait in registers. That also makes Triton convert them once, on their way to shared
    memory, and not once for each product. BF16 rows are left to its pipeliner.
    """
    row, planar_scales, exists = located
    exists &= wanted
    if WIDTH == _PLANAR:
        scales: tl.tuple = (tl.load(pointer_to(planar_scales, tl.int64), exists, 0),)
        codes = _load_codes(row, exists, LATENT_PANELS - 1, HAS_FP8)
        stored: tl.tuple = (codes, scales, load_panels(row + LATENT - PANEL, exists, 1))
    elif WIDTH == _FP8:
        scales = ()
        for group in tl.static_range(_FP8_SCALES):
            scales += (tl.load(pointer_to(row + LATENT, tl.float32) + group, exists, 0.0),)
        codes = _load_codes(row, exists, LATENT_PANELS, HAS_FP8)
        rope = row + LATENT + 4 * _FP8_SCALES
        stored = (codes, scales, load_panels(rope, exists, PANELS - LATENT_PANELS))
    else:
        stored = (row,)
    return stored, exists


@triton.jit
def receive_keys(
    pending: tl.tuple, WIDTH: tl.constexpr, PANELS: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tuple:
    """The tile, with zeros for rows that do not exist, and which do."""
    stored, exists = pending
    if len(stored) > 1:
        codes, scales, tail = stored
        tile: tl.tuple = ()
        for panel in tl.static_range(len(codes)):
            if WIDTH == _PLANAR:
                exponent = (scales[0] >> 8 * panel).to(tl.int32) & 0xFF
                scale = (exponent << 23).to(tl.float32, bitcast=True)
            else:
                scale = scales[panel // 2]
            if HAS_FP8:
                values = fp8.decode_e4m3(codes[panel], HAS_FP8)
            else:
                values = fp8.decode_e4m3_words(codes[panel])
            tile += ((values.to(tl.float32) * scale[:, None]).to(tl.bfloat16),)
        tile += tail
    else:
        tile = load_panels(stored[0], exists, PANELS)
    return tile, exists


@triton.jit
def load_queries(
    latent: tl.tuple, rope: tl.tuple, token: tl.tensor, head: tl.tensor, exists: tl.tensor
) -> tl.tuple:
    tile = load_panels(locate_heads(latent, token, head), exists, LATENT_PANELS)
    if rope[0] is not None:
        tile += load_panels(locate_heads(rope, token, head), exists, 1)
    return tile


@triton.jit
def locate_heads(strided: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    first, token_stride, head_stride = strided
    return first + (token * token_stride + head * head_stride) * 8


@triton.jit
def load_panels(row: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    return _load_runs(pointer_to(row, tl.bfloat16), exists, COUNT, PANEL)


@triton.jit
def store_panels(row: tl.tensor, tile: tl.tuple, factor: tl.tensor, exists: tl.tensor) -> None:
    first = row[:, None] + tl.arange(0, PANEL)[None, :]
    for panel in tl.static_range(len(tile)):
        tl.store(first + panel * PANEL, tile[panel] * factor, exists[:, None])


@triton.jit
def zero_panels(ROWS: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    tile: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tile += (tl.zeros([ROWS, PANEL], tl.float32),)
    return tile


@triton.jit
def dot_rows(heads: tl.tuple, keys: tl.tuple) -> tl.tensor:
    """`[heads, keys]`: the products of two tiles' rows, over the channels that `heads` has."""
    # Two sums take turns, so that a product need not wait for the one before it.
    one, other = tl.dot(heads[0], tl.trans(keys[0])), tl.dot(heads[1], tl.trans(keys[1]))
    for panel in tl.static_range(2, len(heads)):
        one, other = other, tl.dot(heads[panel], tl.trans(keys[panel]), one)
    return one + other


@triton.jit
def add_weighted_rows(
    sums: tl.tuple, factor: tl.tensor, weights: tl.tensor, keys: tl.tuple
) -> tl.tuple:
    """`sums * factor + weights @ keys`, over the channels that `sums` has."""
    tile: tl.tuple = ()
    for panel in tl.static_range(len(sums)):
        tile += (tl.dot(weights, keys[panel], sums[panel] * factor),)
    return tile


@triton.jit
def _load_codes(
    row: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tuple:
    if HAS_FP8:
        codes = _load_runs(row, exists, COUNT, PANEL)
    else:
        codes = _load_runs(pointer_to(row, tl.uint32), exists, COUNT, PANEL // 4)
    return codes


@triton.jit
def _load_runs(
    row: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    first = row[:, None] + tl.arange(0, RUN)[None, :]
    runs: tl.tuple = ()
    for run in tl.static_range(COUNT):
        runs += (tl.load(first + run * RUN, exists[:, None], 0.0),)
    return runs

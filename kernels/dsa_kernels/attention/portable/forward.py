"""The forward pass: a block takes one query, a tile of heads and a share of the query's rows.

A tile of rows is gathered into shared memory once and serves both products. With 16 heads and 32
rows, that is 36 KiB written and 68 read, beside 72 KiB of reads of the queries: 45 cycles a row,
where a row takes 90 to come from an A100's memory and 30 from an H200's L2. Where several blocks
share a query's rows, `split_kv.combine` joins their results.
"""

import triton
import triton.language as tl

from dsa_kernels.attention.portable import rows
from dsa_kernels.attention.portable.rows import LATENT, LATENT_PANELS
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import LN_2, LOG2_E, LOWEST, NO_KEYS, share_of_keys


@kernel("table window_table window_ends indices lengths requests sink lse")
def dsa_attend(
    q_latent: tl.tensor, latent_token_stride: tl.int64, latent_head_stride: tl.int64,
    q_rope: tl.tensor, rope_token_stride: tl.int64, rope_head_stride: tl.int64,
    kv: tl.tensor, kv_count: tl.int64, kv_stride: tl.int64, kv_row_stride: tl.int64,
    table: tl.tensor, table_rows: tl.int32, table_width: tl.int32, table_stride: tl.int64,
    window: tl.tensor, window_count: tl.int64, window_stride: tl.int64, window_row_stride: tl.int64,
    window_table: tl.tensor, window_table_rows: tl.int32, window_table_width: tl.int32,
    window_table_stride: tl.int64, window_ends: tl.tensor, window_size: tl.int32,
    indices: tl.tensor, indices_stride: tl.int64, slots: tl.int32, lengths: tl.tensor,
    requests: tl.tensor, sink: tl.tensor, scale: tl.float32, heads: tl.int32,
    out: tl.tensor, lse: tl.tensor, partial_out: tl.tensor, partial_lse: tl.tensor,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, WINDOW_PAGE: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """`PAGE` is 0 for contiguous rows, and `WINDOW_PAGE` is 0 without a window."""
    token, head = token_and_heads(heads, HEADS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    latent = (q_latent, latent_token_stride, latent_head_stride)
    rope = (q_rope, rope_token_stride, rope_head_stride)
    q = rows.load_queries(latent, rope, token, head, head < heads)

    # The window's tiles come first and the list's follow. Splits share those that are in use.
    entries, length = indices + token * indices_stride, rows.list_length(lengths, token, slots)
    request, start, end = 0, 0, 0
    if PAGE > 0:
        request = tl.load(requests + token)
    if WINDOW_PAGE > 0:
        end = tl.maximum(tl.load(window_ends + token), 0)
        start = end - window_size + tl.maximum(window_size - end, 0) // ROWS * ROWS
    window_tiles = (end - start + ROWS - 1) // ROWS
    tiles = window_tiles + tl.cdiv(length, ROWS)
    first = split * tl.cdiv(tiles, splits)
    last = tl.minimum(first + tl.cdiv(tiles, splits), tiles)
    caches = (
        (kv, kv_count, kv_stride, kv_row_stride, table, table_rows, table_width, table_stride),
        (window, window_count, window_stride, window_row_stride,
         window_table, window_table_rows, window_table_width, window_table_stride),
        request, window_tiles, start, end,
    )  # fmt: skip

    peak = tl.full([HEADS], LOWEST, tl.float32)
    totals = tl.zeros([HEADS, ROWS], tl.float32)  # summed across warps only once, at the end
    mixed = rows.zero_panels(HEADS, LATENT_PANELS)
    # Rows are requested one tile ahead and indices read two ahead, so the loop waits for neither.
    positions = rows.read_list(entries, length, tl.maximum(first - window_tiles, 0), ROWS)
    located = _locate(positions, first, caches, PAGE, WINDOW_PAGE, WIDTH)
    pending = rows.request_keys(located, first < last, WIDTH, len(q), HAS_FP8)
    positions = rows.read_list(entries, length, tl.maximum(first + 1 - window_tiles, 0), ROWS)
    for tile in range(first, last):
        keys, exists = rows.receive_keys(pending, WIDTH, len(q), HAS_FP8)
        located = _locate(positions, tile + 1, caches, PAGE, WINDOW_PAGE, WIDTH)
        pending = rows.request_keys(located, tile + 1 < last, WIDTH, len(q), HAS_FP8)
        positions = rows.read_list(entries, length, tl.maximum(tile + 2 - window_tiles, 0), ROWS)

        logits = tl.where(exists[None, :], rows.dot_rows(q, keys) * (scale * LOG2_E), NO_KEYS)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        decay, weights = tl.exp2(peak - new_peak)[:, None], tl.exp2(logits - new_peak[:, None])
        mixed = rows.add_weighted_rows(mixed, decay, weights.to(tl.bfloat16), keys)
        peak, totals = new_peak, totals * decay + weights

    total = tl.sum(totals, 1)
    row_lse = (peak + tl.log2(total)) * LN_2
    factor = tl.where(total == 0, 0.0, 1 / total)
    result = token * heads + head
    if splits == 1:
        factor *= share_of_keys(row_lse, sink, tl.minimum(head, heads - 1))
        rows.store_panels(out + result * LATENT, mixed, factor[:, None], head < heads)
        tl.store(lse + result, row_lse, head < heads)
    else:
        part = result * splits + split
        rows.store_panels(partial_out + part * LATENT, mixed, factor[:, None], head < heads)
        tl.store(partial_lse + part, row_lse, head < heads)


@triton.jit
def token_and_heads(heads: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """A query's blocks are neighbours, so that they find each other's rows in L2."""
    block, tiles = tl.program_id(0), tl.cdiv(heads, HEADS)
    return (block // tiles).to(tl.int64), block % tiles * HEADS + tl.arange(0, HEADS)


@triton.jit
def _locate(
    positions: tl.tensor, tile: tl.tensor, caches: tl.tuple,
    PAGE: tl.constexpr, WINDOW_PAGE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Find the listed `positions`, or for a tile before the list's first, a part of the window."""
    selected, recent, request, window_tiles, start, end = caches
    if PAGE == 0:
        located = rows.locate_contiguous(positions, selected[0], selected[1], selected[2])
    elif WINDOW_PAGE == 0:
        located = rows.locate_paged(positions, request, selected, PAGE, WIDTH)
    else:  # with selects, because a branch would stop Triton from overlapping loads
        listed = tile >= window_tiles
        slot = tile * positions.shape[0] + tl.arange(0, positions.shape[0])
        positions = tl.where(listed, positions, tl.where(slot < end - start, start + slot, -1))
        cache: tl.tuple = ()
        for field in tl.static_range(len(selected)):
            cache += (tl.where(listed, selected[field], recent[field]),)
        page_size = tl.where(listed, PAGE, WINDOW_PAGE)
        located = rows.locate_paged(positions, request, cache, page_size, WIDTH)
    return located

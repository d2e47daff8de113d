"""The backward pass, in two kernels that meet in the workspace.

dKV is bound by atomic additions: 2,304 bytes for each listed row. A block can hold
only 16 heads, so one kernel would add each row eight times for 128 heads. Instead the dQ
kernel leaves P and dS behind, 4 bytes for each head and row, and the dKV kernel
sums over all heads and adds once, without reading the cache.
"""

import triton.language as tl

from dsa_kernels.attention.portable import rows
from dsa_kernels.attention.portable.forward import token_and_heads
from dsa_kernels.attention.portable.rows import LATENT, LATENT_PANELS, PANEL
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.softmax import LOG2_E, NO_KEYS, share_of_keys

SLOT_TILE = tl.constexpr(128)

_HEAD_STEP = tl.constexpr(32)


@kernel("indices lengths sink lse dlse")
def dsa_backward_dq(
    q_latent: tl.tensor, latent_token_stride: tl.int64, latent_head_stride: tl.int64,
    q_rope: tl.tensor, rope_token_stride: tl.int64, rope_head_stride: tl.int64,
    indices: tl.tensor, indices_stride: tl.int64, slots: tl.int32, lengths: tl.tensor,
    first_token: tl.int64, heads: tl.int32, dout: tl.tensor, p_ds: tl.tensor,
    kv: tl.tensor, kv_count: tl.int64, kv_stride: tl.int64, sink: tl.tensor, scale: tl.float32,
    out: tl.tensor, lse: tl.tensor, dlse: tl.tensor, dq: tl.tensor, sink_parts: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """`p_ds` is BF16 `[tokens from the first, heads, 2, slots in whole tiles]`, or None."""
    local_token, head = token_and_heads(heads, HEADS)
    token, is_head = first_token + local_token, head < heads
    result = token * heads + head
    latent = (q_latent, latent_token_stride, latent_head_stride)
    rope = (q_rope, rope_token_stride, rope_head_stride)
    q = rows.load_queries(latent, rope, token, head, is_head)
    row_lse = tl.load(lse + result, is_head, NO_KEYS)
    has_keys = row_lse != NO_KEYS

    upstream = rows.load_panels(dout + result * LATENT, has_keys, LATENT_PANELS)
    saved = rows.load_panels(out + result * LATENT, has_keys, LATENT_PANELS)
    dout_out = tl.zeros([HEADS, PANEL], tl.float32)
    for panel in tl.static_range(LATENT_PANELS):
        dout_out += upstream[panel].to(tl.float32) * saved[panel].to(tl.float32)
    delta = tl.sum(dout_out, 1)
    share = share_of_keys(row_lse, sink, tl.minimum(head, heads - 1))
    tl.store(sink_parts + result, (share - 1) * delta, is_head)
    baseline = (share * delta - tl.load(dlse + result, has_keys, 0.0))[:, None]

    entries, length = indices + token * indices_stride, rows.list_length(lengths, token, slots)
    sums = rows.zero_panels(HEADS, len(q))
    positions = rows.read_list(entries, length, 0, ROWS)
    located = rows.locate_contiguous(positions, kv, kv_count, kv_stride)
    pending = rows.request_keys(located, True, WIDTH, len(q), HAS_FP8)
    positions = rows.read_list(entries, length, 1, ROWS)
    for tile in range(tl.cdiv(length, ROWS)):
        keys, exists = rows.receive_keys(pending, WIDTH, len(q), HAS_FP8)
        located = rows.locate_contiguous(positions, kv, kv_count, kv_stride)
        pending = rows.request_keys(located, True, WIDTH, len(q), HAS_FP8)
        positions = rows.read_list(entries, length, tile + 2, ROWS)

        logits = rows.dot_rows(q, keys) * (scale * LOG2_E) - row_lse[:, None] * LOG2_E
        weights = tl.where(has_keys[:, None] & exists[None, :], tl.exp2(logits), 0.0)
        dp = share[:, None] * rows.dot_rows(upstream, keys) - baseline
        ds = (weights * dp * scale).to(tl.bfloat16)
        sums = rows.add_weighted_rows(sums, 1.0, ds, keys)
        if p_ds is not None:
            padded = tl.cdiv(slots, SLOT_TILE) * SLOT_TILE
            at = p_ds + (local_token * heads + head[:, None]) * 2 * padded
            at += tile * ROWS + tl.arange(0, ROWS)[None, :]
            tl.store(at, ds, is_head[:, None])
            tl.store(at + padded, weights * share[:, None], is_head[:, None])
    rows.store_panels(dq + result * (len(q) * PANEL), sums, 1.0, is_head)


@kernel("indices lengths fixed_scales")
def dsa_backward_dkv(
    q_latent: tl.tensor, latent_token_stride: tl.int64, latent_head_stride: tl.int64,
    q_rope: tl.tensor, rope_token_stride: tl.int64, rope_head_stride: tl.int64,
    indices: tl.tensor, indices_stride: tl.int64, slots: tl.int32, lengths: tl.tensor,
    first_token: tl.int64, heads: tl.int32, dout: tl.tensor, p_ds: tl.tensor,
    dkv: tl.tensor, kv_count: tl.int64, fixed_scales: tl.tensor, PANELS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one panel of a tile of one query's rows: in FP32, or with `fixed_scales` in int64."""
    panel, tile = tl.program_id(0) % PANELS, tl.program_id(0) // PANELS
    local_token = tl.program_id(1).to(tl.int64)
    token = first_token + local_token
    length = rows.list_length(lengths, token, slots)
    if tile * SLOT_TILE >= length:
        return
    positions = rows.read_list(indices + token * indices_stride, length, tile, SLOT_TILE)
    is_value = panel < LATENT_PANELS
    source = (q_latent + panel * PANEL, latent_token_stride, latent_head_stride)
    if q_rope is not None:
        source = (
            tl.where(is_value, source[0], q_rope),
            tl.where(is_value, source[1], rope_token_stride),
            tl.where(is_value, source[2], rope_head_stride),
        )

    # P and dS past the list's end were never written, and reach only rows that are not added.
    padded, channel = tl.cdiv(slots, SLOT_TILE) * SLOT_TILE, tl.arange(0, PANEL)[None, :]
    slot = tile * SLOT_TILE + tl.arange(0, SLOT_TILE)[:, None]
    sums = tl.zeros([SLOT_TILE, PANEL], tl.float32)
    for first in range(0, heads, _HEAD_STEP):
        head = first + tl.arange(0, _HEAD_STEP)
        is_head = head < heads
        at = p_ds + (local_token * heads + head[None, :]) * 2 * padded + slot
        q = rows.load_panels(rows.locate_heads(source, token, head), is_head, 1)[0]
        sums = tl.dot(tl.load(at, is_head[None, :], 0.0), q, sums)
        upstream_row = dout + (token * heads + head) * LATENT + panel * PANEL
        upstream = rows.load_panels(upstream_row, is_head & is_value, 1)[0]
        sums = tl.dot(tl.load(at + padded, (is_head & is_value)[None, :], 0.0), upstream, sums)

    exists = (positions >= 0) & (positions < kv_count)
    if fixed_scales is not None:
        sums = (sums * tl.load(fixed_scales + positions, exists, 0.0)[:, None]).to(tl.int64)
    target = dkv + positions.to(tl.int64)[:, None] * (PANELS * PANEL) + panel * PANEL + channel
    tl.atomic_add(target, sums, exists[:, None], sem="relaxed")

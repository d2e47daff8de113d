"""Decoding over pages: a block takes one query's group of heads and a share of its kept keys.

Pages arrive as `(pointer, page stride, slot stride, head stride)`. Where several blocks share a
query's keys, `split_kv.combine` joins their results.
"""

import triton
import triton.language as tl

from dsa_kernels.dynamic_mask.portable import common
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads
from dsa_kernels.portable.softmax import LOG2_E, LOWEST, NO_KEYS, normalised, online_softmax


@kernel(unaligned="table requests ends")
def dsa_mask_gather(
    importance: tl.tuple, pages: tl.int32, table: tl.tensor, table_rows: tl.int32,
    table_stride: tl.int64, requests: tl.tensor, ends: tl.tensor, scores: tl.tensor,
    capacity: tl.int32,
    KEY_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Lay each head's importances out in a row for `top_k`, with NaN for keys without weight."""
    tiles = tl.cdiv(capacity, KEYS)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    position = tl.program_id(0) % tiles * KEYS + tl.arange(0, KEYS)[:, None]
    head = tl.arange(0, PADDED_HEADS)[None, :]
    request = tl.load(requests + token)
    seen = position < tl.minimum(tl.load(ends + token), capacity)
    listed = seen & (request >= 0) & (request < table_rows)
    page = tl.load(table + request * table_stride + position // PAGE, listed, -1)
    exists = (page >= 0) & (page < pages) & (head < KEY_HEADS)
    found = tl.load(_locate(importance, page, position % PAGE, head), exists, float("nan"))
    found = tl.where(found == NO_KEYS, float("nan"), found.to(tl.float32))
    row = scores + (token * KEY_HEADS + head) * capacity
    tl.store(row + position, found, seen & (head < KEY_HEADS))


@kernel(unaligned="table requests lse")
def dsa_mask_decode(
    q: Heads, k: tl.tuple, v: tl.tuple, importance: tl.tuple, table: tl.tensor,
    table_stride: tl.int64, requests: tl.tensor, positions: tl.tensor, keep: tl.int32,
    rule: tl.tuple, out: tl.tensor, lse: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `out` [T, heads, splits, width] and `lse` [T, heads, splits]."""
    PARTS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    selection = (tl.program_id(0) // PARTS).to(tl.int64)
    token, key_head = selection // KEY_HEADS, selection % KEY_HEADS
    member = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    head, exists = key_head * GROUP + member, member < GROUP
    query = common.load_rows(common.locate(q, token, head), exists, WIDTH, PADDED)
    table += tl.load(requests + token) * table_stride
    positions += selection * keep
    split, splits = tl.program_id(1), tl.num_programs(1)

    peak = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    # Splits take turns, so that a short list, which ends in -1, is still shared.
    for first in tl.range(split * KEYS, keep, splits * KEYS):
        entry = first + tl.arange(0, KEYS)
        position = tl.load(positions + entry, entry < keep, -1)
        chosen = position >= 0
        page, slot = tl.load(table + position // PAGE, chosen, 0), position % PAGE
        key_rows = common.load_rows(_locate(k, page, slot, key_head), chosen, WIDTH, PADDED)
        values = common.load_rows(_locate(v, page, slot, key_head), chosen, WIDTH, PADDED)
        offsets = tl.load(_locate(importance, page, slot, key_head), chosen, NO_KEYS)
        logits, _ = common.capped(tl.dot(query, tl.trans(key_rows)), rule)
        logits += offsets.to(tl.float32)[None, :] * LOG2_E
        weights, decay, peak, total = online_softmax(logits, peak, total)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay)

    mixed, row_lse = normalised(mixed, peak, total)
    part = (selection * GROUP + member) * splits + split
    common.store_rows(out + part * WIDTH, mixed, exists, WIDTH)
    tl.store(lse + part, row_lse, exists)


@triton.jit
def _locate(pool: tl.tuple, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = page.to(tl.int64) * pool[1] + slot.to(tl.int64) * pool[2]
    return pool[0] + offset + head.to(tl.int64) * pool[3]

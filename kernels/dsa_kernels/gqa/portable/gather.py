"""What both passes read. A block takes one query, one KV head and a tile of its query heads.

Strides of rows arrive in units of 16 bytes, which tells the compiler their alignment.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dsa_kernels.portable import fp8


class Tile(NamedTuple):
    token: tl.tensor  # int64
    kv_head: tl.tensor  # int64
    heads: tl.tensor  # int64 [HEADS]
    is_head: tl.tensor  # or padding
    lines: tl.tensor  # the heads' rows of the output and the LSE


@triton.jit
def own_tile(KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr) -> Tile:
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    block = tl.program_id(0)
    token = (block // (TILES * KV_HEADS)).to(tl.int64)
    kv_head = (block // TILES % KV_HEADS).to(tl.int64)
    members = block % TILES * HEADS + tl.arange(0, HEADS)
    heads = kv_head * GROUP + members
    return Tile(token, kv_head, heads, members < GROUP, token * (KV_HEADS * GROUP) + heads)


@triton.jit
def listed_slots(
    tile: Tile,
    lengths: tl.tensor | None,
    token_stride: tl.tensor,
    list_stride: tl.tensor,
    entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    if lengths is not None:
        length = tl.load(lengths + tile.token * token_stride + tile.kv_head * list_stride)
        entries = tl.minimum(tl.maximum(length, 0), entries)
    return entries * BLOCK


@triton.jit
def positions_of(
    entries: tl.tensor, slots: tl.tensor, count: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The int64 positions in these slots of a list of `count`, and which lie in [0, end)."""
    index = tl.load(entries + slots // BLOCK, slots < count, -1)
    positions = index.to(tl.int64) * BLOCK + slots % BLOCK
    return positions, (index >= 0) & (positions < end)


@triton.jit
def load_rows(
    source: tl.tensor, units: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The rows that start `units` of 16 bytes into `source`, with zeros for those not there."""
    UNIT: tl.constexpr = 128 // source.dtype.element_ty.primitive_bitwidth
    return tl.load(
        source + units[:, None] * UNIT + tl.arange(0, WIDTH)[None, :], exists[:, None], 0
    )


@triton.jit
def dequantise(rows: tl.tensor, dtype: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """E4M3 codes' exact values. Their scales go into the logits and the output."""
    return fp8.decode_e4m3(rows, HAS_FP8).to(dtype) if rows.dtype == tl.uint8 else rows

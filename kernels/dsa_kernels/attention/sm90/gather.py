"""Bring the selected cache rows into shared memory as BF16 tiles.

A tile is nine blocks of 64 rows: eight of latent channels and one of rotary channels. Each of
eight warps owns eight rows. FP8 rows land in the odd blocks and are widened where they lie, so
they need no staging buffer and hold no registers while in flight.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90.parameters import FP8_ROPE_AT, FP8_SCALES_AT, Attend
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES

LATENT_BLOCKS = 8
ROPE_BLOCK = LATENT_BLOCKS * BLOCK_BYTES
TILE_BYTES = ROPE_BLOCK + BLOCK_BYTES
EXPONENT_GAP = 2.0**120  # between the exponent biases of E4M3 and BF16
_LARGE_SCALE = 128.0  # from twice this, scale * EXPONENT_GAP overflows


class Row(NamedTuple):
    """Where a selected row lies. It counts only if `page` exists."""

    page: Int32
    offset: Int32


def table_row(p: Attend, token: Int32) -> Int32:
    """The token's row of the block table, or -1."""
    request = memory.load(p.requests + Int64(token) * 4, when=p.block_table != 0, otherwise=-1)
    return ptx.choose(request < p.table_rows, request, -1)


def row_length(p: Attend, token: Int32) -> Int32:
    length = memory.load(p.lengths + Int64(token) * 4, when=p.lengths != 0, otherwise=p.slots)
    return ptx.clamp(length, p.slots)


def locate(p: Attend, request: Int32, position: Int32) -> Row:
    """Start translating an index. Nothing here waits for the block table."""
    page = position >> p.page_shift
    listed = (request >= 0) & (page >= 0) & (page < p.table_width)
    entry = p.block_table + Int64(request) * p.table_stride + Int64(page) * 4
    page = memory.load(entry, when=listed, otherwise=ptx.choose(p.block_table == 0, page, -1))
    return Row(page, position & ((Int32(1) << p.page_shift) - 1))


def exists(p: Attend, row: Row) -> Int32:
    return (row.page >= 0) & (row.page < p.pages)


def address_of(p: Attend, row: Row) -> Int64:
    """Of the first row in the cache, if this one does not exist."""
    present = exists(p, row)
    page, offset = ptx.choose(present, row.page, 0), ptx.choose(present, row.offset, 0)
    return p.kv + Int64(page) * p.page_stride + Int64(offset * p.row_stride)


def copy_rows(
    address: Int64,
    present: Boolean,
    tile: Int32,
    warp: Int32,
    policy: Int64 | None,
    *,
    fp8: bool,
    rope: bool,
) -> None:
    """Start copying a warp's eight rows; lane i has row i % 8. Missing rows become zeros."""
    lane = ptx.lane()
    chunk, rows = lane & 7, ptx.ballot(present) >> (lane >> 3)
    # Eight lanes take a row, so that a request covers a whole cache line.
    sources = [ptx.shuffle_address(address, 4 * half + (lane >> 3)) for half in range(2)]
    for half, start in enumerate(sources):
        source, size = start + Int64(chunk * 16), ptx.choose(rows & 1 << 4 * half != 0, 16, 0)
        target = memory.chunk_address(tile + warp * (8 * ROW_BYTES), 4 * half + (lane >> 3), chunk)
        blocks = range(1, LATENT_BLOCKS, 2) if fp8 else range(LATENT_BLOCKS)
        for line, block in enumerate(blocks):
            memory.copy_or_clear_chunk(
                target + block * BLOCK_BYTES, source + line * 128, size, policy=policy
            )
        if fp8:
            memory.copy_or_clear_chunk(
                target, source + FP8_SCALES_AT, size, policy=policy, when=chunk == 0
            )
        if rope:
            rope_at = FP8_ROPE_AT if fp8 else LATENT_BLOCKS * ROW_BYTES
            memory.copy_or_clear_chunk(target + ROPE_BLOCK, source + rope_at, size, policy=policy)


def shifted_pair(word: Int32, low: int, high: int) -> Int32:
    """Two of a word's four E4M3 values, over EXPONENT_GAP, as a BF16 pair.

    Moving the bits into place is exact for subnormals too, and avoids the slow conversion unit.
    """
    pair = ptx.permute_bytes(word, 0x8080 + 0x11 * low + 0x1100 * high)
    return (pair << 4) & (0x87F087F0 - 2**32)


def widen_word(word: Int32, factor: Int32) -> list[Int32]:
    return [ptx.multiply_bf16x2(shifted_pair(word, i, i + 1), factor) for i in (0, 2)]


def widening_factors(scale: Float32) -> tuple[Int32, Int32]:
    """The factor for `widen_word`, and what is left to multiply by if the scale is large."""
    first = ptx.fmin(scale, _LARGE_SCALE) * EXPONENT_GAP
    rest = ptx.fmax(scale * (1 / _LARGE_SCALE), 1.0)
    return ptx.pack_bf16(first, first), ptx.pack_bf16(rest, rest)


@cute.jit
def widen_rows(tile: Int32, warp: Int32) -> None:
    """Dequantise a warp's eight rows in place. A lane takes one scale's 128 channels of one row."""
    lane = ptx.lane()
    group = lane >> 3
    first_chunk = tile + warp * (8 * ROW_BYTES) + memory.swizzled(lane & 7, 0)
    sync.warp()  # other lanes copied these bytes
    scale = memory.load(first_chunk + group * 4, "f")
    sync.warp()  # the scales are about to be overwritten
    factor, rest = widening_factors(scale)
    base = first_chunk + group * (2 * BLOCK_BYTES)
    words = memory.load_vector(base + BLOCK_BYTES, "rrrr")
    for chunk in range_constexpr(8):
        current = words
        if const_expr(chunk < 7):
            words = memory.load_vector((base ^ (chunk + 1 << 4)) + BLOCK_BYTES, "rrrr")
        for half in range_constexpr(2):
            target = (base ^ ((2 * chunk + half) % 8 << 4)) + chunk // 4 * BLOCK_BYTES
            low, high = current[2 * half : 2 * half + 2]
            memory.store(target, *widen_word(low, factor), *widen_word(high, factor))
    if scale > _LARGE_SCALE:
        for index in cutlass.range(16, unroll=1):
            address = (base ^ ((index & 7) << 4)) + (index >> 3) * BLOCK_BYTES
            memory.store(address, *scaled(memory.load_vector(address, "rrrr"), rest))


def scaled(pairs: list[Int32], factor: Int32) -> list[Int32]:
    return [ptx.multiply_bf16x2(pair, factor) for pair in pairs]

"""Bring the selected cache rows into shared memory as BF16 tiles.

A tile is nine blocks of 64 rows: eight of latent channels and one of rotary channels. Each of
eight warps owns eight rows. FP8 rows land in the odd blocks and are dequantised where they lie, so
they need no staging buffer and hold no registers while in flight. A planar row's eighth block
arrives as BF16, so its last 64 FP8 values and its scales land in the ninth, which it does not use.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.formats import FP8_ROPE_OFFSET, FP8_SCALES_OFFSET, PLANAR_CODES
from dsa_kernels.sm90 import e4m3, memory, ptx, sync
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES

LATENT_BLOCKS = 8
ROPE_BLOCK = LATENT_BLOCKS * BLOCK_BYTES
TILE_BYTES = ROPE_BLOCK + BLOCK_BYTES
_PLANAR_SCALES_CHUNK = 4
_LARGE_SCALE = 128.0  # from twice this, scale * EXPONENT_GAP overflows


class Source(NamedTuple):
    """The row that a lane has looked up."""

    address: Int64
    seen: Int32  # zero for a missing row
    scales_at: Int32  # after `address`; for planar rows only


def copy_rows(
    own: Source,
    tile: Int32,
    warp: Int32,
    policy: Int64 | None,
    *,
    fp8: bool,
    rope: bool,
    planar: bool = False,
) -> None:
    """Start copying a warp's eight rows; lane i has row i % 8. Missing rows become zeros."""
    lane = ptx.lane()
    chunk, rows = lane & 7, ptx.ballot(own.seen != 0) >> (lane >> 3)
    # Eight lanes take a row, so that a request covers a whole cache line.
    sources = [ptx.shuffle_address(own.address, 4 * half + (lane >> 3)) for half in range(2)]
    for half, start in enumerate(sources):
        source, size = start + Int64(chunk * 16), ptx.choose(rows & 1 << 4 * half != 0, 16, 0)
        target = memory.chunk_address(tile + warp * (8 * ROW_BYTES), 4 * half + (lane >> 3), chunk)
        blocks = range(1, LATENT_BLOCKS, 2) if fp8 else range(LATENT_BLOCKS)
        for line, block in enumerate(blocks[:-1] if planar else blocks):
            memory.copy_or_clear_chunk(
                target + block * BLOCK_BYTES, source + line * 128, size, policy=policy
            )
        if planar:
            last_codes, plain = source + PLANAR_CODES - 64, source + PLANAR_CODES
            memory.copy_or_clear_chunk(
                target + ROPE_BLOCK, last_codes, size, policy=policy, when=chunk < 4
            )
            memory.copy_or_clear_chunk(target + 7 * BLOCK_BYTES, plain, size, policy=policy)
        elif fp8:
            memory.copy_or_clear_chunk(
                target, source + FP8_SCALES_OFFSET, size, policy=policy, when=chunk == 0
            )
        if rope:
            rope_at = FP8_ROPE_OFFSET if fp8 else LATENT_BLOCKS * ROW_BYTES
            memory.copy_or_clear_chunk(target + ROPE_BLOCK, source + rope_at, size, policy=policy)
    if planar:
        target = tile + ROPE_BLOCK + memory.swizzled(8 * warp + chunk, _PLANAR_SCALES_CHUNK)
        scales, size = own.address + Int64(own.scales_at), ptx.choose(own.seen != 0, 8, 0)
        memory.copy_or_clear_pair(target, scales, size, when=lane < 8)


def dequantising_factors(scale: Float32) -> tuple[Int32, Int32]:
    """The factor for `e4m3.dequantise`, and what is left to multiply by if the scale is large."""
    first = ptx.fmin(scale, _LARGE_SCALE) * e4m3.EXPONENT_GAP
    rest = ptx.fmax(scale * (1 / _LARGE_SCALE), 1.0)
    return ptx.pack_bf16(first, first), ptx.pack_bf16(rest, rest)


def planar_scale(word: Int32, index: Int32) -> Float32:
    """Scale `index` of a row, from the word that holds it."""
    return ptx.from_bits((word >> (index & 3) * 8 & 0xFF) << 23)


def read_dequantised(row: Int64, scales_at: Int32, when: Boolean, planar: bool) -> list[Int32]:
    """Straight from the cache: the 16 channels from 16 x the lane, as BF16 pairs."""
    lane = ptx.lane()
    words = memory.load_vector(row + Int64(lane * 16), "rrrr", when=when)
    if planar:
        word = memory.load(row + Int64(scales_at + (lane >> 4) * 4), when=when)
        scale = planar_scale(word, lane >> 2)
    else:
        scale = memory.load(row + Int64(FP8_SCALES_OFFSET + (lane >> 3) * 4), "f", when=when)
    factor, rest = dequantising_factors(scale)
    return scaled([pair for word in words for pair in e4m3.dequantise(word, factor)], rest)


@cute.jit
def dequantise_rows(tile: Int32, warp: Int32, planar: Constexpr) -> None:
    """Dequantise a warp's eight rows in place. A lane takes two blocks of one row."""
    lane = ptx.lane()
    group = lane >> 3
    first_chunk = tile + warp * (8 * ROW_BYTES) + memory.swizzled(lane & 7, 0)
    sync.warp()  # other lanes copied these bytes
    scales = _scales_of_blocks(first_chunk, group, planar)
    sync.warp()  # the scales are about to be overwritten
    factors = [dequantising_factors(scale) for scale in scales]
    base = first_chunk + group * (2 * BLOCK_BYTES)
    codes = base + ptx.choose(group == 3, BLOCK_BYTES, 0) if const_expr(planar) else base
    owns = [None, group < 3 if const_expr(planar) else None]
    words = memory.load_vector(codes + BLOCK_BYTES, "rrrr")
    for chunk in range_constexpr(8):
        current, factor = words, factors[chunk // 4][0]
        if const_expr(chunk < 7):
            words = memory.load_vector((codes ^ (chunk + 1 << 4)) + BLOCK_BYTES, "rrrr")
        for half in range_constexpr(2):
            target = (base ^ ((2 * chunk + half) % 8 << 4)) + chunk // 4 * BLOCK_BYTES
            low, high = current[2 * half : 2 * half + 2]
            wide = e4m3.dequantise(low, factor) + e4m3.dequantise(high, factor)
            memory.store(target, *wide, when=owns[chunk // 4])
    if (scales[0] > _LARGE_SCALE) | (scales[1] > _LARGE_SCALE):
        for index in cutlass.range(16, unroll=1):
            address = (base ^ ((index & 7) << 4)) + (index >> 3) * BLOCK_BYTES
            rest = ptx.choose(index < 8, factors[0][1], factors[1][1])
            memory.store(address, *scaled(memory.load_vector(address, "rrrr"), rest))


def _scales_of_blocks(first_chunk: Int32, group: Int32, planar: bool) -> list[Float32]:
    if not planar:
        return [memory.load(first_chunk + group * 4, "f")] * 2
    word = memory.load((first_chunk ^ _PLANAR_SCALES_CHUNK << 4) + ROPE_BLOCK + (group >> 1) * 4)
    second = ptx.choose(group < 3, planar_scale(word, 2 * group + 1), 1.0)
    return [planar_scale(word, 2 * group), second]


def scaled(pairs: list[Int32], factor: Int32) -> list[Int32]:
    return [ptx.multiply_bf16x2(pair, factor) for pair in pairs]

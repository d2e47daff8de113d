"""Arithmetic on rows of which a thread holds 8 adjacent channels, or for storing 4."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels import formats
from dsa_kernels.projection.sm90.parameters import Activations, Floats, Rotary
from dsa_kernels.sm90 import e4m3, memory, ptx

HALF_WARP = (1, 2, 4, 8)
_PAIRS = formats.ROPE_DIM // 2

Vector = Sequence[Float32]


def load_bf16(address: Int64, when: Any) -> list[Float32]:
    return ptx.unpack_bf16(*memory.load_vector(address, "rrrr", when=when))


def load_four(floats: Floats, first: Int64, when: Any) -> list[Float32]:
    is_fp32 = floats.is_fp32 != 0
    wide = memory.load_vector(floats.start + first * 4, "ffff", when=when & is_fp32)
    narrow = memory.load_vector(floats.start + first * 2, "rr", when=when & (floats.is_fp32 == 0))
    return ptx.choose_each(is_fp32, wide, ptx.unpack_bf16(*narrow))


def quantised(values: Vector, min_scale: float) -> tuple[list[Int32], Float32]:
    """The codes and scale of 128 channels, by the rule of `formats.scale_exponents`."""
    lanes = HALF_WARP if len(values) == 8 else ptx.WARP
    largest = ptx.across_lanes(ptx.fmax, ptx.largest([ptx.fabs(x) for x in values]), lanes)
    exponent = ((ptx.bits(largest) + formats.SCALE_CARRY) >> 23) - formats.E4M3_MAX_EXPONENT
    exponent = ptx.imax(exponent, 127 + int(math.log2(min_scale)))
    inverse = ptx.from_bits((254 - exponent) << 23)
    scaled = [value * inverse for value in values]
    codes = [e4m3.pack(scaled[i : i + 4]) for i in range(0, len(values), 4)]
    return codes, ptx.from_bits(exponent << 23)


def store_codes(out: Activations, token: Int32, column: Int32, values: Vector, when: Any) -> None:
    codes, scale = quantised(values, formats.MIN_ACTIVATION_SCALE)
    memory.store(out.codes + Int64(token) * Int64(out.width) + Int64(column), *codes, when=when)
    at = out.scales + Int64((column >> 7) * out.tokens + token) * 4
    memory.store(at, scale, when=when & (column & 127 == 0))


def store_both(out: Activations, token: Int32, column: Int32, values: Vector, when: Any) -> None:
    """The codes are those of the values rounded to BF16."""
    words = ptx.pack_pairs(values)
    memory.store(
        out.values + (Int64(token) * Int64(out.width) + Int64(column)) * 2, *words, when=when
    )
    store_codes(out, token, column, ptx.unpack_bf16(*words), when)


class Turn(NamedTuple):
    """RoPE of a thread's channels: each is its own value and its partner's, with these factors."""

    own: list[Float32]
    partner: list[Float32]
    interleaved: Boolean

    def __call__(self, values: Vector) -> list[Float32]:
        """The whole warp must call it."""
        partners = [
            ptx.choose(self.interleaved, values[i ^ 1], ptx.exchange(value, 4))
            for i, value in enumerate(values)
        ]
        terms = zip(values, self.own, partners, self.partner, strict=True)
        return [ptx.fma(x, cos, y * sin) for x, cos, y, sin in terms]


def turn(rotary: Rotary, token: Int32, interleaved: Boolean, rotates: Boolean) -> Turn:
    """Eight aligned lanes hold the rotary channels. Unless `rotates`, the turn changes nothing."""
    position = memory.load_long(rotary.positions + Int64(token) * 8)
    position = ptx.choose(position < Int64(rotary.rows), position, Int64(rotary.rows - 1))
    row, lane = ptx.choose(position < 0, 0, position) * formats.ROPE_DIM, ptx.lane() & 7
    first = row + Int64(ptx.choose(interleaved, 4 * lane, 8 * (lane & 3)))
    second = first + Int64(ptx.choose(interleaved, 0, 4))

    def by_channel(offset: int) -> list[Float32]:
        eight = [
            x for at in (first, second) for x in load_four(rotary.angles, at + offset, rotates)
        ]
        return [ptx.choose(interleaved, eight[i // 2], eight[i]) for i in range(8)]

    own = [ptx.choose(rotates, cos, 1.0) for cos in by_channel(0)]
    signs = [ptx.choose(interleaved, i % 2, lane >> 2) for i in range(8)]
    sines = zip(signs, by_channel(_PAIRS), strict=True)
    return Turn(own, [ptx.choose(s != 0, sin, -sin) for s, sin in sines], interleaved)

"""E4M3 codes, held as uint8 because SM80 cannot even name the type."""

import triton
import triton.language as tl

from dsa_kernels import formats

_SCALE_CARRY = tl.constexpr(formats.SCALE_CARRY)
_MAX_EXPONENT = tl.constexpr(formats.E4M3_MAX_EXPONENT)


@triton.jit
def decode_e4m3(codes: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """The exact FP16 value of each code, NaN included."""
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Sign extension and a shift put the fields where FP16 has them, for 2**-8 of the value.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        # Only the NaN code carries into bit 14, which completes an FP16 NaN.
        bits |= (bits + 0x80) & 0x4000
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    """Round FP32 values to the nearest code, ties to even, saturating at 448."""
    magnitude = tl.minimum(tl.abs(values), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # FP32 values from 2**14 are 2**-9 apart, as subnormal codes are, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(values != values, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def to_e4m3(values: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """`encode_e4m3`, by the card's own instruction if `NATIVE`."""
    return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if NATIVE else encode_e4m3(values)


@triton.jit
def scale_for(largest: tl.tensor, MIN_SCALE: tl.constexpr) -> tl.tensor:
    """The scale of values up to `largest`, by the rule of `formats.scale_exponents`."""
    bits = largest.to(tl.int32, bitcast=True)
    exponent = tl.maximum(((bits + _SCALE_CARRY) >> 23) - _MAX_EXPONENT, 1)
    return tl.maximum((exponent << 23).to(tl.float32, bitcast=True), MIN_SCALE)


@triton.jit
def decode_e4m3_words(words: tl.tensor) -> tl.tensor:
    """FP16 `[rows, 4n]` from uint32 `[rows, n]`, with half the integer work of `decode_e4m3`."""
    even, odd = _decode_upper_bytes(words << 8), _decode_upper_bytes(words)
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1]) * 256


@triton.jit
def _decode_upper_bytes(words: tl.tensor) -> tl.tensor:
    magnitudes = (words >> 1) & 0x3F803F80
    bits = (words & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000)
    return tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)

"""E4M3 codes. They become BF16 by moving bits, which is exact and avoids the conversion unit."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsa_kernels.sm90 import ptx

EXPONENT_GAP = 2.0**120  # between the exponent biases of E4M3 and BF16
_GAP_PAIR = 0x7B807B80  # as two BF16 values


def shifted_pair(word: Int32, low: int, high: int) -> Int32:
    """Two of a word's four E4M3 values, over EXPONENT_GAP, as a BF16 pair."""
    pair = ptx.permute_bytes(word, 0x8080 + 0x11 * low + 0x1100 * high)
    return (pair << 4) & (0x87F087F0 - 2**32)


def pair(word: Int32, low: int, high: int, factor: Int32 | int = _GAP_PAIR) -> Int32:
    """`factor` is a BF16 pair of a scale times EXPONENT_GAP."""
    return ptx.multiply_bf16x2(shifted_pair(word, low, high), factor)


def dequantise(word: Int32, factor: Int32 | int = _GAP_PAIR) -> list[Int32]:
    return [pair(word, i, i + 1, factor) for i in (0, 2)]


def pack(values: Sequence[Float32]) -> Int32:
    """The nearest codes of four values, saturating at 448."""
    text = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
    }"""
    return ptx.emit(text, "r", "ffff", *values, pure=True)[0]

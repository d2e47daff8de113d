"""E4M3 values in a type that the card's tensor cores take. Both conversions are exact."""

import triton
import triton.language as tl

from dsa_kernels.formats import INDEX_DIM
from dsa_kernels.portable.fp8 import decode_e4m3
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads, locate_heads

DEPTH = tl.constexpr(INDEX_DIM)
BLOCKS = tl.constexpr(4)  # MXFP8 scales to a row


@triton.jit
def dequantised(codes: tl.tensor, exponents: tl.tensor | None, HAS_FP8: tl.constexpr) -> tl.tensor:
    """FP16 for plain codes [n, DEPTH]. With E8M0 scales [n, BLOCKS], BF16, for its range."""
    # An identity that Triton cannot see through. It would otherwise decode inside every warp that
    # shares an operand, in a byte-wise layout that doubles the instructions of the scoring loop.
    codes = tl.max(tl.join(codes, codes), 2).to(tl.uint8)
    values = decode_e4m3(codes, HAS_FP8)
    if exponents is not None:
        bits = tl.maximum(exponents.to(tl.int32) << 23, 1 << 22)  # 2**-127 is subnormal
        scales = tl.where(exponents == 255, float("nan"), bits.to(tl.float32, bitcast=True))
        blocks = values.to(tl.float32).reshape(codes.shape[0], BLOCKS, DEPTH // BLOCKS)
        values = (blocks * scales[:, :, None]).to(tl.bfloat16).reshape(codes.shape)
    return values


@kernel(unaligned="scales")
def dsa_dequantise_queries(
    q: Heads,
    scales: tl.tensor | None,
    out: tl.tensor,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    """Once for each query, rather than once for each query and tile of keys."""
    row = tl.program_id(0).to(tl.int64)
    heads, channels = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, DEPTH)[None, :]
    codes = tl.load(locate_heads(q, row, heads) + channels, heads < HEADS)
    lines = row * HEADS + heads
    exponents = None
    if scales is not None:
        exponents = tl.load(scales + lines * BLOCKS + tl.arange(0, BLOCKS)[None, :], heads < HEADS)
    tl.store(out + lines * DEPTH + channels, dequantised(codes, exponents, HAS_FP8), heads < HEADS)

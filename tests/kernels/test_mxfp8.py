"""The MXFP8 format against its definition, one byte at a time."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import example
from hypothesis import strategies as st

from dsa_kernels.mxfp8 import dequantise, pack_scales, padded_cu_seqlens, quantise, unpack_scales
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import FP8
from tests.kernels.pools import as_bytes, every_other, int32
from tests.properties import for_all

E8M0 = torch.float8_e8m0fnu
pytestmark = pytest.mark.usefixtures("seeded")


def e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    size = (mantissa + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 10)
    return math.nan if code & 127 == 127 else -size if code & 128 else size


MAGNITUDES = [e4m3(code) for code in range(127)]


def defined_block(block):
    """The scale's byte and the 32 codes: the least scale that fits, then the nearest even code."""
    largest = Fraction(max(map(abs, block)))
    scale = next(e for e in range(255) if largest <= 448 * Fraction(2) ** (e - 127))

    def code(value):
        size = abs(value) / 2.0 ** (scale - 127)
        nearest = min(range(127), key=lambda c: (abs(MAGNITUDES[c] - size), c % 2))
        return nearest | 128 * (math.copysign(1, value) < 0)

    return scale, [code(value) for value in block]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_quantising_follows_the_definition(dtype):
    info = torch.finfo(dtype)
    sizes = 2 ** torch.linspace(math.log2(info.tiny) - 6, math.log2(info.max) - 3, 24)
    random = torch.randn(24, 32) * 2.0 ** torch.randint(-14, 1, (24, 32)) * sizes[:, None]
    halfway = (torch.tensor(MAGNITUDES[:-1]) + torch.tensor(MAGNITUDES[1:])) / 2
    ties = torch.nn.functional.pad(halfway.view(6, 21), (0, 11), value=-448.0)
    edges = [0, -0.0, 448, 448 * (1 + info.eps), 256, 511, info.max, info.tiny * info.eps, 1, -3]
    x = torch.cat([random, ties, torch.tensor(edges)[:, None] * torch.linspace(0, 1, 32)]).to(dtype)
    values, scales = quantise(x.view(2, 5, 128))
    assert (values.dtype, values.shape) == (FP8, (2, 5, 128))
    assert (scales.dtype, scales.shape) == (E8M0, (2, 5, 4))
    exponents, codes = zip(*map(defined_block, x.double().tolist()), strict=True)
    assert as_bytes(scales).flatten().tolist() == list(exponents)
    assert_same("codes", as_bytes(values).view(40, 32), torch.tensor(codes))


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(value):
    x = torch.randn(2, 96)
    x[1, 40] = value
    values, scales = quantise(x)
    assert (as_bytes(scales) == 255).nonzero().tolist() == [[1, 1]]
    spoilt = torch.zeros(2, 96, dtype=torch.bool)
    spoilt[1, 32:64] = True
    assert_same("NaN", dequantise(values, scales).isnan(), spoilt)


def test_every_code_dequantises_under_every_scale():
    values = torch.arange(256).byte().repeat(256, 1).view(FP8)
    scales = torch.arange(256).byte()[:, None].expand(-1, 8)
    factors = torch.tensor([2.0 ** (e - 127) for e in range(255)] + [math.nan], dtype=torch.float64)
    expected = factors[:, None] * torch.tensor([e4m3(code) for code in range(256)])
    assert_same("FP64", dequantise(values, scales, torch.float64), expected)
    assert_same("FP32", dequantise(values, scales.view(E8M0)), expected.float())


def defined_tiles(sequences, first_rows, rows):
    """Lay out sequences of scales [tokens, heads, 4], which start at these rows."""
    memory = [0] * (4 * rows)
    for scales, first in zip(sequences, first_rows, strict=True):
        for row, groups in enumerate(scales.reshape(-1, 4).tolist(), first):
            tile, r = divmod(row, 128)
            for g, byte in enumerate(groups):
                memory[512 * tile + (r % 32) * 16 + (r // 32) * 4 + g] = byte
    return torch.tensor(memory, dtype=torch.uint8).view(rows, 4)


def random_scales(*shape):
    return torch.randint(1, 256, (*shape, 4), dtype=torch.uint8)


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (2, 128), (3, 301), (2, 5, 64), (2, 4, 32), (2, 27, 5), (2, 0), (0, 3)],
    ids=str,
)
def test_batched_scales_are_tiled_as_defined(shape):
    scales = random_scales(*shape)
    tiled = pack_scales(every_other(scales).view(E8M0) if scales.numel() else scales.view(E8M0))
    rows = -(-math.prod(shape[1:]) // 128) * 128
    assert (tiled.dtype, tiled.shape, tiled.is_contiguous()) == (E8M0, (shape[0], rows, 4), True)
    for actual, sequence in zip(as_bytes(tiled), scales, strict=True):
        assert_same("bytes", actual, defined_tiles([sequence], [0], rows))
    unpacked = unpack_scales(tiled, scales.shape)
    assert unpacked.dtype == E8M0
    assert_same("unpacked", as_bytes(unpacked), scales)


@pytest.mark.parametrize("heads", [(), (64,), (32,), (5,), (24,)], ids=str)
@for_all(4, lengths=st.lists(st.integers(0, 70), min_size=1, max_size=5))
@example(lengths=[0, 128, 1, 0, 129, 0])
def test_packed_scales_are_tiled_as_defined(heads, lengths):
    cu_seqlens = int32([0, *itertools.accumulate(lengths)])
    total, per_token = int(cu_seqlens[-1]), math.prod(heads)
    scales = random_scales(total + 3, *heads)  # the last tokens belong to no sequence
    spans = [next(n for n in itertools.count(int(x)) if n * per_token % 128 == 0) for x in lengths]
    padded = [0, *itertools.accumulate(spans)]
    assert padded_cu_seqlens(cu_seqlens, per_token).tolist() == padded

    tiled = pack_scales(scales, cu_seqlens)
    assert len(tiled) == 1 and tiled.shape[1] % 128 == 0
    sequences = scales[:total].split(cu_seqlens.diff().tolist())
    first_rows = [token * per_token for token in padded[:-1]]
    assert_same("bytes", tiled[0], defined_tiles(sequences, first_rows, tiled.shape[1]))
    scales[total:] = 0
    assert_same("unpacked", unpack_scales(tiled, scales.shape, cu_seqlens), scales)


def test_scales_that_another_library_padded_further_unpack():
    scales, cu_seqlens, padded = random_scales(140), int32([0, 10, 140]), int32([0, 256, 512])
    tiled = defined_tiles(scales.split([10, 130]), [0, 256], 640)[None]
    tiled[tiled == 0] = 0xFF
    assert_same("unpacked", unpack_scales(tiled, (140, 4), cu_seqlens, padded), scales)


def test_nothing_reads_a_value_on_the_host():
    with torch.device("meta"):
        cu_seqlens = torch.empty(4, dtype=torch.int32)
        values, scales = quantise(torch.empty(50, 32, 128))
        unpacked = unpack_scales(pack_scales(scales, cu_seqlens), scales.shape, cu_seqlens)
        assert dequantise(values, unpacked).shape == (50, 32, 128)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (quantise, [torch.zeros(3, 48)], ValueError, "x needs a multiple of 32 channels"),
        (quantise, [torch.zeros(())], ValueError, "x needs a multiple of 32 channels"),
        (quantise, [zeros(32)], TypeError, "x must be torch.float32"),
        (quantise, [[0.0] * 32], TypeError, "x must be a tensor"),
        (dequantise, [zeros(2, 64).view(FP8), zeros(2, 4)], ValueError, r"shape \[2, 2\]"),
        (pack_scales, [torch.zeros(1, 8, 4)], TypeError, "scales must be torch.float8_e8m0fnu"),
        (pack_scales, [zeros(8, 4)], ValueError, "without cu_seqlens"),
        (pack_scales, [zeros(1, 8, 2)], ValueError, r"scales must be \[B, S, 4\]"),
        (pack_scales, [zeros(1, 8, 2, 4), int32([0, 8])], ValueError, "with cu_seqlens"),
        (pack_scales, [zeros(8, 4), torch.tensor([0, 8])], TypeError, "must be torch.int32"),
        (pack_scales, [zeros(8, 4), int32([0])], ValueError, "length of cu_seqlens"),
        (unpack_scales, [zeros(1, 100, 4), (1, 8, 4)], ValueError, "whole tiles"),
        (unpack_scales, [zeros(1, 128, 4), (1, 3, 64, 4)], ValueError, "tiled must hold"),
        (unpack_scales, [zeros(2, 128, 4), (1, 8, 4)], ValueError, r"tiled must have shape \[1,"),
        (unpack_scales, [zeros(1, 128, 4), (1, 8, 4), None, int32([0, 128])], ValueError, "padded"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)

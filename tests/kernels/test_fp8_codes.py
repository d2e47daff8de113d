"""The portable kernels' E4M3 conversions, against PyTorch's."""

import math

import pytest
import torch
import triton
import triton.language as tl

from dsa_kernels.portable import fp8
from tests.kernels.compare import assert_same

pytestmark = [pytest.mark.interpreted, pytest.mark.only("interpreted", "portable")]


@triton.jit
def decode(codes, values):
    at = tl.arange(0, 256)
    tl.store(values + at, fp8.decode_e4m3(tl.load(codes + at), False))


@triton.jit
def decode_words(codes, values):
    row = tl.arange(0, 32)[:, None]
    words = tl.load(codes.to(tl.pointer_type(tl.uint32)) + row * 8 + tl.arange(0, 8))
    tl.store(values + row * 32 + tl.arange(0, 32), fp8.decode_e4m3_words(words))


@triton.jit
def encode(values, codes):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(codes + at, fp8.encode_e4m3(tl.load(values + at)))


def test_every_code_decodes_exactly(target):
    codes, values = torch.arange(256).to(torch.uint8), torch.zeros(256, dtype=torch.float16)
    decode[(1,)](codes, values)
    assert_same("values", values.cpu(), codes.cpu().view(torch.float8_e4m3fn).half())


def test_every_code_decodes_exactly_in_each_byte_of_a_word(target):
    order = torch.randperm(256).to(torch.uint8)
    codes = torch.cat([order.roll(byte) for byte in range(4)])
    values = torch.zeros(1024, dtype=torch.float16)
    decode_words[(1,)](codes, values)
    assert_same("values", values.cpu(), codes.cpu().view(torch.float8_e4m3fn).half())


def test_every_tie_and_its_neighbours_encode_as_in_pytorch(target):
    upper_halves = torch.arange(-(2**15), 2**15, 4, dtype=torch.int32) << 16
    values = torch.cat([upper_halves - 1, upper_halves, upper_halves + 1]).view(torch.float32)
    codes = torch.zeros(len(values), dtype=torch.uint8)
    encode[(len(values) // 1024,)](values, codes)
    expected = values.cpu().clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert values.isnan().any() and (values == math.inf).any()
    assert_same("codes", codes.cpu().view(torch.float8_e4m3fn).float(), expected)

"""The interpreter and the compile check notice what a GPU would."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from tests.triton_host import interpreted, recorded
from tests.triton_shortcuts import REPLACEMENTS


@triton.jit
def product(left, right, out, first, SIDE: tl.constexpr):
    tile = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    doubled = tl.load(left + tl.multiple_of(first, 8) + tile) * 2
    tl.store(out + tile, tl.dot(doubled, tl.load(right + tile)))


def matrices(side):
    return torch.randint(-30, 30, (3, side, side)).bfloat16().unbind()


def test_bf16_rounds_as_in_pytorch_and_the_compiler_still_works_afterwards(seeded):
    left, right, out = matrices(16)
    with interpreted():
        product[(1,)](left, right, out, 0, 16)
    assert torch.equal(out, (2 * left.float() @ right.float()).bfloat16())
    with recorded(80) as kernels:
        product[(1,)](left, right, out, 0, 16)
    kernels[0].assert_fits()
    assert "mma.sync" in kernels[0].compiled.asm["ptx"]


@pytest.mark.parametrize(("first", "fault"), [(-8, "leaves the arguments"), (3, "not a multiple")])
def test_wild_reads_and_false_hints_are_errors(first, fault):
    with interpreted(), pytest.raises(AssertionError, match=fault):
        product[(1,)](*matrices(16), first, 16)


def test_each_specialisation_is_recorded_once():
    with recorded(89) as kernels:
        for first in (16, 32, 8, 24, 1):
            product[(1,)](*matrices(16), first, 16)
    assert len(kernels) == 3


def test_a_kernel_of_ours_needs_the_prefix_that_memcheck_looks_for(monkeypatch):
    monkeypatch.setattr(product.fn, "__module__", "dsa_kernels.new")
    with recorded(89), pytest.raises(AssertionError, match="would pass over product"):
        product[(1,)](*matrices(16), 0, 16)


def test_a_kernel_that_outgrows_shared_memory_is_refused():
    with recorded(89) as kernels:
        product[(1,)](*matrices(16), 0, 16)
    kernels[0].card = kernels[0].card._replace(shared_bytes=256)
    with pytest.raises(AssertionError, match="product on SM89"):
        kernels[0].assert_fits()


@triton.jit
def mixtures(a, b, number: tl.constexpr, out):
    lanes = tl.arange(0, 8)
    x, y = tl.load(a + lanes)[:, None], tl.load(b + 7 + -1 * lanes)[None, :]
    scalar, mask = tl.load(b), (x < y) & (x >= number) | (x == y) | (y != number) & (x > 0)
    results = (x + y, x - scalar, x * y, x + number, number - x, number * x, mask, x <= y)
    for index in tl.static_range(len(results)):
        tl.store(out + index * 64 + lanes[:, None] * 8 + lanes[None, :], results[index])


@pytest.mark.parametrize("number", [-3, 0.1, 1e-40])
def test_the_shortcuts_change_no_bit(seeded, monkeypatch, number):
    """Later rounds take the shortcuts that the first one found, on numbers that overflow."""
    kinds = torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.int8
    for left, right, largest in itertools.product(kinds, kinds, (2, 2**40)):
        a, b = (torch.randint(-largest, largest, (8,)).to(kind) for kind in (left, right))
        results = torch.zeros(2, 8, 8, 8, dtype=torch.float64)
        for replacements, out in zip(([], REPLACEMENTS), results, strict=True):
            monkeypatch.setattr("tests.triton_host.interpreter.REPLACEMENTS", replacements)
            with interpreted():
                mixtures[(1,)](a, b, number, out)
        assert torch.equal(*results) and results.any(), (left, right, largest)

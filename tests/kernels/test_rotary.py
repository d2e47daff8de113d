"""Rotary embedding, against products of complex numbers in FP64."""

import pytest
import torch

from dsa_kernels import rotary_embedding
from tests.kernels.compare import assert_same, assert_within

pytestmark = pytest.mark.only("reference", "interpreted", "portable")


def oracle(x, turns, interleaved, start):
    channels = start + torch.arange(2 * turns.shape[-1])
    real, imaginary = channels.view(-1, 2).T if interleaved else channels.view(2, -1)
    product = torch.complex(x[..., real], x[..., imaginary]) * turns[:, None]
    return x.index_copy(2, real, product.real).index_copy(2, imaginary, product.imag)


@pytest.mark.interpreted
@pytest.mark.memcheck
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("heads", "width", "start", "rotary", "dtype"),
    [
        (19, 192, 128, 64, torch.bfloat16),
        (3, 128, 0, 64, torch.float16),
        (1, 11, 3, 6, torch.float32),
    ],
)
def test_values_and_gradient(target, interleaved, heads, width, start, rotary, dtype):
    angles, positions = torch.randn(9, rotary), torch.tensor([4, -1, 0, 8, 99])
    memory = torch.full((heads, 5, width + 5), torch.nan, dtype=dtype)
    x = memory[..., 2:-3].transpose(0, 1).normal_().requires_grad_()
    exact_x, dout = x.detach().double().requires_grad_(), torch.randn(width, heads, 5).to(dtype)
    dout = dout.permute(2, 1, 0)
    out = target.call(rotary_embedding, x, positions, angles, interleaved=interleaved, start=start)
    turns = torch.complex(*angles[[4, 0, 0, 8, 8]].double().chunk(2, 1))
    exact = oracle(exact_x, turns, interleaved, start)
    (dx,), (exact_dx,) = (
        torch.autograd.grad(out, x, dout),
        torch.autograd.grad(exact, exact_x, dout),
    )
    for name, found, expected in (("out", out, exact.detach()), ("dx", dx, exact_dx)):
        assert_within(name, found, expected, torch.finfo(dtype).eps / 2 * expected.abs() + 2e-6)


def test_it_traces_whole(target):
    arguments = torch.randn(4, 2, 8), torch.arange(4), torch.randn(4, 8)
    compiled = torch.compile(rotary_embedding, fullgraph=True, backend="aot_eager")
    assert_same("out", target.call(compiled, *arguments), target.call(rotary_embedding, *arguments))


@pytest.mark.parametrize(("shape", "start"), [((0, 4), 0), ((3, 5), 0), ((3, 8), 1)])
def test_angles_that_do_not_fit_are_refused(shape, start):
    with pytest.raises(ValueError, match="angles of shape"):
        rotary_embedding(torch.zeros(1, 1, 8), torch.tensor([0]), torch.zeros(shape), start=start)

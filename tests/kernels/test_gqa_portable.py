"""What only the portable grouped-query kernels have: compiling for each card, splits and FP16."""

import re
from dataclasses import replace

import pytest
import torch

from dsa_kernels import gqa_sparse_attention
from tests.kernels.compile_cases import matrix
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.gqa_problem import GqaProblem, attend
from tests.kernels.pools import int32
from tests.kernels.test_gqa_gradients import check, upstream
from tests.triton_host import interpreted, recorded

portable_only = pytest.mark.only("interpreted", "portable")


def call(problem, layout):
    laid_out = problem.layout(layout)
    return laid_out.operator(**laid_out.arguments, implementation="portable")


def differentiate(problem, grads):
    arguments = problem.contiguous().arguments
    leaves = [arguments[name].requires_grad_() for name in "qkv"]
    results = gqa_sparse_attention(**arguments, implementation="portable")
    return torch.autograd.grad(results, leaves, grads)


@pytest.mark.parametrize(
    ("capability", "use", "heads"),
    matrix(
        [(80, "fp8", (32, 8, 128)), (89, "bf16", (16, 1, 256)), (90, "backward", (9, 3, 64))],
        *(
            (use, heads)
            for use in ("bf16", "fp8", "backward", "deterministic")
            for heads in [(9, 3, 64), (32, 8, 128), (16, 1, 256), (64, 1, 128)]
        ),
    ),
    ids=str,
)
def test_the_kernels_fit(capability, use, heads):
    problem = GqaProblem.random(2, heads, 8, fp8=use == "fp8")
    with recorded(capability) as kernels, deterministic_algorithms(use == "deterministic"):
        if use in ("bf16", "fp8"):
            call(problem, "paged")
        else:
            differentiate(problem, upstream(problem))
    kernel = kernels[-1]
    kernel.assert_fits()
    ptx = kernel.compiled.asm["ptx"]
    assert re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)
    assert not re.search(r"ld\.global\.b(8|16)\b", ptx), "rows lost their alignment"


def test_lengths_never_compile_anything_new():
    def run(requests, k):
        problem = GqaProblem.random(requests, (4, 2, 64), k)
        problem.lengths = problem.ends = int32(torch.arange(requests + 1))[1:]
        call(problem, "paged")
        differentiate(problem, upstream(problem))

    with recorded(80) as kernels:
        run(2, 8)
        run(2, 300)  # split
        warmed = len(kernels)
        for sizes in [(1, 1), (16, 512), (7, 257), (250, 16)]:
            run(*sizes)
    assert "dsa_combine" in [kernel.name for kernel in kernels] and len(kernels) == warmed


@pytest.mark.interpreted
@portable_only
def test_splits_of_which_some_have_no_keys(target):
    problem = GqaProblem.random(3, (2, 1, 64), 520)
    problem.lengths = int32([520, 70, 0])
    problem.check(attend(target, problem.paged()))


@pytest.mark.interpreted
@portable_only
def test_what_hopper_declines(target):
    """FP16, a negative scale, and sizes of blocks and pages that are not powers of two."""
    problem = GqaProblem.random(2, (4, 2, 64), 20, block=3, length=120)
    problem = replace(problem, q=problem.q.half(), kv=problem.kv.half(), scale=-0.1)
    problem.check(attend(target, problem.paged(page=12)))
    check(target, problem)


def test_deterministic_gradients_do_not_depend_on_the_order_of_blocks(seeded):
    problem = GqaProblem.random([0] * 6, (2, 1, 64), 12, length=16)
    grads = upstream(problem)
    # Two queries whose large terms cancel, so that FP32 sums keep what was added after them.
    problem.q[1], problem.indices[1] = problem.q[0], problem.indices[0]
    grads[0][0] *= 2**20
    grads[0][1] = -grads[0][0]

    def v_grad(seed):
        with interpreted(seed=seed):
            return differentiate(problem, grads)[2]

    assert not torch.equal(v_grad(1), v_grad(2))
    with deterministic_algorithms():
        assert torch.equal(v_grad(1), v_grad(2))

"""The order in which blocks run must not reach the portable loss's deterministic gradients."""

import pytest
import torch

from dsa_kernels.loss.call import Student, Support
from dsa_kernels.loss.portable import launch as portable
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.loss_problem import LossProblem
from tests.triton_host import interpreted


@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_the_unrounded_keys_gradient_has_the_same_bits_in_any_order(seeded, form):
    problem = LossProblem.random(form, [20] * {"sparse": 6, "dense": 33}[form], keys=24)
    student = Student(problem.index_q, problem.index_keys, problem.weights)
    support = Support(24, problem.indices, problem.starts, problem.ends)
    score_grad = torch.randn(len(student.q), support.columns if form == "sparse" else 128)  # padded

    def keys_grad(seed):
        total = torch.zeros(24, 128)
        with interpreted(seed=seed):
            portable.indexer_backward(
                student, support, score_grad, torch.empty_like(student.q), total
            )
        return total

    if form == "sparse":  # or the orders would prove nothing
        assert not torch.equal(keys_grad(1), keys_grad(2))
    with deterministic_algorithms():
        first, second = keys_grad(1), keys_grad(2)
    assert first.any() and torch.equal(first, second)

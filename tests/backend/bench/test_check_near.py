import math

import pytest
import torch

from dsa_backend.bench.workload import WrongResultError, check_near


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_equal_results_pass(value, dim):
    exact = torch.full((2, 4), value, dtype=torch.float64)
    check_near("out", exact.float(), exact, 2**-7, dim)
    with pytest.raises(WrongResultError, match="out has a relative error"):
        check_near("out", exact.float() + 0.5, exact, 2**-7, dim)


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_a_degenerate_row_does_not_hide_a_wrong_one(value, dim):
    exact = torch.tensor([[value, value], [1.0, 1.0]], dtype=torch.float64)
    actual = torch.tensor([[0.0, 0.0], [2.0, 2.0]])
    with pytest.raises(WrongResultError):
        check_near("out", actual, exact, 2**-7, dim)

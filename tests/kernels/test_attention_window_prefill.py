"""V4's prefill on Hopper, where windows join the index union and planar pages are dequantised."""

from unittest import mock

import pytest
import torch

from dsa_kernels.jit import driver
from tests.kernels.attention_problem import WindowProblem
from tests.kernels.pools import int32

pytestmark = [pytest.mark.small, pytest.mark.memcheck, pytest.mark.only("emulated", "sm90")]


def check(target, problem, kernel, **layout_options):
    __tracebackhide__ = True
    with mock.patch.object(driver, "run", wraps=driver.run) as run:
        problem.check(target.attend(problem.paged(**layout_options)))
    assert any(kernel in call.args[0].name for call in run.call_args_list)


@pytest.mark.parametrize(
    ("cache", "heads", "k"), [("planar", 8, 20), ("bf16", 13, 0), ("planar", 32, 70)]
)
def test_neighbours_unite_windows_of_any_spacing(target, cache, heads, k):
    count = target.sized(gpu=401, cpu=37)
    problem = WindowProblem.random([0] * count + [1] * count, heads, k, 24, cache=cache)
    ends = torch.arange(2 * count) % 256
    ends[8:16] = torch.arange(8) * 20 + 3  # overlapping, but not adjacent
    ends[16:24] = torch.tensor([30] * 7 + [190])  # with a gap that no query sees
    ends[24:32] = torch.tensor([5, 250, -7, 2**31 - 1, 0, 100, -(2**31), 256])
    problem.ends = int32(ends)
    check(target, problem, "index_union_window", page=2, window_page=16)


@pytest.mark.parametrize("k", [0, 64])
def test_both_planar_caches_are_dequantised(target, k):
    count = target.sized(gpu=400, cpu=72)
    problem = WindowProblem.random([0] * count, 33, k, 100, cache="planar", exponents=(-7, 9))
    problem.selected.q /= 1 << 16
    check(target, problem, "dequantise_planar", page=2, gap=560)


@pytest.mark.parametrize(
    ("heads", "kernel"),
    [(8, "index_union"), (16, "index_union"), (32, "index_union"), (33, "dequantise_planar")],
)
def test_planar_pages_need_no_window(target, heads, kernel):
    count = target.sized(gpu=700, cpu=72)
    problem = WindowProblem.random([0] * count, heads, 64, cache="planar").selected
    check(target, problem, kernel)

"""`tokens_per_request`: a request's speculative tokens share rows, and nothing else."""

import math

import pytest
import torch
from hypothesis import strategies as st

from dsa_kernels.jit import driver
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.pools import as_bytes, int32
from tests.properties import for_all, one_of

pytestmark = [pytest.mark.small, pytest.mark.memcheck]


def speculating(tokens, count, heads, k, **options):
    requests = torch.arange(count) // tokens % 5
    problem = AttentionProblem.random(requests, heads, k, cache="fp8", pattern="shared", **options)
    problem.sink = torch.randn(heads) + 4
    return problem


@pytest.fixture
def attend(target, monkeypatch):
    """Also checks that Hopper took the kernel that unites the lists."""
    names, run = [], driver.run
    monkeypatch.setattr(
        driver, "run", lambda kind, *rest: names.append(kind.name) or run(kind, *rest)
    )

    def call(layout, tokens):
        names.clear()
        result = target.attend(layout, tokens_per_request=tokens)
        assert target.implementation != "sm90" or "queries1" not in names[0], names
        assert target.implementation != "sm90" or "swap" in names[0], names
        return result

    return call


@pytest.mark.parametrize(
    ("tokens", "heads", "width"),
    [
        (2, 16, 576),
        (4, 8, 576),
        *(
            pytest.param(*x, marks=pytest.mark.large)
            for x in ((2, 8, 576), (5, 13, 512), (4, 16, 576), (2, 5, 512), (7, 8, 512))
        ),
    ],
)
@pytest.mark.parametrize("requests", [1, pytest.param(5, marks=pytest.mark.large)])
def test_overlapping_lists(target, attend, requests, tokens, heads, width):
    count, k = target.sized(gpu=(32 * requests * tokens, 2048), cpu=(8, 400))
    problem = speculating(tokens, count, heads, k, width=width)
    problem.q[:, :, 7] *= 300  # so that the maxima keep rising
    problem.check(attend(problem.paged(), tokens))


@for_all(3, data=st.data(), heads=one_of(16, 7), tokens=one_of(2, 4, 6))
def test_untidy_lists_and_a_wrong_hint(target, attend, data, heads, tokens):
    count, k = target.sized(gpu=(211, 1100), cpu=(17, 150))
    problem = speculating(data.draw(one_of(tokens, 5)), count, heads, k)
    lists, dice, length = problem.indices, torch.rand(count, k), problem.rows.shape[1]
    lists[1::4] = lists[1::4].flip(1)
    lists[::3, 1::2] = lists[::3, ::2].clone()
    lists[2::5, -20:] = lists[2::5, :20].clone()
    lists[dice < 0.05], lists[dice > 0.98], lists[dice > 0.99] = -1, length, 2**31 - 1
    problem.lengths = int32(torch.randint(-9, 2 * k, (count,)))
    layout = problem.paged(16)
    layout.arguments["block_table"][0, 1], layout.arguments["requests"][-2] = -1, -1
    lists[(problem.requests == 0)[:, None] & (lists // 16 == 1)], lists[-2] = -1, -1
    problem.check(attend(layout, tokens))


@pytest.mark.parametrize(("tokens", "heads"), [(2, 16), (4, 8)])
def test_a_token_depends_only_on_the_rows_that_it_names(target, attend, tokens, heads):
    count, k = target.sized(gpu=(200, 500), cpu=(24, 100))
    problem = speculating(tokens, count, heads, k)
    problem.stored, harmed = problem.stored.clone(), torch.arange(count) == 3
    problem.q[3, :, 5] = math.nan
    faults = {
        512: torch.tensor([math.inf]),
        524: torch.tensor([math.nan]),
        600: torch.tensor([math.nan] * 2).bfloat16(),
    }
    for token, (at, fault) in zip((0, 5, 10), faults.items(), strict=True):
        own, request = problem.indices[token], problem.requests[token]
        position = own[~torch.isin(own, problem.indices[token ^ 1])][0]
        problem.stored[request, position, at : at + 4] = as_bytes(fault)
        harmed |= (problem.indices == position).any(1) & (problem.requests == request)
    out, lse = attend(problem.paged(), tokens)
    assert not out[harmed].isfinite().all(2).any(), "a fault must show in its own query"
    problem.queries(~harmed).check((out[~harmed], lse[~harmed]))

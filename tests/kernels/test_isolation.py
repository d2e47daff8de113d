"""No request or query changes another's results, whatever its rows and queries hold."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from dsa_kernels import dynamic_mask_attention, sparse_attention
from tests.kernels import dynamic_mask_problem
from tests.kernels.attention_problem import AttentionProblem, WindowProblem
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.indexer_problem import BF16, DTYPE_NAMES, FP8, IndexerProblem
from tests.kernels.pools import as_bytes, int32

pytestmark = [pytest.mark.small, pytest.mark.memcheck]
interpreted = pytest.mark.interpreted


def two_requests(target):
    """Enough for Hopper's index unions, and the second request starts inside a group."""
    first, second = target.sized(gpu=(551, 549), cpu=(35, 34), interpreted=(2, 3))
    return [0] * first + [1] * second


def spoil(stored, where, fault):
    """Make one channel of these rows not finite. An FP8 row's last value channels overflow."""
    if stored.dtype != torch.uint8:
        stored[(*where, 301)] = fault
    elif stored.shape[2] == 584:
        stored[(*where, slice(574, 576))] = as_bytes(torch.tensor([fault]).bfloat16())
    else:
        stored[(*where, slice(524, 528))] = as_bytes(torch.tensor([math.inf]))


def names(problem, request, position):
    counts, _ = problem.counted()
    return ((problem.indices == position) & counts).any(1) & (problem.requests == request)


def untidy(problem):
    count, k = problem.indices.shape
    problem.lengths = int32(torch.randint(2 * k, (count,))).clamp(max=k)
    problem.lengths[-1], problem.indices[::3, 2] = 0, -1
    problem.sink = torch.randn(problem.q.shape[1]) + 3
    return problem


def assert_unharmed(result, harmed, check):
    __tracebackhide__ = True
    assert harmed.any() and not harmed.all()
    assert not result[0][harmed].isfinite().all(2).any(), "a fault must show in its own query"
    check(~harmed, [part[~harmed] for part in result])


@pytest.mark.parametrize(
    ("heads", "cache", "width", "layout", "fault"),
    [
        pytest.param(8, "bf16", 576, "paged", math.inf, marks=interpreted),
        (13, "bf16", 512, "contiguous", math.nan),
        (16, "fp8", 576, "paged", math.inf),
        (32, "fp8", 512, "contiguous", math.inf),
        (16, "planar", 512, "paged", -math.inf),
    ],
)
def test_a_query_depends_only_on_the_rows_that_it_names(target, heads, cache, width, layout, fault):
    options = {"cache": cache, "width": width, "length": 128}
    problem = untidy(AttentionProblem.random(two_requests(target), heads, 20, **options))
    problem.stored = problem.stored.clone()
    problem.lengths[0], problem.indices[-2, 0], problem.lengths[-2] = 20, 77, 5
    spoil(problem.stored, (0, slice(None)), fault)
    spoil(problem.stored, (1, 77), fault)
    harmed = names(problem, 1, 77) | (problem.requests == 0) & problem.counted()[0].any(1)
    result = target.attend(problem.layout(layout))
    assert_unharmed(result, harmed, lambda which, part: problem.queries(which).check(part))


@pytest.mark.parametrize(
    ("heads", "cache", "k"),
    [pytest.param(8, "planar", 9, marks=interpreted), (16, "bf16", 0), (32, "bf16", 9)],
)
def test_a_query_depends_only_on_its_own_window(target, heads, cache, k):
    problem = WindowProblem.random(two_requests(target), heads, k, 12, cache=cache)
    requests = problem.selected.requests
    problem.ends = int32(torch.arange(len(requests)).flip(0) % 200 + 1)
    problem.stored = problem.stored.clone()
    spoil(problem.stored, (0, slice(None)), math.nan)
    spoil(problem.stored, (1, 2), math.inf)
    harmed = (requests == 0) | names(problem.recent(), 1, 2)

    def check(which, part):
        selected = problem.selected.queries(which)
        replace(problem, selected=selected, ends=problem.ends[which]).check(part)

    assert_unharmed(target.attend(problem.paged(page=16, window_page=16)), harmed, check)


@pytest.mark.parametrize(
    ("heads", "width", "deterministic"),
    [pytest.param(8, 576, False, marks=interpreted), (13, 512, True), (32, 576, False)],
)
def test_gradients_reach_only_a_querys_own_rows(target, heads, width, deterministic):
    """A row, a query and an upstream gradient are spoiled, and so is a query without keys."""
    count = target.sized(gpu=599, cpu=21, interpreted=9)
    options = {"cache": "bf16", "width": width, "length": 2048}
    problem = untidy(AttentionProblem.random([0] * count, heads, 12, **options))
    problem.lengths[[1, 3, 4, 6]], problem.indices[1, 0], problem.indices[6] = 12, 77, -1
    arguments, dout = problem.contiguous().arguments, torch.randn(count, heads, 512).bfloat16()
    if heads == 32:
        arguments["lengths"] = problem.lengths = None
        arguments["kv"] = problem.rows[0].clone()

    def gradients():
        leaves = [arguments[name].detach().requires_grad_() for name in ("q", "kv")]
        with deterministic_algorithms(deterministic and target.implementation == "sm90"):
            out, _ = target.call(sparse_attention, **arguments | {"q": leaves[0], "kv": leaves[1]})
            return torch.autograd.grad(out, leaves, dout)

    clean = gradients()
    arguments["kv"][77, 301], arguments["q"][3, 1, 5], dout[4, 2, 9] = math.inf, math.nan, math.inf
    arguments["q"][6], dout[6] = math.nan, math.nan
    queries, rows = names(problem, 0, 77), torch.zeros(2048, dtype=torch.bool)
    queries[[3, 4]] = True
    counts, named = problem.counted()
    rows[named[queries][counts[queries]]] = True
    for name, before, after, harmed in zip(
        ("dQ", "dKV"), clean, gradients(), (queries, rows), strict=True
    ):
        assert_same(f"where {name} is not finite", ~after.flatten(1).isfinite().all(1), harmed)
        # Both are within the tolerance of `test_attention_gradients.py` of one exact result.
        expected = before[~harmed].double()
        tolerance = 2**-7 * (expected.abs() + 4 * before.abs().max())
        assert_within(name, after[~harmed], expected, tolerance)


@interpreted
@pytest.mark.parametrize("layout", ["contiguous", "paged"])
@pytest.mark.parametrize("dtype", [FP8, BF16], ids=DTYPE_NAMES.get)
def test_selection_depends_only_on_a_querys_own_keys(target, dtype, layout):
    ends, requests = [*range(140, 145), *range(60, 67)], [0] * 5 + [1] * 7
    problem = IndexerProblem.random(ends, requests, heads=32, dtype=dtype)
    spoiled = replace(problem, **{n: getattr(problem, n).clone() for n in ("q", "keys", "weights")})
    for part in spoiled.keys[0], spoiled.keys[1, 65:], spoiled.q[7], spoiled.weights[8]:
        part.view(torch.uint8).fill_(0xFF)
    selection = target.select(spoiled.layout(layout), 16, statistics=True)
    unharmed = [5, 6, 9, 10]
    problem.rows(unharmed).check(selection._make(part[unharmed] for part in selection), target)


@interpreted
@pytest.mark.only("reference", "interpreted", "portable")
@pytest.mark.parametrize("causal", [True, False])
def test_dynamic_mask_attention_keeps_sequences_apart(target, causal):
    inputs = dynamic_mask_problem.make_inputs([9, 21, 7], 12, padding=2, dtype=torch.bfloat16)
    attend = functools.partial(target.call, dynamic_mask_attention, causal=causal)
    dout, trained = torch.randn_like(inputs["q"]), ("q", "k", "v", "importance")

    def both_directions():
        leaves = {name: inputs[name].detach().requires_grad_() for name in trained}
        out, lse = attend(**inputs | leaves)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, list(leaves.values()), dout)

    clean = both_directions()
    for tensor in inputs["q"], inputs["k"], inputs["v"], dout:
        tensor[:9], tensor[30:] = math.inf, math.nan
    for name, before, after in zip(("out", "lse", *trained), clean, both_directions(), strict=True):
        assert_same(name, after[9:30], before[9:30])

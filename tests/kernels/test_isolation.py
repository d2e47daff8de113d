"""No request or query changes another's results, whatever its rows and queries hold."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from dsa_kernels import (
    dense_dynamic_mask_attention,
    dynamic_mask_attention,
    gqa_sparse_attention,
    indexer_loss,
    sparse_attention,
)
from tests.kernels import dynamic_mask_problem
from tests.kernels.attention_problem import AttentionProblem, WindowProblem
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.gqa_problem import GqaProblem
from tests.kernels.indexer_problem import BF16, DTYPE_NAMES, FP8, IndexerProblem
from tests.kernels.loss_problem import STUDENT, LossProblem
from tests.kernels.pools import as_bytes, int32

pytestmark = [pytest.mark.small, pytest.mark.memcheck]
interpreted = pytest.mark.interpreted
HUGE = 2.0**126  # finite, but not when multiplied by 8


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


def gradients_of(target, operator, arguments, trained, upstream, deterministic=False):
    leaves = {name: arguments[name].detach().requires_grad_() for name in trained}
    with deterministic_algorithms(deterministic):
        result = target.call(operator, **arguments | leaves)
        result = result[0] if isinstance(result, tuple) else result
        grads = torch.autograd.grad(result, list(leaves.values()), upstream)
    return {"out": result.detach()} | dict(zip(trained, grads, strict=True))


def assert_contained(clean, found, harmed, shown=None):
    """Results that are not `harmed` stay as they were, and those in `shown` are not finite."""
    __tracebackhide__ = True
    for name, where in harmed.items():
        assert not where.all(), f"nothing of {name} is left to compare"
        # Both are within the gradient tests' tolerance of one exact result.
        expected = clean[name][~where].double()
        tolerance = 2**-7 * (expected.abs() + 4 * expected.abs().max())
        assert_within(name, found[name][~where], expected, tolerance)
    for name, where in (shown or {}).items():
        finite = found[name].isfinite().reshape(*where.shape, -1).all(-1)
        assert where.any() and not finite[where].any(), f"a fault must show in its own {name}"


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
    [
        pytest.param(8, 576, False, marks=interpreted),
        pytest.param(13, 512, True, marks=interpreted),
        (32, 576, False),
    ],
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

    call = target, sparse_attention, arguments, ("q", "kv"), dout, deterministic
    clean = gradients_of(*call)
    arguments["kv"][77, 301], arguments["q"][3, 1, 5], dout[4, 2, 9] = math.inf, math.nan, math.inf
    arguments["q"][6], dout[6] = math.nan, math.nan
    queries, rows = names(problem, 0, 77), torch.zeros(2048, dtype=torch.bool)
    queries[[3, 4]] = True
    counts, named = problem.counted()
    rows[named[queries][counts[queries]]] = True
    harmed = {"q": queries, "kv": rows}
    assert_contained(clean, gradients_of(*call), harmed, harmed)


@pytest.mark.parametrize(
    ("heads", "deterministic"), [(8, False), (13, False), (32, False), (8, True)]
)
def test_faults_that_leave_every_output_finite_reach_no_neighbour(target, heads, deterministic):
    """One row gives logits of -inf. Another overflows dP, but only where it is not named."""
    count = target.sized(gpu=599, cpu=21, interpreted=5)
    problem = AttentionProblem.random([0] * count, heads, 12, cache="bf16", length=2048)
    problem.indices[1, 0], problem.indices[2, 0] = 77, 78
    problem.q[:, :, 301], problem.q[:, :, 575], problem.q[:, :, 512] = 0, -1, 1
    arguments, dout = problem.contiguous().arguments, torch.randn(count, heads, 512).bfloat16()
    first, second = names(problem, 0, 77), names(problem, 0, 78)
    dout[:, :, 301] = 8.0 * ~second[:, None]
    rows = torch.zeros(2048, dtype=torch.bool)
    rows[problem.indices[first].long()] = True
    if deterministic and target.implementation == "portable":  # the bound on their terms overflows
        rows[problem.indices[second].long()] = True
    call = target, sparse_attention, arguments, ("q", "kv"), dout, deterministic
    clean = gradients_of(*call)
    arguments["kv"][77, 575], arguments["kv"][77, 512] = math.inf, -math.inf
    arguments["kv"][78, 301] = HUGE
    found = gradients_of(*call)
    assert found["out"].isfinite().all()
    assert_contained(clean, found, {"q": first | second, "kv": rows})


@interpreted
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("fault", ["not finite", "large", "overflow"])
def test_grouped_query_gradients_reach_only_a_querys_own_rows(target, fault, deterministic):
    count = target.sized(gpu=299, cpu=21, interpreted=6)
    problem = GqaProblem.random([0] * count, (8, 2, 64), 12, length=1024, per_head=True)
    problem.indices[1, 0, 0], problem.indices[2, 1, 0], problem.indices[3, 1] = 77, 78, -1
    arguments, dout = problem.contiguous().arguments, torch.randn_like(problem.q)
    lists = (problem.indices == 77).any(2) & (torch.arange(2) == 0)  # [queries, KV heads]
    dout[:, :4, 9] = 8.0 * ~lists[:, :1]
    call = target, gqa_sparse_attention, arguments, "qkv", dout, deterministic
    clean = gradients_of(*call)
    if fault == "not finite":
        arguments["v"][77, 0, 9], arguments["k"][78, 1, 3] = math.inf, math.nan
        arguments["q"][4, 1, 5], dout[5, 6, 0], arguments["q"][3, 4:] = math.nan, math.inf, math.nan
        lists[:, 1] = (problem.indices[:, 1] == 78).any(1)
        lists[4, 0] = lists[5, 1] = True
    elif fault == "large":
        dout[:, :4][lists[:, 0]] *= 2.0**80
    else:
        arguments["v"][77, 0, 9] = HUGE
    rows = torch.zeros(1024, 2, dtype=torch.bool)
    if fault != "overflow" or deterministic:
        rows[problem.indices[lists].long(), lists.nonzero()[:, 1:]] = True
    harmed = {"q": lists.repeat_interleave(4, 1), "k": rows, "v": rows}
    shown = {"k": rows} if fault == "not finite" else None
    assert_contained(clean, gradients_of(*call), harmed, shown)


@interpreted
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("form", ["sparse", "dense"])
def test_the_loss_of_a_query_reaches_only_its_own_keys(target, form, deterministic):
    """Queries 0 to 5 each meet one fault. The gradient of the next one's loss is only large."""
    problem = LossProblem.random("dense", [9] * 10, keys=90)
    problem.starts = int32(torch.arange(10) * 9)
    problem.ends = problem.starts + 9
    if form == "sparse":
        problem.indices = int32(torch.arange(90).view(10, 9))
        problem.starts = problem.ends = None
    arguments = {
        name: x.detach() if torch.is_tensor(x) else x for name, x in problem.arguments().items()
    }
    call = target, indexer_loss, arguments, STUDENT, problem.upstream, deterministic
    clean = gradients_of(*call)
    for query, name in enumerate(("index_q", "weights", "q", "index_keys", "kv")):
        arguments[name][query if query < 3 else 9 * query] = math.nan
    problem.upstream[5], problem.upstream[6] = math.inf, 2.0**80
    queries, keys = torch.arange(10), torch.arange(90) // 9
    harmed = dict.fromkeys(clean, queries < 7) | {"index_keys": keys < 7}
    assert_contained(clean, gradients_of(*call), harmed, {"index_keys": keys < 6})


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


@interpreted
@pytest.mark.only("reference", "interpreted", "portable")
@pytest.mark.parametrize(("mask", "softcap"), [("causal", 0.0), ("causal", 9.0), ("dense", 0.0)])
def test_dynamic_mask_attention_keeps_a_sequences_queries_apart(target, mask, softcap):
    """Keys and queries are spoiled in the middle of a tile. So are keys that have no weight."""
    length, keep = 200, 8
    inputs = dynamic_mask_problem.make_inputs([length], keep, kind="rising", dtype=torch.bfloat16)
    weightless = [0, 1, 2, 150]
    inputs["importance"][weightless] = -math.inf
    kept = dynamic_mask_problem.kept_keys(**inputs)[0]
    (q, k, v), dout = (inputs[name] for name in "qkv"), torch.randn_like(inputs["q"])
    dout[:, :, 9] = 8.0 * ~kept[:, 140, None]

    def attend(q, k, v, importance, **options):
        if mask == "causal":
            return dynamic_mask_attention(
                q, k, v, importance, keep, inputs["cu_seqlens"], **options
            )
        pairs = importance.T[None, :, None], kept[None, None]
        return dense_dynamic_mask_attention(q[None], k[None], v[None], *pairs, **options)[0][0]

    trained = ("q", "k", "v", "importance")
    arguments = {name: inputs[name] for name in trained} | {"softcap": softcap}
    clean = gradients_of(target, attend, arguments, trained, dout)
    k[weightless] = v[weightless] = q[:3] = math.nan
    v[20, 0, 3], k[50, 0, 3], v[140, 0, 9] = math.inf, math.nan, HUGE
    q[80, 1, 0], dout[110, 0, 0] = math.inf, math.nan
    outputs = kept[:, [20, 50, 140]].any(1) | (torch.arange(length) == 80)
    queries = outputs | (torch.arange(length) == 110)
    keys = kept[queries].any(0)
    harmed = {"out": outputs, "q": queries} | dict.fromkeys(trained[1:], keys)
    shown = {"out": kept[:, [20, 50]].any(1), "q": kept[:, [20, 50]].any(1), "k": kept[110]}
    found = gradients_of(target, attend, arguments, trained, dout)
    assert_contained(clean, found, harmed, shown)

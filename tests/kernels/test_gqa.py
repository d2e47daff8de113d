"""Grouped-query sparse attention against FP64, in decode's shapes and in prefill's."""

import contextlib
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsa_kernels import gqa_sparse_attention, paged_gqa_sparse_attention
from tests.kernels.compare import assert_same
from tests.kernels.gqa_problem import GqaProblem, attend
from tests.kernels.pools import BEYOND_32_BITS, int32, with_row_stride
from tests.kernels.test_engine_contracts import captured

pytestmark = [pytest.mark.small, pytest.mark.interpreted]
large, memcheck = pytest.mark.large, pytest.mark.memcheck
phases = pytest.mark.parametrize("phase", ["decode", "prefill"])


def batch(target, phase):
    """Each query's request. Prefill has enough queries for neighbours to share their rows."""
    if phase == "decode":
        return torch.tensor([2, 0, 1])
    sizes = target.sized(gpu=[301, 3, 126], cpu=[21, 3, 14], interpreted=[3, 2])
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


@memcheck
@phases
@pytest.mark.parametrize("heads", [(8, 2, 128), (9, 3, 64), (16, 1, 256)], ids=str)
@pytest.mark.parametrize("cache", ["contiguous", "bf16", "fp8"])
def test_every_width_and_cache(target, phase, heads, cache):
    k = target.sized(gpu=700, cpu=150)
    problem = GqaProblem.random(batch(target, phase), heads, k, fp8=cache == "fp8", lists="shared")
    problem.check(
        attend(target, problem.contiguous() if cache == "contiguous" else problem.paged())
    )


@memcheck
@phases
@pytest.mark.parametrize("group", [1, 5, 17, 64, 130])
def test_any_group_size(target, phase, group):
    problem = GqaProblem.random(batch(target, phase), (2 * group, 2, 64), 40)
    problem.check(attend(target, problem.paged(heads_first=True)))


@memcheck
@phases
@pytest.mark.parametrize("layout", ["contiguous", "paged"])
@pytest.mark.parametrize(("block", "per_head"), [(1, True), (4, False), (24, True), (32, True)])
def test_lists_of_blocks_and_of_each_head(target, phase, layout, block, per_head):
    requests = batch(target, phase)
    problem = GqaProblem.random(requests, (8, 2, 64), 9, block=block, per_head=per_head)
    problem.ends = int32(torch.randint(-1, problem.kv.shape[1] + 9, requests.shape))
    problem.lengths = int32(torch.randint(5, 11, problem.indices.shape[:-1]))
    problem.indices[1, ..., :3] = int32([2**31 - 1, -(2**31), 2**30 + 1])
    with target.may_refuse() if block == 24 else contextlib.nullcontext():
        problem.check(attend(target, problem.layout(layout)))


@memcheck
@phases
@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_entries_that_are_skipped_repeated_or_out_of_order(target, phase, layout):
    requests = batch(target, phase)
    problem = GqaProblem.random(requests, (8, 2, 128), 140)
    problem.indices = problem.indices[:, torch.randperm(140)]
    problem.indices[:, 3::7], problem.indices[:, 5::31] = -1, problem.kv.shape[1]
    problem.indices[1, 100:] = problem.indices[1, :40].clone()
    problem.lengths = int32(torch.randint(141, requests.shape))
    problem.lengths[:3] = int32([-4, 1000, 1])
    problem.check(attend(target, problem.layout(layout)))


@memcheck
@phases
def test_requests_and_pages_that_do_not_exist_hide_their_keys(target, phase):
    problem = GqaProblem.random(batch(target, phase), (8, 2, 64), 100)
    layout = problem.paged(page=32, gap=48)
    table, requests = layout.arguments["block_table"], layout.arguments["requests"]
    table[:, 1], table[:, 4] = -1, len(layout.arguments["k_pages"])
    requests[0], requests[2] = -1, len(table)
    problem.indices[(problem.indices // 32 == 1) | (problem.indices // 32 == 4)] = -1
    problem.indices[[0, 2]] = -1
    problem.check(attend(target, layout))


@phases
def test_strided_arguments(target, phase):
    problem = GqaProblem.random(batch(target, phase), (4, 2, 64), 70)
    layout = problem.contiguous()
    q = torch.cat([problem.q, problem.q * math.nan], 1)[:, :4]
    indices = with_row_stride(layout.arguments["indices"], 3, 0)
    problem.check(attend(target, layout, q=q, indices=indices, v=layout.arguments["v"].clone()))


@phases
def test_logits_that_rise_or_fall_steeply(target, phase):
    problem = GqaProblem.random(batch(target, phase), (4, 1, 64), 300)
    problem.q[:, :, 0] = torch.tensor([30.0, -30, 0, 3])
    problem.kv[:, :, 0, 0, 0] = torch.linspace(-40, 40, problem.kv.shape[1])
    problem.check(attend(target, problem.paged()))


@memcheck
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_row_depends_only_on_the_rows_that_it_names(target, value, fp8):
    problem = GqaProblem.random(batch(target, "prefill"), (32, 2, 64), 30, fp8=fp8)
    layout = problem.paged()
    clean = attend(target, layout)
    position = int(problem.indices[0, 0])
    page = layout.arguments["block_table"][0, position // 16]
    for name in ("k_pages", "v_pages"):
        layout.arguments[name][page, position % 16] = torch.tensor(value).to(problem.kv.dtype)
    spared = (problem.requests != 0) | (problem.indices != position).all(1)
    out, lse = attend(target, layout)
    assert_same("out", out[spared], clean[0][spared])
    assert_same("lse", lse[spared], clean[1][spared])
    assert fp8 or not out[~spared].isfinite().any()


@settings(
    max_examples=6,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    sizes=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    group=st.integers(1, 20),
    k=st.integers(1, 140),
    page=st.sampled_from([1, 16, 128]),
    per_head=st.booleans(),
)
@pytest.mark.only("reference", "emulated", "sm90", "portable")
def test_any_shape(target, sizes, group, k, page, per_head):
    sizes = torch.tensor(sizes) * target.sized(gpu=13, cpu=1)
    requests = torch.arange(len(sizes)).repeat_interleave(sizes)
    problem = GqaProblem.random(requests, (2 * group, 2, 64), k, per_head=per_head)
    problem.check(attend(target, problem.paged(page)))


@pytest.mark.only("emulated", "sm90", "portable")
def test_lists_that_span_a_long_context(target):
    """The index union takes several passes: over a wide range, and over many distinct rows."""
    count, k = target.sized(gpu=(512, 2048), cpu=(13, 40))
    problem = GqaProblem.random([0] * count, (2, 1, 64), k, length=300_032)
    problem.check(attend(target, problem.paged(page=256)))


@large
@pytest.mark.parametrize("lists", ["uniform", "shared"])
@pytest.mark.parametrize("heads", [(32, 8, 128), (16, 1, 128), (9, 3, 64)], ids=str)
def test_a_real_prefill(target, heads, lists):
    problem = GqaProblem.random([0] * 1100, heads, 2048, length=32768, lists=lists)
    problem.check(attend(target, problem.paged()))


@large
@pytest.mark.parametrize("count", [1, 16, 70, 300])
def test_a_real_decode_step(target, count):
    problem = GqaProblem.random(count, (32, 8, 128), 2048, length=2560)
    problem.lengths = int32(torch.randint(1500, 2600, (count,)))
    problem.check(attend(target, problem.paged()))


@large
@phases
@pytest.mark.parametrize("layout", ["contiguous", "paged"])
def test_rows_beyond_4_gib(target, phase, layout):
    problem = GqaProblem.random(batch(target, phase), (8, 2, 128), 100)
    problem.check(attend(target, problem.layout(layout, offset=BEYOND_32_BITS)))


@phases
@pytest.mark.only("reference", "sm90", "portable")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_replays_with_other_lengths(target, phase, compiled):
    problem = GqaProblem.random(batch(target, phase), (8, 2, 64), 200)
    arguments = problem.paged().arguments
    problem.lengths = arguments["lengths"] = int32(torch.full_like(problem.requests, 200))

    def step():
        return paged_gqa_sparse_attention(**arguments, implementation=target.implementation)

    if compiled:
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    replay = captured(target, step)
    for most in (200, 1, 70):
        problem.lengths.random_(most + 1)
        with target.as_a_user():
            result = replay()
        problem.check(result)


@pytest.mark.parametrize(("queries", "rows", "k"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
def test_nothing_to_attend_to(target, queries, rows, k):
    q = torch.randn(queries, 4, 64).bfloat16().requires_grad_()
    kv = torch.randn(rows, 2, 64).bfloat16().requires_grad_()
    out, lse = target.call(gqa_sparse_attention, q, kv, kv, int32(torch.zeros(queries, k)), 0.1)
    out.sum().backward()
    assert (lse == -math.inf).all()
    assert not (out.any() or q.grad.any() or kv.grad.any())


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("q", lambda q: q[:, :, :32], "q must be 64, 128 or 256 wide"),
        ("q", lambda q: q[:, :3], "2 heads of k_pages must divide q's 3"),
        ("v_pages", lambda v: v[1:], "v_pages must have shape"),
        ("k_pages", lambda k: k.float(), "k_pages must be"),
        ("indices", lambda x: x[:, None].expand(-1, 3, -1), "indices must have shape"),
        ("lengths", lambda _: int32(torch.zeros(3, 2)), "lengths must have shape"),
        ("block", lambda _: 0, "block must be at least 1"),
        ("block", lambda _: 10**9, "block=1000000000"),
        ("k_scale", lambda _: None, "both k_scale and v_scale"),
        ("v_scale", lambda _: torch.ones(3), "v_scale must have shape"),
    ],
)
def test_a_wrong_argument_is_named(name, wrong, message):
    arguments = GqaProblem.random(3, (4, 2, 64), 8, fp8=True).paged().arguments
    arguments[name] = wrong(arguments[name])
    with pytest.raises((TypeError, ValueError), match=message):
        paged_gqa_sparse_attention(**arguments)

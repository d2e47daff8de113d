"""`indexer_loss` with a grouped-query teacher."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsa_kernels import indexer_loss
from dsa_kernels.loss import divergence
from dsa_kernels.loss.portable import launch as portable
from tests.kernels.compare import assert_same
from tests.kernels.compile_cases import matrix
from tests.kernels.loss_problem import STUDENT, LossProblem
from tests.kernels.pools import int32
from tests.kernels.test_loss import COUNTS, both_forms, run
from tests.triton_host import interpreted, recorded

# On Hopper these run Triton's kernels, which the emulator cannot.
pytestmark = pytest.mark.only("reference", "interpreted", "sm90", "portable")
in_triton = pytest.mark.interpreted


def grouped(form, counts=COUNTS, *, heads=6, kv_heads=2, width=64, index_heads=8, **options):
    sizes = {"heads": heads, "kv_heads": kv_heads, "width": width, "index_heads": index_heads}
    return LossProblem.random(form, counts, **sizes, **options)


@pytest.mark.memcheck
@both_forms
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "index_heads"),
    [
        pytest.param(9, 3, 64, 8, marks=in_triton),
        (32, 8, 128, 8),
        (16, 1, 128, 4),
        pytest.param(2, 2, 256, 3, marks=in_triton),
    ],
)
def test_loss_and_gradients(target, form, heads, kv_heads, width, index_heads):
    problem = grouped(form, heads=heads, kv_heads=kv_heads, width=width, index_heads=index_heads)
    problem.check(run(target, problem))


@pytest.mark.large
@both_forms
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 64), (32, 8, 128), (8, 2, 256)])
def test_full_size_layers(target, form, heads, kv_heads, width):
    problem = grouped(form, range(1, 2100), heads=heads, kv_heads=kv_heads, width=width)
    if form == "dense":
        problem = replace(problem, starts=problem.starts * 0, ends=problem.ends - problem.starts)
    problem.check(run(target, problem))


@st.composite
def ranges(draw):
    """A sorted subset of packed documents' tokens, with a few ranges changed at will."""
    lengths = draw(st.lists(st.integers(2, 140), min_size=1, max_size=3))
    firsts = [sum(lengths[:at]) for at, length in enumerate(lengths) for _ in range(length)]
    rows = [(first, token + 1) for token, first in enumerate(firsts)][:: -draw(st.integers(1, 3))]
    bound = st.integers(-5, len(firsts) + 5)
    for row in draw(st.lists(st.integers(1, len(rows)), max_size=4)):
        rows.insert(row, (draw(bound), draw(bound)))
    return len(firsts), rows[::-1]


@in_triton
@settings(
    max_examples=4,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(ranges())
def test_any_ranges(target, drawn):
    keys, rows = drawn
    problem = grouped("dense", [1] * len(rows), keys=keys, heads=2, kv_heads=1, index_heads=2)
    problem.starts, problem.ends = int32(rows).T
    problem.check(run(target, problem))


def test_hoppers_tiles_over_several_chunks_and_splits(seeded, monkeypatch):
    monkeypatch.setattr(divergence, "_CPU_CHUNK_SCORES", 260 * 2100 // portable.CHUNK_GROWTH)
    problem = grouped("dense", [2100, *[70] * 269], keys=2100, heads=2, kv_heads=2, index_heads=1)
    problem.starts[1:], problem.ends[1:] = 1900, int32(torch.arange(269) // 2 + 1950)
    with interpreted(90, multiprocessors=8):
        problem.check(problem.run(implementation="portable"))


@in_triton
@both_forms
def test_strided_inputs_a_given_lse_and_a_negative_scale(target, form):
    problem = replace(grouped(form, [0, 70, 3], heads=4, index_heads=2), scale=-0.3)
    lse = (problem.logits() + problem.multiplicity().log()).logsumexp(2).T.float()
    arguments = problem.arguments()
    heads_first = {
        x: arguments[x].transpose(0, 1).contiguous().transpose(0, 1) for x in ("q", "kv")
    }
    problem.check(run(target, problem, **heads_first, lse=lse))


@in_triton
@pytest.mark.parametrize("name", [*STUDENT, "q", "kv"])
def test_a_nan_spoils_the_rows_that_see_it_and_no_others(target, name):
    problem = grouped("dense", [9, 9], keys=30, heads=2, index_heads=2)
    problem.starts, problem.ends = int32([0, 1]), int32([9, 9])
    clean = run(target, problem)
    getattr(problem, name)[0] = torch.nan
    loss, q_grad, keys_grad, weights_grad = run(target, problem)
    assert keys_grad[:9].isnan().any()
    for spoiled, before in [(loss, clean[0]), (q_grad, clean[1]), (weights_grad, clean[3])]:
        assert spoiled[0].isnan().all()
        assert_same("the other row", spoiled[1], before[1])


@both_forms
def test_torch_compile_traces_it_whole(target, form):
    torch.compiler.reset()
    compiled = torch.compile(indexer_loss, backend="aot_eager", fullgraph=True, dynamic=True)
    problem = grouped(form)
    problem.check(problem.run(partial(target.call, compiled)))


@pytest.mark.parametrize(
    ("capability", "heads", "kv_heads", "width"),
    matrix([(90, 9, 3, 64), (80, 32, 8, 128)], (9, 3, 64), (32, 8, 128), (8, 2, 256), (4, 4, 128)),
)
def test_the_dense_kernels_fit_and_lengths_compile_nothing(capability, heads, kv_heads, width):
    with recorded(capability) as kernels:
        for counts in ([5, 5], [1], [200] * 16):
            problem = grouped("dense", counts, heads=heads, kv_heads=kv_heads, width=width)
            problem.run(implementation="portable")
    assert len(kernels) == 7
    for kernel in kernels:
        kernel.assert_fits()


@pytest.mark.parametrize(
    ("q", "kv", "message"),
    [
        ((2, 6, 96), (44, 2, 96), "q must be 64, 128 or 256 wide"),
        ((2, 6, 576), (44, 1, 576), "q must be 64, 128 or 256 wide"),
        ((2, 6, 64), (44, 4, 64), "kv's 4 heads must divide q's 6"),
        ((2, 6, 64), (44, 0, 64), "KV heads must be at least 1"),
        ((2, 0, 64), (44, 2, 64), "attention heads must be at least 1"),
        ((2, 6, 64), (44, 2, 128), r"kv must have shape \[44, \*, 64\]"),
        ((2, 6, 64), (44, 64), r"kv must have shape \[44, \*, 64\]"),
        ((3, 6, 64), (44, 2, 64), r"q must have shape \[2, "),
    ],
)
def test_bad_shapes_are_named(seeded, q, kv, message):
    change = {"q": torch.zeros(q).bfloat16(), "kv": torch.zeros(kv).bfloat16()}
    with pytest.raises(ValueError, match=message):
        indexer_loss(**grouped("sparse", [4, 4]).arguments() | change)


@both_forms
def test_the_oracle_rejects_heads_in_the_wrong_groups(seeded, form):
    problem = grouped(form)
    with pytest.raises(AssertionError, match="wrong"):
        problem.check(replace(problem, q=problem.q.roll(1, 1)).run())

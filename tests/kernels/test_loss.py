"""`indexer_loss` and its gradients against FP64 autograd through dense matrices."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from dsa_kernels import indexer_loss, indexer_topk, sparse_attention
from dsa_kernels.loss import divergence, reference
from dsa_kernels.runtime.dispatch import UnavailableError
from tests.kernels.compare import assert_same
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.loss_problem import STUDENT, LossProblem
from tests.kernels.pools import int32

COUNTS = [0, 1, 65, 200, 200, 0, 64]
both_forms = pytest.mark.parametrize("form", ["sparse", "dense"])


def run(target, problem, **options):
    return problem.run(partial(target.call, indexer_loss), **options)


def on_every_cpu_target(test):
    return pytest.mark.small(pytest.mark.interpreted(test))


def check_sizes(target, form, dtype, width, heads, index_heads):
    sizes = {"width": width, "heads": heads, "index_heads": index_heads}
    problem = LossProblem.random(form, COUNTS, dtype=dtype, **sizes)
    result = run(target, problem)
    problem.check(result)
    assert result[0].dtype == problem.weights.dtype
    assert (result[0][[0, 5]] == 0).all() and (result[0][2:5] > 0).all()


@pytest.mark.small
@pytest.mark.memcheck
@both_forms
@pytest.mark.parametrize(
    ("width", "heads", "index_heads"),
    [
        pytest.param(576, 32, 64, marks=pytest.mark.interpreted),
        (512, 128, 32),
        (576, 72, 5),
        pytest.param(512, 3, 17, marks=pytest.mark.interpreted),
    ],
)
def test_loss_and_gradients(target, form, width, heads, index_heads):
    check_sizes(target, form, torch.bfloat16, width, heads, index_heads)


@both_forms
@pytest.mark.parametrize(
    ("dtype", "width", "heads", "index_heads"),
    [
        (torch.bfloat16, 576, 130, 70),
        (torch.float16, 576, 1, 1),
        (torch.float32, 512, 24, 5),
        (torch.float64, 576, 8, 32),
    ],
    ids=str,
)
def test_types_and_sizes_that_kernels_may_decline(target, form, dtype, width, heads, index_heads):
    with target.may_refuse():
        check_sizes(target, form, dtype, width, heads, index_heads)


@both_forms
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.bfloat16, marks=pytest.mark.small),
        pytest.param(torch.float64, marks=pytest.mark.only("reference")),
    ],
    ids=str,
)
def test_logits_near_100(target, form, dtype):
    problem = LossProblem.random(form, COUNTS, dtype=dtype)
    problem = replace(problem, scale=1.5, weights=problem.weights * 80)
    problem.check(run(target, problem))


@on_every_cpu_target
@pytest.mark.memcheck
@both_forms
def test_few_queries_with_many_keys(target, form):
    """The kernels split such queries' columns among blocks."""
    index_heads = target.sized(gpu=16, cpu=16, interpreted=2)
    problem = LossProblem.random(form, [3100, 70, 0], heads=16, index_heads=index_heads)
    problem.check(run(target, problem))


@pytest.mark.large
@both_forms
def test_full_size_layers(target, form):
    counts = torch.randint(1800, 2049, (300,)).tolist()
    problem = LossProblem.random(form, counts, keys=3000, heads=128, index_heads=64)
    problem.check(run(target, problem))


@on_every_cpu_target
@pytest.mark.memcheck
@both_forms
@pytest.mark.parametrize("loss_scale", [1e-20, 1e20])
def test_deterministic_gradients_are_right_at_any_loss_scale(target, form, loss_scale):
    index_heads = target.sized(gpu=32, cpu=32, interpreted=4)
    problem = LossProblem.random(form, COUNTS, index_heads=index_heads)
    problem.upstream *= loss_scale
    with deterministic_algorithms():
        result = run(target, problem)
    problem.check(result)


@both_forms
def test_many_tiles_and_chunks(target, form, monkeypatch):
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(divergence, f"_{device}_CHUNK_SCORES", 7 * 1200)
        monkeypatch.setattr(reference, f"_{device}_TILE", (512, 1 << 18))
    counts = [511, 512, 513, 1100, *torch.randint(1100, (14,)).tolist()]
    problem = LossProblem.random(form, counts, keys=1200, heads=4, index_heads=4)
    problem.check(run(target, problem))


@on_every_cpu_target
@pytest.mark.memcheck
def test_invalid_entries_are_skipped_and_duplicates_count_twice(target):
    problem = LossProblem.random("sparse", [128] * 4)
    problem.indices[0, :64], problem.indices[1, ::3] = -1, len(problem.kv)
    problem.indices[2, :2] = int32([2**31 - 1, -(2**31)])
    problem.indices[3, 100:] = problem.indices[3, :28].clone()
    problem.check(run(target, problem))


@on_every_cpu_target
@pytest.mark.memcheck
def test_ranges_are_clamped(target):
    problem = LossProblem.random("dense", [1] * 4, keys=50)
    problem.starts, problem.ends = int32([-9, 30, 20, 70]), int32([10, 2**31 - 1, 15, 90])
    problem.check(run(target, problem))


@pytest.mark.small
@both_forms
def test_queries_may_be_a_pair_and_the_teacher_is_detached(target, form):
    problem = LossProblem.random(form, COUNTS)
    teacher = {name: problem.arguments()[name] for name in ("q", "kv")}
    problem.check(run(target, problem, q=teacher["q"].split([512, 64], 2), kv=teacher["kv"]))
    assert teacher["q"].grad is None and teacher["kv"].grad is None
    frozen = {name: getattr(problem, name) for name in STUDENT}
    assert not indexer_loss(**problem.arguments() | frozen).requires_grad


@pytest.mark.small
@both_forms
def test_inputs_are_kept_and_a_graph_can_be_walked_twice(target, form):
    problem = LossProblem.random(form, COUNTS)
    arguments = problem.arguments()
    loss = target.call(indexer_loss, **arguments)
    for _ in range(2):
        student = [arguments[name] for name in STUDENT]
        grads = torch.autograd.grad(loss, student, problem.upstream, retain_graph=True)
        problem.check((loss.detach(), *grads))
    for name, before in problem.arguments().items():
        if torch.is_tensor(before):
            assert_same(name, arguments[name].detach(), before.detach())


def test_the_statistics_of_selection_and_attention_are_reused(target, monkeypatch):
    dense = LossProblem.random("dense", COUNTS)
    inputs = (dense.index_q, dense.index_keys, dense.weights, dense.starts, dense.ends)
    selection = target.call(indexer_topk, *inputs, 128, return_softmax=True)
    problem = replace(dense, indices=selection.indices, starts=None, ends=None)
    q = problem.q.clone().requires_grad_()
    options = {"sink": torch.randn(8) + 4}  # which the LSE, and so the loss, leaves out
    lse = target.call(sparse_attention, q, problem.kv, problem.indices, 0.07, **options)[1]
    for step in ("attention_lse", "indexer_scores"):
        monkeypatch.delattr(reference, step)
    problem.check(run(target, problem, lse=lse, softmax=selection.softmax))
    assert q.grad is None


def test_the_dense_loss_reuses_an_lse(target, monkeypatch):
    problem = LossProblem.random("dense", COUNTS)
    logits = problem.scale * problem.q.double() @ problem.kv.double().T
    lse = (logits + problem.multiplicity().log()[:, None]).logsumexp(2).float()
    monkeypatch.delattr(reference, "attention_lse")
    problem.check(run(target, problem, lse=lse))


def test_a_softmax_that_underflowed_keeps_the_loss_finite_and_the_gradients_right(target):
    dense = LossProblem.random("dense", COUNTS)
    dense.weights *= 80
    inputs = (dense.index_q, dense.index_keys, dense.weights, dense.starts, dense.ends)
    selection = target.call(indexer_topk, *inputs, 200, return_softmax=True)
    assert (selection.softmax[3] == 0).any()
    problem = replace(dense, indices=selection.indices, starts=None, ends=None)
    loss, *grads = run(target, problem, softmax=selection.softmax)
    exact = problem.oracle()[0]
    assert ((loss >= 0) & (loss <= exact + 1e-3)).all()
    problem.check((exact, *grads))


@on_every_cpu_target
@pytest.mark.parametrize(("queries", "keys", "k"), [(0, 9, 4), (3, 0, 4), (3, 9, 0), (3, 0, None)])
def test_nothing_to_compare(target, queries, keys, k):
    shapes = [(queries, 2, 128), (keys, 128), (queries, 2), (queries, 4, 576), (keys, 576)]
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    zeros = partial(torch.zeros, dtype=torch.int32)
    ranges = {"starts": zeros(queries), "ends": zeros(queries) + 5}
    support = ranges if k is None else {"indices": zeros(queries, k)}
    loss = target.call(indexer_loss, *inputs, 0.07, **support)
    loss.sum().backward()
    assert_same("loss", loss.detach(), torch.zeros(queries))
    for tensor in inputs[:3]:
        assert_same("gradient", tensor.grad, torch.zeros_like(tensor))


@pytest.mark.small
@both_forms
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", [*STUDENT, "q", "kv"])
def test_a_nan_that_counts_is_not_hidden(target, form, name, deterministic):
    problem = LossProblem.random(form, [30, 30], keys=30)
    getattr(problem, name)[0] = torch.nan
    with deterministic_algorithms(deterministic):
        loss, *grads = run(target, problem)
    assert loss[0].isnan() and all(grad.isnan().any() for grad in grads)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": None}, ValueError, "give either indices"),
        ({"starts": int32([0, 0]), "ends": int32([1, 1])}, ValueError, "give either indices"),
        ({"indices": None, "ends": int32([1, 1])}, ValueError, "both starts and ends"),
        ({"indices": torch.zeros(2, 4).long()}, TypeError, "indices must be torch.int32"),
        ({"index_keys": torch.zeros(44, 128)}, TypeError, "index_keys must be torch.bfloat16"),
        ({"weights": torch.zeros(2, 31)}, ValueError, r"weights must have shape \[2, 32\]"),
        ({"q": torch.zeros(3, 8, 576)}, ValueError, r"q must have shape \[2, "),
        ({"kv": torch.zeros(43, 576).bfloat16()}, ValueError, r"kv must have shape \[44, 576\]"),
        ({"kv": torch.zeros(44, 656).byte()}, TypeError, "kv must be torch.bfloat16"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a float"),
        ({"lse": torch.zeros(2)}, ValueError, r"lse must have shape \[2, 8\]"),
        ({"softmax": torch.zeros(2, 5)}, ValueError, r"softmax must have shape \[2, 4\]"),
        (
            {"indices": None, "starts": int32([0, 0]), "ends": int32([1, 1]), "softmax": 1},
            ValueError,
            "softmax goes with indices",
        ),
        ({"group": [0, 1]}, TypeError, "group must be a ProcessGroup"),
        ({"implementation": "sm90"}, UnavailableError, "cannot run indexer_loss"),
    ],
)
def test_bad_arguments_are_named(seeded, change, error, message):
    with pytest.raises(error, match=message):
        indexer_loss(**LossProblem.random("sparse", [4, 4]).arguments() | change)


@both_forms
@pytest.mark.parametrize("fault", ["scale off by 1%", "a lost head", "weights off by 1%"])
def test_the_oracle_rejects(seeded, form, fault):
    problem = LossProblem.random(form, COUNTS)
    broken = {
        "scale off by 1%": replace(problem, scale=problem.scale * 1.01),
        "a lost head": replace(problem, q=problem.q[:, 1:]),
        "weights off by 1%": replace(problem, weights=problem.weights * 1.01),
    }[fault]
    with pytest.raises(AssertionError, match="wrong"):
        problem.check(broken.run())

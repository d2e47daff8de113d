"""The gradients of `sparse_attention` against FP64 autograd through the oracle."""

from dataclasses import replace

import pytest
import torch

from dsa_kernels import sparse_attention
from dsa_kernels.attention.sm90.backward import launch as gradients
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.compare import assert_within
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.pools import int32


def leaf(tensor, dtype=None):
    return tensor.detach().to(dtype).clone().requires_grad_()


def check_gradients(target, problem, *, pair=False):
    __tracebackhide__ = True
    out_grad = torch.randn(*problem.q.shape[:2], 512).to(problem.q.dtype)
    lse_grad = torch.randn(problem.q.shape[:2])
    inputs = {name: leaf(getattr(problem, name), torch.float64) for name in ("q", "rows", "sink")}
    exact = replace(problem, **inputs).oracle()[:2]
    torch.autograd.backward(exact, (out_grad.double(), lse_grad.double()))

    arguments = problem.contiguous().arguments
    trained = {"q": "q", "sink": "sink"} | (
        {} if problem.stored.dtype == torch.uint8 else {"kv": "rows"}
    )
    leaves = {name: leaf(arguments[name]) for name in trained}
    arguments |= leaves
    if pair:
        arguments["q"] = leaves["q"].split([512, 64], 2)
    out, lse = target.call(sparse_attention, **arguments)
    problem.check((out.detach(), lse.detach()))
    torch.autograd.backward((out, lse), (out_grad, lse_grad.to(lse.dtype)))

    # Each gradient is rounded once, and inherits the rounding of the saved output through a sum
    # with cancellation, so its error follows the tensor's largest entries.
    rounding = 2**-40 if problem.q.dtype == torch.float64 else 2**-8
    for name, source in trained.items():
        expected = inputs[source].grad.view_as(leaves[name])
        assert leaves[name].grad.dtype == leaves[name].dtype
        tolerance = rounding * (expected.abs() + 4 * expected.abs().max())
        assert_within(f"gradient of {name}", leaves[name].grad, expected, tolerance)


def overlapping_lists(heads, **options):
    problem = AttentionProblem.random([0] * 5, heads, 200, pattern="shared", **options)
    problem.lengths, problem.sink = int32([0, 1, 65, 200, 200]), torch.randn(heads) + 4
    problem.indices[3, ::5], problem.indices[4, 150:] = -1, problem.indices[4, :50].clone()
    return problem


@pytest.mark.parametrize(
    ("cache", "width", "pair"),
    [("bf16", 576, False), ("bf16", 576, True), ("bf16", 512, False), ("fp8", 576, False)],
)
def test_gradients(target, cache, width, pair):
    check_gradients(target, overlapping_lists(32, cache=cache, width=width), pair=pair)


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("heads", "width"), [(5, 576), (64, 512), (72, 576), (128, 576), (136, 512)]
)
def test_any_heads(target, heads, width):
    check_gradients(target, overlapping_lists(heads, cache="bf16", width=width))


@pytest.mark.small
@pytest.mark.interpreted
@pytest.mark.memcheck
@pytest.mark.parametrize(("cache", "width"), [("bf16", 576), ("bf16", 512), ("fp8", 512)])
def test_deterministic_gradients(target, cache, width):
    with deterministic_algorithms():
        check_gradients(target, overlapping_lists(7, cache=cache, width=width))


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize("heads", [8, 13, 32])
def test_many_neighbours_with_few_heads(target, heads, width):
    count = target.sized(gpu=599, cpu=21)
    problem = AttentionProblem.random(
        [0] * count, heads, 72, cache="bf16", width=width, pattern="shared"
    )
    problem.lengths, problem.sink = int32(torch.randint(144, (count,))), torch.randn(heads) + 4
    problem.lengths.clamp_(max=72)
    problem.indices[9, 1], problem.indices[3, ::5] = problem.indices[9, 0], -1
    check_gradients(target, problem)


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("heads", "k"), [(16, 90), (64, 450), (130, 330)])
def test_chunks_of_uneven_lists_pass_through_reused_buffers(
    target, monkeypatch, heads, k, deterministic
):
    count = target.sized(gpu=299, cpu=7 if heads > 32 else 27)
    monkeypatch.setattr(gradients, "CACHED_BYTES", 0)
    monkeypatch.setattr(gradients, "REDUCING_SHARE", target.sized(gpu=5, cpu=2))
    monkeypatch.setattr(gradients, "MOST_UNITS", target.sized(gpu=20, cpu=2 + 2 * (heads > 128)))
    problem = AttentionProblem.random([0] * count, heads, k, cache="bf16", pattern="shared")
    problem.lengths, problem.sink = int32(torch.randint(k, (count,))), torch.randn(heads) + 4
    problem.lengths[:2] = int32([k, 0])
    with deterministic_algorithms(deterministic):
        check_gradients(target, problem)


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize(("heads", "width"), [(64, 576), (40, 512)])
def test_pairs_of_ascending_lists(target, monkeypatch, heads, width):
    """Pairs that are alike, half empty, nearly alike with repeats, and unordered; then one more."""
    monkeypatch.setattr(gradients, "MOST_UNITS", 2)
    monkeypatch.setattr(gradients, "CACHED_BYTES", 0)
    problem = AttentionProblem.random([0] * 9, heads, 400, cache="bf16", width=width, length=460)
    lists = int32(torch.rand(9, 460).argsort()[:, :400].sort().values)
    lists[1], lists[4, 100:103], lists[5, 7] = lists[0], int(lists[4, 100]), lists[5, 8]
    lists[4, 3], lists[5, 394:] = -1, lists[5, 394:].flip(0)
    lists[6, ::5], lists[7] = -1, lists[7].flip(0)
    problem.indices, problem.sink = lists, torch.randn(heads) + 4
    problem.lengths = int32([320, 320, 0, 200, 400, 400, 400, 400, 65])
    common, pair_lists = [], gradients._pair_lists

    def watched(p):
        common.append(pair_lists(p))
        return common[-1]

    monkeypatch.setattr(gradients, "_pair_lists", watched)
    check_gradients(target, problem)
    assert common[0][1].tolist() == [5, 0, 5, 0, 0]


@pytest.mark.small
@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_query_does_not_spoil_the_other_of_its_pair(target, spoiled):
    q, kv = (leaf(torch.randn(*shape, 576).bfloat16()) for shape in ((2, 64), (350,)))
    lists = int32(torch.stack([torch.arange(310), torch.arange(40, 350)]))
    dout = torch.randn(2, 64, 512).bfloat16()
    dout[spoiled] = torch.nan
    target.call(sparse_attention, q=q, kv=kv, indices=lists, scale=0.04)[0].backward(dout)
    assert q.grad[1 - spoiled].isfinite().all() and q.grad[spoiled].isnan().all()
    assert torch.equal(kv.grad.isnan().any(1).nonzero()[:, 0].int(), lists[spoiled])


@pytest.mark.only("sm90")
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("heads", [64, 128])
def test_every_row_agrees_with_the_deterministic_mode_under_load(target, heads, overlap):
    """Some races show only while atomics back up, and then in a few rows of thousands."""
    tokens, rows = 2048, 32768
    q, kv = (
        leaf(torch.randn(tokens, heads, 576).bfloat16()),
        leaf(torch.randn(rows, 576).bfloat16()),
    )
    scores = torch.randn(tokens, rows) + 5 * overlap * torch.randn(rows)
    lists = int32(scores.topk(2048).indices.sort().values)
    out = target.call(sparse_attention, q=q, kv=kv, indices=lists, scale=0.04)[0]
    dout = torch.randn_like(out)
    with deterministic_algorithms():
        expected = torch.autograd.grad(out, (q, kv), dout, retain_graph=True)
    for _ in range(20):
        found = torch.autograd.grad(out, (q, kv), dout, retain_graph=True)
        for new, old in zip(found, expected, strict=True):
            new, old = new.flatten(1).float(), old.flatten(1).float()
            assert ((new - old).norm(dim=1) <= 2**-6 * old.norm(dim=1)).all()


@pytest.mark.small
@pytest.mark.interpreted
def test_bf16_gradients_are_finite_with_logits_near_100(target):
    arguments = replace(overlapping_lists(8, cache="bf16"), scale=1.5).contiguous().arguments
    leaves = {name: leaf(arguments[name]) for name in ("q", "kv", "sink")}
    out, _ = target.call(sparse_attention, **arguments | leaves)
    out.backward(torch.randn_like(out))
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in leaves.values())


@pytest.mark.parametrize("scale", [0.07, 1.5])
def test_fp64_gradients_even_with_logits_near_100(target, scale):
    problem = replace(overlapping_lists(4, cache="plain", dtype=torch.float64), scale=scale)
    problem.sink = problem.sink.double() + 60 * (scale > 1)
    with target.may_refuse():
        check_gradients(target, problem)


@pytest.mark.small
@pytest.mark.interpreted
def test_infinite_sinks_give_finite_gradients(target):
    arguments = overlapping_lists(8, cache="bf16").contiguous().arguments
    arguments["sink"][:2] = torch.tensor([torch.inf, -torch.inf])
    leaves = {name: leaf(arguments[name]) for name in ("q", "kv", "sink")}
    target.call(sparse_attention, **arguments | leaves)[0].sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in leaves.values())
    assert (leaves["q"].grad[:, 0] == 0).all() and (leaves["sink"].grad[:2] == 0).all()

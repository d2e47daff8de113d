"""The gradients of `gqa_sparse_attention` against FP64."""

import math

import pytest
import torch

from dsa_kernels import gqa_sparse_attention
from tests.kernels.compare import assert_same
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.gqa_problem import GqaProblem
from tests.kernels.pools import int32

pytestmark = [pytest.mark.small, pytest.mark.interpreted]
memcheck = pytest.mark.memcheck


def packed(target):
    sizes = target.sized(gpu=[301, 3, 126], cpu=[21, 3, 14], interpreted=[3, 2])
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


def upstream(problem):
    return torch.randn_like(problem.q), torch.randn(problem.q.shape[:2])


def gradients(target, arguments, grads, operator=gqa_sparse_attention):
    leaves = {name: arguments[name].detach().requires_grad_() for name in "qkv"}
    results = target.call(operator, **arguments | leaves)
    return torch.autograd.grad(results, list(leaves.values()), grads)


def check(target, problem, grads=None, **options):
    __tracebackhide__ = True
    grads = grads or upstream(problem)
    found = gradients(target, problem.contiguous().arguments, grads, **options)
    problem.check_gradients(found, *grads)
    return found


@memcheck
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(8, 2, 128), (9, 3, 64), (16, 1, 256), (130, 1, 64)], ids=str)
def test_every_width(target, heads, deterministic):
    requests = packed(target)[: 4 if heads[0] > 128 else None]
    problem = GqaProblem.random(requests, heads, target.sized(gpu=400, cpu=70), lists="shared")
    with deterministic_algorithms(deterministic):
        check(target, problem)


@memcheck
def test_lists_of_blocks_with_gaps_and_repeats(target):
    requests = packed(target)
    problem = GqaProblem.random(requests, (8, 2, 64), 9, block=4, per_head=True)
    problem.ends = int32(torch.randint(problem.kv.shape[1] + 9, requests.shape))
    problem.lengths = int32(torch.randint(11, (len(requests), 2)))
    problem.indices[:, :, 2], problem.indices[1, 0, 5:] = -1, problem.indices[1, 0, 0].clone()
    problem.lengths[1], problem.ends[1] = 9, problem.kv.shape[1]
    check(target, problem)


@memcheck
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_query_without_keys_may_hold_anything(target, deterministic):
    problem = GqaProblem.random(packed(target), (8, 2, 64), 50)
    problem.indices[1] = -1
    grads, arguments = upstream(problem), problem.contiguous().arguments
    spoiled = [x.index_fill(0, torch.tensor(1), math.nan) for x in (problem.q, *grads)]
    with deterministic_algorithms(deterministic):
        found = gradients(target, arguments | {"q": spoiled[0]}, spoiled[1:])
    problem.check_gradients(found, *grads)


@memcheck
@pytest.mark.parametrize("name", ["q", "k", "v", "out_grad"])
def test_nan_in_one_sequence_leaves_the_others_gradients_right(target, name):
    problem = GqaProblem.random(packed(target), (32, 2, 64), 30)
    grads, length = upstream(problem), problem.kv.shape[1]
    arguments = problem.contiguous().arguments | {"out_grad": grads[0]}
    arguments[name] = arguments[name].clone()
    arguments[name][slice(length) if name in "kv" else problem.requests == 0] = math.nan
    q_grad, *kv_grads = gradients(target, arguments, (arguments.pop("out_grad"), grads[1]))
    others = problem.requests > 0
    assert q_grad[~others].isnan().all()
    found = [q_grad[others], *(x.index_fill(0, torch.arange(length), 0) for x in kv_grads)]
    problem.queries(others).check_gradients(found, *(x[others] for x in grads))


@pytest.mark.only("reference", "sm90", "portable")
def test_under_torch_compile(target):
    compiled = torch.compile(gqa_sparse_attention, fullgraph=True, backend="aot_eager")
    check(target, GqaProblem.random(packed(target), (8, 2, 64), 50), operator=compiled)


@pytest.mark.large
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_real_shape(target, deterministic):
    problem = GqaProblem.random([0] * 600, (32, 8, 128), 2048, length=8192, lists="shared")
    grads = upstream(problem)
    with deterministic_algorithms(deterministic):
        first = check(target, problem, grads)
        second = gradients(target, problem.contiguous().arguments, grads)
    for name, a, b in zip("qkv" if deterministic else "q", first, second, strict=False):
        assert_same(f"the gradient of {name}", a, b)


def test_the_oracle_agrees_with_autograd():
    problem = GqaProblem.random([0] * 5, (4, 2, 64), 20)
    grads = upstream(problem)
    q, k, v = (x.double().requires_grad_() for x in (problem.q, *problem.kv[0].unbind(2)))
    listed = torch.zeros(5, len(k), dtype=torch.bool).scatter_(1, problem.indices.long(), True)
    logits = problem.scale * torch.einsum("thd,nhd->thn", q, k.repeat_interleave(2, 1))
    logits = logits.masked_fill(~listed[:, None], -math.inf)
    out = torch.einsum("thn,nhd->thd", logits.softmax(2), v.repeat_interleave(2, 1))
    results = out, logits.logsumexp(2)
    problem.check([x.detach() for x in results])
    exact = torch.autograd.grad(results, (q, k, v), [x.double() for x in grads])
    problem.check_gradients(exact, *grads)
    with pytest.raises(AssertionError, match="the gradient of k"):
        problem.check_gradients([exact[0], exact[1] * 1.05, exact[2]], *grads)

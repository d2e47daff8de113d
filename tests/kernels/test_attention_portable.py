"""What only the portable attention kernels have: tiles by card, splits, a workspace and sums.

The contracts that they share with the other implementations are in the other attention tests.
"""

import math
from dataclasses import replace

import pytest
import torch

from dsa_kernels import sparse_attention
from dsa_kernels.attention import ops
from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.attention.portable import launch as portable
from dsa_kernels.jit import driver
from dsa_kernels.runtime import dispatch, workspace
from tests.kernels.attention_problem import AttentionProblem, WindowProblem
from tests.kernels.compare import assert_same
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.pools import int32
from tests.kernels.target import Target
from tests.kernels.test_attention_gradients import check_gradients
from tests.triton_host import interpreted

pytestmark = pytest.mark.usefixtures("seeded", "small_poisoned_workspace")
TARGET = Target("interpreted")


@pytest.fixture
def small_poisoned_workspace(monkeypatch):
    def borrow(device):
        return torch.full((workspace.BYTES,), 0xFF, dtype=torch.uint8, device=device)

    monkeypatch.setattr(workspace, "BYTES", 1 << 20)
    monkeypatch.setattr(workspace, "borrow", borrow)


@pytest.mark.parametrize(
    ("capability", "heads", "cache", "width"),
    [
        (80, 40, "fp8", 576),
        (89, 20, "planar", 512),
        (90, 33, "bf16", 576),
        (100, 24, "planar", 512),
        (120, 3, "fp8", 512),
    ],
)
def test_each_cards_tiles_and_conversions(capability, heads, cache, width):
    problem = WindowProblem.random(1, heads, 70, 20, cache=cache, width=width)
    with interpreted(capability):
        problem.check(TARGET.attend(problem.paged(page=32, window_page=8)))


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_whole_lists_and_more_splits_than_one_pass_merges(multiprocessors):
    problem = AttentionProblem.random(3, 2, 600, cache="bf16", width=512)
    problem.lengths, problem.sink = int32([600, 0, 40]), torch.tensor([-math.inf, 5])
    problem.indices[0, 64:128] = -1
    with interpreted(80, multiprocessors):
        problem.check(TARGET.attend(problem.paged()))


def test_splits_never_outgrow_the_workspace(monkeypatch):
    monkeypatch.setattr(workspace, "BYTES", 3 * 4 * 513 * 4)
    problem = AttentionProblem.random(1, 4, 400, cache="bf16", width=512)
    with interpreted(80, 108):
        problem.check(TARGET.attend(problem.paged()))


@pytest.mark.parametrize(("cache", "capability"), [("bf16", 80), ("fp8", 80), ("planar", 89)])
def test_nan_in_a_listed_row_reaches_its_query_alone(cache, capability):
    problem = AttentionProblem.random(2, 2, 20, cache=cache)
    row = problem.stored[0, problem.indices[0, 5]]
    row[7] = math.nan if cache == "bf16" else 0x7F
    with interpreted(capability):
        out, lse = TARGET.attend(problem.paged())
    assert out[0].isnan().all() and lse[0].isnan().all()
    problem.queries(slice(1, 2)).check((out[1:], lse[1:]))


def crowded_lists(queries, heads, k):
    problem = AttentionProblem.random([0] * queries, heads, k, cache="bf16", length=k + 8)
    problem.sink = torch.randn(heads) + 2
    return problem


@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_when_the_workspace_holds_two_queries(monkeypatch, deterministic):
    monkeypatch.setattr(workspace, "BYTES", 2 * 4 * 35 * 256)
    problem = crowded_lists(3, 35, 130)
    problem.lengths = int32([130, 0, 5] if deterministic else [7, 1, 129])
    with interpreted(), deterministic_algorithms(deterministic):
        check_gradients(TARGET, problem)


def far_apart(tensor):
    """A copy whose third row starts beyond element 2**31, though its stride fits 32 bits."""
    stride = 2**30 + 64
    memory = torch.empty(3 * stride, dtype=tensor.dtype)
    return memory.as_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


def test_queries_beyond_32_bit_offsets():
    problem = crowded_lists(3, 2, 8)
    near = contiguous_call(problem)
    latent, rope = ops.split_queries(far_apart(problem.q))
    far = replace(near, q_latent=latent, q_rope=rope)
    out, lse = torch.empty(3, 2, 512).bfloat16(), torch.empty(3, 2)
    upstream = torch.randn_like(out), torch.randn_like(lse)
    with interpreted():
        portable.attend(far, out, lse)
        problem.check((out, lse))
        gradients = [portable.backward(call, out, lse, *upstream) for call in (far, near)]
    for actual, expected in zip(*gradients, strict=True):
        assert_same("gradient", actual, expected)


def contiguous_call(problem):
    arguments = problem.contiguous().arguments
    lists = (arguments["kv"], arguments["indices"], problem.scale, problem.lengths, problem.sink)
    return AttentionCall(*ops.split_queries(problem.q), *lists)


def test_only_deterministic_sums_ignore_the_order_of_blocks():
    problem = crowded_lists(4, 2, 16)
    results = sparse_attention(**problem.contiguous().arguments)
    upstream = [torch.randn_like(result) for result in results]

    def rows_gradient(seed):
        with interpreted(seed=seed):  # in FP32, where autograd's BF16 would hide differences
            return portable.backward(call, *results, *upstream)[1]

    call = contiguous_call(problem)
    floats = rows_gradient(0)
    assert not torch.equal(floats, rows_gradient(1))
    with deterministic_algorithms():
        fixed = rows_gradient(0)
        assert_same("gradient", rows_gradient(1), fixed)
    assert (fixed - floats).abs().max() <= 2**-20 * floats.abs().max()


@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_upstream_counts_only_for_queries_with_keys(deterministic):
    problem = replace(crowded_lists(2, 2, 8), lengths=int32([8, 0]))
    arguments = problem.contiguous().arguments
    leaves = [arguments[name].requires_grad_() for name in ("q", "kv", "sink")]
    with interpreted(), deterministic_algorithms(deterministic):
        out, _ = TARGET.call(sparse_attention, **arguments)
        for query in (1, 0):
            upstream = torch.randn_like(out).index_fill(0, torch.tensor(query), math.nan)
            gradients = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
            assert [bool(gradient.isnan().any()) for gradient in gradients] == [query == 0] * 3


def test_calls_that_hopper_declines_fall_to_portable_and_then_the_reference(monkeypatch):
    monkeypatch.delenv("DSA_IMPLEMENTATION", raising=False)
    monkeypatch.setattr(driver, "can_implement", lambda device: True)
    monkeypatch.setattr(dispatch, "_triton_can_implement", lambda device: True)
    choose = dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda op, _, *a, **k: choose(op, gpu, *a, **k))
    gpu = torch.device("cuda", 0)

    def chosen(call):
        forward = ops._KERNELS.choose(gpu, None, call).__name__.split(".")[2]
        return forward, ops._choose_backward(call, None)

    tuned = contiguous_call(crowded_lists(1, 16, 8))
    fp8 = replace(tuned, kv=torch.empty(9, 656, dtype=torch.uint8))
    assert chosen(tuned) == ("sm90", "sm90")
    assert chosen(fp8) == ("sm90", "portable")
    assert chosen(replace(tuned, scale=-1.0)) == ("portable", "portable")
    too_long = replace(tuned, scale=0.0, indices=int32([[0]]).expand(1, 1 << 15))
    assert chosen(too_long) == ("portable", "reference")
    assert chosen(replace(tuned, q_latent=tuned.q_latent.float())) == ("reference", "reference")

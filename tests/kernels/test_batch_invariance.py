"""With `batch_invariant=True`, a head's bits depend only on its own query, list and rows."""

from dataclasses import replace

import pytest
import torch

from dsa_kernels.attention.sm90.forward import launch
from tests.kernels import gqa_problem
from tests.kernels.attention_problem import AttentionProblem, WindowProblem
from tests.kernels.compare import assert_same
from tests.kernels.gqa_problem import GqaProblem
from tests.kernels.pools import int32

small, large, interpreted = pytest.mark.small, pytest.mark.large, pytest.mark.interpreted


def assert_same_bits(name, result, whole, which):
    __tracebackhide__ = True
    for part, actual, expected in zip(("out", "lse"), result, whole, strict=True):
        assert_same(f"{part} {name}", actual.detach(), expected[which])


def in_training(target, layout):
    arguments = layout.arguments | {"q": layout.arguments["q"].clone().requires_grad_()}
    result = target.call(layout.operator, **arguments, batch_invariant=True)
    assert result[0].requires_grad
    return result


def uneven(problem):
    """Steep logits, so that the running maxima keep rising, and lists of many lengths."""
    count, k = len(problem.q), problem.indices.shape[-1]
    problem.q = problem.q * torch.logspace(-1, 1, problem.q.shape[1])[:, None].bfloat16()
    problem.lengths = int32(torch.randint(k // 2, k, (count,)))
    problem.lengths[0], problem.lengths[2:3] = k, 0
    problem.indices[..., 5] = -1
    return problem


def cut_to_its_length(problem):
    return replace(problem, indices=problem.indices[..., : int(problem.lengths)], lengths=None)


@pytest.mark.parametrize(
    ("heads", "cache", "width"),
    [
        pytest.param(24, "fp8", 576, marks=[small, interpreted]),
        pytest.param(8, "bf16", 512, marks=small),
        pytest.param(16, "fp8", 576, marks=large),
        pytest.param(128, "fp8", 512, marks=large),
        pytest.param(128, "bf16", 576, marks=large),
    ],
)
def test_latent_attention(target, heads, cache, width):
    count, k = target.sized(gpu=(700, 2100), cpu=(18, 330), interpreted=(3, 100))
    requests = torch.arange(count) * 2 // count
    problem = random_latent(requests, heads, k, cache=cache, width=width)

    def attend(part, page=64, **options):
        return target.attend(part.paged(page), batch_invariant=True, **options)

    whole = attend(problem)
    problem.check(whole)
    for size in target.sized(gpu=(1, 4, 16, 40, 140), cpu=(2,)):
        result = attend(problem.queries(slice(size)), 16, tokens_per_request=min(size, 4))
        assert_same_bits(f"in a batch of {size}", result, whole, slice(size))

    second = problem.queries(slice(1, 2))
    rank = replace(second, q=second.q[:, 3:8], sink=second.sink[3:8])
    assert_same_bits("with fewer heads", attend(rank), whole, (slice(1, 2), slice(3, 8)))
    plain = cut_to_its_length(replace(second, stored=second.rows))
    assert_same_bits("in training", in_training(target, plain.contiguous()), whole, slice(1, 2))


@small
@pytest.mark.memcheck
@pytest.mark.only("emulated", "sm90")
def test_a_list_of_several_passes_has_the_same_bits_when_its_channels_are_split(
    target, monkeypatch
):
    monkeypatch.setattr(launch, "SPLIT_CHANNEL_WAVES", 8)  # for the emulator's few multiprocessors
    problem = random_latent(1, 7, 2200, cache="fp8")
    alone = target.attend(problem.paged(), batch_invariant=True)
    problem.check(alone)
    many = problem.queries([0] * target.sized(gpu=40, cpu=2))
    assert_same_bits("alone", alone, target.attend(many.paged(), batch_invariant=True), slice(1))


def random_latent(requests, heads, k, **options):
    problem = uneven(AttentionProblem.random(requests, heads, k, pattern="shared", **options))
    problem.sink = torch.randn(heads) + 4
    return problem


@small
@interpreted
@pytest.mark.parametrize("cache", ["planar", pytest.param("bf16", marks=large)])
def test_a_window_gives_the_bits_of_a_list_that_starts_with_it(target, cache):
    count = target.sized(gpu=600, cpu=2)
    problem = WindowProblem.random([0] * count, 8, 70, cache=cache)
    problem.ends[:2] = int32([37, 200])
    whole = target.attend(problem.paged(), batch_invariant=True)
    problem.check(whole)

    two = replace(problem, selected=problem.selected.queries(slice(2)), ends=problem.ends[:2])
    assert_same_bits("alone", target.attend(two.paged(), batch_invariant=True), whole, slice(2))
    rows = torch.cat([two.rows, two.selected.rows], 1)
    indices = torch.cat([two.recent().indices, two.selected.indices + two.rows.shape[1]], 1)
    joined = replace(two.selected, stored=rows, rows=rows, indices=indices)
    assert_same_bits("in training", in_training(target, joined.contiguous()), whole, slice(2))


@pytest.mark.parametrize(
    ("heads", "fp8"),
    [
        pytest.param((40, 2, 64), False, marks=[small, interpreted]),
        pytest.param((32, 8, 128), False, marks=large),
        pytest.param((16, 2, 256), True, marks=large),
    ],
)
def test_grouped_query_attention(target, heads, fp8):
    count, k = target.sized(gpu=(2200, 700), cpu=(16, 330), interpreted=(2, 270))
    requests = torch.arange(count) * 2 // count
    problem = uneven(GqaProblem.random(requests, heads, k, fp8=fp8, lists="shared"))

    def attend(part, page=16):
        return gqa_problem.attend(target, part.paged(page), batch_invariant=True)

    whole = attend(problem)
    problem.check(whole)
    for size in target.sized(gpu=(1, 4, 40), cpu=(1,)):
        result = attend(problem.queries(slice(size)), 64)
        assert_same_bits(f"in a batch of {size}", result, whole, slice(size))

    last = problem.queries(slice(-1, None))
    scales = last.scales[:1] if fp8 else None
    rank = replace(last, q=last.q[:, 1:4], kv=last.kv[:, :, :1], scales=scales)
    assert_same_bits("with fewer heads", attend(rank), whole, (slice(-1, None), slice(1, 4)))
    if not fp8:
        result = in_training(target, cut_to_its_length(last).contiguous())
        assert_same_bits("in training", result, whole, slice(-1, None))

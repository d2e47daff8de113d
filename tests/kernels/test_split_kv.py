"""How the Hopper kernels spread a small batch of queries over the GPU."""

import pytest
import torch

from dsa_kernels.attention.sm90.forward import split_kv
from dsa_kernels.jit import driver
from dsa_kernels.runtime import workspace
from tests.kernels.attention_problem import AttentionProblem
from tests.kernels.pools import int32
from tests.properties import for_all, sizes


@for_all(500, tokens=sizes(1024), heads=sizes(256), tiles=sizes(512))
def test_plans_cover_each_token_once_within_the_workspace(tokens, heads, tiles):
    reached = 0
    for first, size, splits in split_kv.plan(tokens, heads, tiles, 132):
        assert first == reached and size > 0 and 1 <= splits <= min(tiles, 32)
        assert splits == 1 or size * splits * (heads + -heads % 8) * 513 * 4 <= workspace.BYTES
        reached += size
    assert reached == tokens


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.only("emulated", "sm90")
def test_a_batch_just_above_a_wave(target):
    count = driver.multiprocessors(target.device) + 1
    assert [part.tokens for part in split_kv.plan(count, 40, 48, count - 1)] == [count - 1, 1]
    problem = AttentionProblem.random(count, 40, 48 * 64, cache="bf16", length=48 * 64)
    problem.lengths, problem.sink = int32(torch.randint(600, (count,))), torch.randn(40)
    problem.lengths[-1] = 48 * 64
    problem.check(target.attend(problem.paged()))


@pytest.mark.small
@pytest.mark.memcheck
@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize(
    ("tokens", "heads", "width"),
    [(1, 13, 576), (2, 16, 576), pytest.param(4, 5, 512, marks=pytest.mark.large)],
)
def test_two_splits_combine_within_a_cluster(target, monkeypatch, tokens, heads, width):
    names, run, k = [], driver.run, 18 * 64
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 8)
    monkeypatch.setattr(
        driver, "run", lambda kind, *rest: names.append(kind.name) or run(kind, *rest)
    )
    requests = torch.arange(4 * tokens) // tokens
    problem = AttentionProblem.random(
        requests, heads, k, cache="fp8", pattern="shared", width=width, length=2 * k
    )
    # The second split is empty, short or whole, and in one request both are empty.
    problem.lengths = int32(torch.tensor([0, 70, k // 2 + 3, k])[requests])
    problem.sink = torch.randn(heads) + 4
    problem.q[:, ::2, 7] *= 300  # so that one split far outweighs the other
    problem.check(target.attend(problem.paged(), tokens_per_request=tokens))
    assert len(names) == 1 and names[0].endswith("cluster2"), names

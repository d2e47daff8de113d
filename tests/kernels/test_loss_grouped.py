"""`indexer_loss` with a grouped-query teacher."""

from dataclasses import replace

import pytest
import torch

from dsa_kernels import indexer_loss
from tests.kernels.loss_problem import LossProblem
from tests.kernels.test_loss import COUNTS, both_forms, run


def grouped(form, counts=COUNTS, *, heads=6, kv_heads=2, width=64, index_heads=8, **options):
    sizes = {"heads": heads, "kv_heads": kv_heads, "width": width, "index_heads": index_heads}
    return LossProblem.random(form, counts, **sizes, **options)


@both_forms
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "index_heads"), [(9, 3, 64, 8), (32, 8, 128, 8), (2, 2, 256, 3)]
)
def test_loss_and_gradients(target, form, heads, kv_heads, width, index_heads):
    problem = grouped(form, heads=heads, kv_heads=kv_heads, width=width, index_heads=index_heads)
    problem.check(run(target, problem))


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

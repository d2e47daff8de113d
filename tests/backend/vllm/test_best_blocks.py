"""The kernel that lists MiniMax-M3's best blocks in decode, against a stable sort."""

import pytest
import torch
from hypothesis import strategies as st

from dsa_backend.serving.best_blocks import best_blocks
from tests.properties import for_all
from tests.triton_host import interpreted

BLOCK, HEADS, UNWRITTEN = 128, 2, -7
CASES = {
    "lengths": st.lists(st.integers(0, 20 * BLOCK), min_size=1, max_size=2),
    "each": st.integers(1, 3),
    "k": st.sampled_from([3, 16, 20]),
    "seed": st.integers(0, 99),
}


def check(device, lengths, each, k, seed):
    """Scores are tied, infinite or NaN, and the blocks that a token cannot see score best."""
    generator, tokens = torch.Generator().manual_seed(seed), each * len(lengths)
    values = torch.tensor([*range(-9, 9), torch.inf, -torch.inf, torch.nan])
    shape = (HEADS, tokens, max(lengths) // BLOCK + 2)
    scores = values[torch.randint(len(values), shape, generator=generator)]
    expected = torch.full((tokens + 1, HEADS, k + 1), UNWRITTEN, dtype=torch.int32)
    out = expected.to(device, copy=True)
    expected[:tokens, :, :k] = -1
    for token in range(tokens):
        count = max(-(-(lengths[token // each] - each + token % each + 1) // BLOCK), 0)
        scores[:, token, count:] = torch.inf
        seen = scores[:, token, :count]
        order = seen.masked_fill(seen.isnan(), -torch.inf).argsort(descending=True, stable=True)
        expected[token, :, : min(k, count)] = order[:, :k]
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    best_blocks(scores.to(device), lengths, each, BLOCK, out[:tokens, :, :k].transpose(0, 1))
    assert torch.equal(out.cpu(), expected)


@for_all(12, **CASES)
def test_short_and_empty_requests(lengths, each, k, seed):
    with interpreted(seed=seed):
        check("cpu", lengths, each, k, seed)


def test_more_blocks_than_one_step_compares():
    with interpreted():
        check("cpu", [300 * BLOCK + 1, 0], 2, 16, 0)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("lengths", [[0, 1, 129, 2049], [32769, 1 << 17]])
def test_on_a_gpu(lengths):
    check("cuda", lengths, 2, 16, 0)

"""The description of a step's rows, with the padding that only CUDA graphs bring."""

import itertools
import random

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from dsa_backend.serving import rows

K, CAPACITY = 64, 4096


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("rank", "ranks", "interleave", "ratio"),
    [(0, 1, 1, 1), (1, 2, 1, 1), (2, 3, 4, 1), (0, 1, 1, 4), (0, 1, 1, 128)],
)
def test_rows_match_a_plain_count(monkeypatch, device, rank, ranks, interleave, ratio):
    if device == "cpu":
        kernel = InterpretedFunction(rows._describe_rows_kernel.fn)
        monkeypatch.setattr(rows, "_describe_rows_kernel", kernel)
    step = rows.Rows(
        CAPACITY, K, device, rank=rank, ranks=ranks, interleave=interleave, ratio=ratio
    )
    # A token adds a key if it completes one, on the rank that holds it.
    owned = [(t + 1) % ratio == 0 and t // interleave % ranks == rank for t in range(3000)]
    visible = [0, *itertools.accumulate(owned)]
    draw = random.Random(ranks)

    for _ in range(8):
        queries = draw.choices([1, 3, 70, 1025], k=3) + [0] * draw.randrange(3)
        contexts = [count and count + draw.randrange(1000) for count in queries]
        first_prefill, first_dense = sorted(draw.choices(range(len(queries) + 1), k=2))
        padding = draw.choice([0, 5])
        expected = []
        for request, (count, context) in enumerate(zip(queries, contexts, strict=True)):
            first = max(start for start in (0, first_prefill, first_dense) if start <= request)
            for seen in visible[context - count + 1 : context + 1]:
                expected.append([request - first, seen, min(seen, K)])
            assert visible[context] <= step.most_keys_of_a_rank(context)
        expected += [[0, 0, 0]] * padding

        buffers = (step.requests, step.ends, step.lengths)
        for buffer in buffers:
            buffer.fill_(-7)
        starts = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device=device)
        lengths = torch.tensor(contexts, dtype=torch.int32, device=device)
        step.describe(starts, lengths, len(expected), first_prefill, first_dense)
        untouched = [[-7, -7, -7]] * (CAPACITY - len(expected))
        assert torch.stack(buffers, dim=1).tolist() == expected + untouched

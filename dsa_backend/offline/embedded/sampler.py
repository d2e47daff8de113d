"""Choosing the next token of each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_backend.offline.engine import Sampling

# Colder sampling is greedy in effect, and dividing by it could overflow.
_LOWEST_TEMPERATURE = 1e-5


def sample(logits: Tensor, sampling: Sampling, draws: Sequence[float]) -> list[int]:
    """Draw one token per row of `logits`, given a uniform number in [0, 1) for each."""
    if not logits.isfinite().all():
        raise RuntimeError("the model produced logits that are not finite")
    if sampling.temperature < _LOWEST_TEMPERATURE:
        return logits.argmax(-1).tolist()
    probabilities, tokens = (logits / sampling.temperature).softmax(-1).sort(descending=True)
    cumulative = probabilities.double().cumsum(-1)
    # The nucleus ends with the first token at which the mass reaches top_p.
    last = torch.searchsorted(cumulative, sampling.top_p * cumulative[:, -1:])
    uniform = cumulative.new_tensor(draws)[:, None]
    ranks = torch.searchsorted(cumulative, uniform * cumulative.gather(1, last))
    return tokens.gather(1, ranks)[:, 0].tolist()

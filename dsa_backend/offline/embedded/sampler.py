"""Choosing a request's next token, in the order in which vLLM applies the options."""

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from dsa_backend.offline.engine import LOWEST_TEMPERATURE, Sampling

_MOST_BIAS = 100


def penalize(
    logits: Tensor, sampling: Sampling, token_ids: list[int], prompt_length: int
) -> Tensor:
    """`logits` is one row, and `token_ids` the prompt and the output so far."""
    if biases := sampling.logit_bias:
        tokens = torch.tensor(list(map(int, biases)), device=logits.device)
        values = logits.new_tensor(list(biases.values())).clamp(-_MOST_BIAS, _MOST_BIAS)
        logits = logits.index_add(0, tokens, values)
    if sampling.repetition_penalty != 1:
        processor = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        logits = processor(torch.tensor([token_ids], device=logits.device), logits[None])[0]
    if sampling.frequency_penalty or sampling.presence_penalty:
        output = torch.tensor(token_ids[prompt_length:], dtype=torch.int64, device=logits.device)
        counts = output.bincount(minlength=len(logits))
        logits = logits - sampling.frequency_penalty * counts
        logits = logits - sampling.presence_penalty * (counts > 0)
    return logits


def sample(logits: Tensor, sampling: Sampling, draw: float) -> Tensor:
    """Draw a token from one row of logits, given a uniform number in [0, 1)."""
    if sampling.temperature < LOWEST_TEMPERATURE:
        return logits.argmax()
    scores = (logits[None] / sampling.temperature).nan_to_num()  # a tiny penalty can overflow
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    if sampling.top_k > 0:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    probabilities, tokens = scores[0].softmax(-1).sort(descending=True)
    cumulative = probabilities.double().cumsum(-1)
    # The nucleus ends with the first token at which the mass reaches top_p.
    last = torch.searchsorted(cumulative, sampling.top_p * cumulative[-1:])
    return tokens[torch.searchsorted(cumulative, draw * cumulative[last])][0]

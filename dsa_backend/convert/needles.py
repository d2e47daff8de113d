"""Needle retrieval: one sentence hides in a long text, which ends by starting it again."""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend.convert.corpus import encode

_THINGS = ("lighthouse", "orchard", "observatory", "harbour", "bakery", "museum", "glacier", "mill")


class Needle(NamedTuple):
    tokens: Tensor  # the text, the question and the answer
    answer: int  # how many of the last tokens the model must predict


def hide_needle(tokenizer: Any, sequences: Tensor, number: int, count: int) -> Needle:
    """Return needle `number` of `count`. Their depths are spread evenly over the text."""
    draw = random.Random(number)
    question = f"\n\nThe secret code of the {draw.choice(_THINGS)} is"
    answered = f"{question} {draw.randrange(10000, 100000)}"
    needle, ending = encode(tokenizer, f"{answered}.\n\n"), encode(tokenizer, answered)
    text = sequences[number % len(sequences), : -len(needle) - len(ending)]
    depth = 1 + int((number + 0.5) / count * (len(text) - 1))
    tokens = torch.cat([text[:depth], needle, text[depth:], ending])
    return Needle(tokens, len(ending) - len(encode(tokenizer, question)))

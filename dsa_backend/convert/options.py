"""The settings of a conversion."""

import math
from dataclasses import dataclass
from typing import Any

from dsa_backend.offline.errors import InputError

MIN_LENGTH = 128  # leaves text around a needle and its question
MAX_TOP_K = 2048  # vLLM's limit


@dataclass(frozen=True, kw_only=True)
class Options:
    top_k: int = 2048  # the keys that a query attends to
    length: int | None = None  # tokens in a sequence: 8,192, or the model's context if shorter
    steps: int | None = None  # of one sequence a GPU: 1,000 among the GPUs, and at least 250
    share: int = 1  # neighbouring layers that use one indexer
    queries: int = 2048  # of a sequence, on which the loss is taken; each sees all its keys
    learning_rate: float = 0.4  # in units that suit every model; see optimizer.py
    needles: int = 32  # in the report
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"top_k": 1, "share": 1, "queries": 1, "needles": 0, "seed": 0}.items():
            check_count(name, getattr(self, name), least)
        if self.top_k > MAX_TOP_K:
            raise InputError(f"top_k must be at most {MAX_TOP_K}, not {self.top_k}")
        if self.length is not None:
            check_count("length", self.length, MIN_LENGTH)
        if self.steps is not None:
            check_count("steps", self.steps, 1)
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be finite and above 0, not {self.learning_rate}")


def check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


def choose_length(asked: int | None, config: Any) -> int:
    rope = config.rope_parameters
    context = config.max_position_embeddings
    if rope["rope_type"] in ("linear", "dynamic", "yarn"):  # these stretch the stated context
        trained = rope.get("original_max_position_embeddings") or context
        context = max(context, int(trained * (rope.get("factor") or 1)))
    length = min(8192, context) if asked is None else asked
    check_count("length", length, MIN_LENGTH)
    if length > context:
        raise InputError(f"length is {length}, but the model's context is {context} tokens")
    return length

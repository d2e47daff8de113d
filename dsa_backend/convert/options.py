"""The settings of a conversion."""

from dataclasses import dataclass
from typing import Any

from dsa_backend.offline.errors import InputError
from dsa_backend.offline.options import POSITIVE, Declared, at_least, at_most, check, option

MIN_LENGTH = 128  # leaves text around a needle and its question
MAX_TOP_K = 2048  # vLLM's limit


@dataclass(frozen=True, kw_only=True)
class Options(Declared):
    top_k: int = option(2048, "keys that a query attends to", at_least(1), at_most(MAX_TOP_K))
    length: int | None = option(
        None,
        "tokens in a sequence (default: 8192, or the model's context if shorter)",
        at_least(MIN_LENGTH),
    )
    steps: int | None = option(
        None,
        "each of one sequence a GPU (default: 1000 among the GPUs, and at least 250)",
        at_least(1),
    )
    share: int = option(1, "neighbouring layers that use one indexer", at_least(1))
    queries: int = option(2048, "of a sequence, for the loss; each sees all its keys", at_least(1))
    learning_rate: float = option(0.4, "in units that suit every model; see optimizer.py", POSITIVE)
    needles: int = option(32, "needles in the report", at_least(0))
    seed: int = option(0, "seed of the initial weights and the sampling", at_least(0))


def choose_length(asked: int | None, config: Any) -> int:
    rope = config.rope_parameters
    context = config.max_position_embeddings
    if rope["rope_type"] in ("linear", "dynamic", "yarn"):  # these stretch the stated context
        trained = rope.get("original_max_position_embeddings") or context
        context = max(context, int(trained * (rope.get("factor") or 1)))
    length = min(8192, context) if asked is None else asked
    check("length", length, at_least(MIN_LENGTH))
    if length > context:
        raise InputError(f"length is {length}, but the model's context is {context} tokens")
    return length

"""One continuation of one prompt, from its request to its last update."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dsa_backend.offline.engine import Logprobs, Sampling, Update

if TYPE_CHECKING:
    from dsa_backend.selections import Selections

Likeliest = list[list[Any]]  # [token id, log-probability] pairs at one position, the best first


@dataclass(eq=False)
class Sample:
    index: int  # of its line among the prompts
    number: int  # among that line's samples
    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    selections: "Selections | None" = None

    def add(self, update: Update) -> None:
        self.token_ids += update.token_ids
        self.text += update.text
        self.logprobs += update.logprobs
        self.prompt_logprobs += update.prompt_logprobs
        self.finish_reason, self.stop_reason = update.finish_reason, update.stop_reason
        self.selections = update.selections


def seeds(sampling: Sampling, line: int | str | None) -> list[int]:
    """A stream of its own makes a sample independent of batching and of interruptions.

    `line` sets apart the lines that share a seed. A line's own seed is used as vLLM uses it.
    """
    digest = hashlib.sha256(f"{sampling.seed} {line!r}".encode()).digest()
    first = sampling.seed if line is None else int.from_bytes(digest[:7])
    return [(first + number) % 2**63 for number in range(sampling.n)]


def likeliest(position: Logprobs, count: int) -> Likeliest:
    pairs = [[token, finite(entry.logprob)] for token, entry in position.items()]
    return sorted(pairs, key=lambda pair: -pair[1])[:count]


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this instead."""
    return max(logprob, -9999.0)

"""What the generator asks of an engine. Engines see token ids only."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dsa_backend.offline.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens. A temperature of 0 is greedy."""

    max_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.max_tokens, int) or self.max_tokens < 1:
            raise InputError(f"max_tokens must be a positive integer, not {self.max_tokens!r}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be finite and at least 0, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be an integer in [0, 2**63), not {self.seed!r}")


class Request(NamedTuple):
    id: int
    token_ids: list[int]
    seed: int


class Update(NamedTuple):
    """The tokens that one step added to one request."""

    id: int
    token_ids: list[int]
    finish_reason: str | None


Steps = Generator[list[Update], None, None]


class Engine(Protocol):
    """Construction reads the configuration and tokenizer, so prompts are checked before weights."""

    tokenizer: Any  # None with `skip_tokenizer_init`
    vocab_size: int
    max_length: int  # of prompt and output together; `start` may lower it

    def start(self) -> None:
        """Load the weights and allocate the cache, unless that is done."""

    def run(self, requests: Sequence[Request], sampling: Sampling) -> Steps:
        """Yield after every step. Closing the generator abandons the unfinished requests."""

    def close(self) -> None:
        """Free the weights and the cache."""

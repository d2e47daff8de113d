"""Which tokens run in the next step.

A request is admitted, first come first served, once there is a state slot, and pages for its prompt
and its whole output. Nothing is ever preempted: once a request has run, it runs in every step until
it finishes.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dsa_backend.offline.embedded.cache import Cache


@dataclass(eq=False)
class Sequence:
    id: int
    token_ids: list[int]  # the prompt, then the output so far
    max_length: int
    first_scored: int = 0  # it needs the logits from this position on
    cached: int = 0  # how many of the tokens are in the cache


class Chunk(NamedTuple):
    """Positions `[start, stop)` of a sequence."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def scored(self) -> range:
        return range(max(self.start, self.sequence.first_scored), self.stop)


class Scheduler:
    def __init__(self, sequences: Iterable[Sequence], cache: Cache) -> None:
        self._waiting, self._cache = deque(sequences), cache
        self._running: list[Sequence] = []
        cache.release_all()  # an earlier run may have been interrupted

    def next_chunks(self) -> list[Chunk]:
        """Take the next step's tokens, oldest request first. Empty when all have finished."""
        self._admit()
        chunks = []
        budget = self._cache.max_step_tokens
        for sequence in self._running:
            count = min(len(sequence.token_ids) - sequence.cached, budget)
            if count == 0:
                break
            chunks.append(Chunk(sequence, sequence.cached, sequence.cached + count))
            sequence.cached += count
            budget -= count
        return chunks

    def finish(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.release(sequence.id)

    def _admit(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            if self._running and not self._cache.can_reserve(sequence.id, sequence.max_length):
                return
            # With nothing running no page will free up, so a request that is too large raises.
            self._cache.reserve(sequence.id, sequence.max_length)
            self._running.append(self._waiting.popleft())

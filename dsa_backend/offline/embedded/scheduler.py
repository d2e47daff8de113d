"""Which tokens run in the next step.

A request is admitted, first come first served, once there are pages for its prompt and its whole
output. Nothing is ever preempted, and an admitted request always finishes.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dsa_kv_cache import PageAllocator


@dataclass(eq=False)
class Sequence:
    id: int
    token_ids: list[int]  # the prompt, then the output so far
    max_length: int
    cached: int = 0  # how many of the tokens are in the cache


class Chunk(NamedTuple):
    """Positions `[start, stop)` of a sequence."""

    sequence: Sequence
    start: int
    stop: int


class Scheduler:
    def __init__(
        self,
        sequences: Iterable[Sequence],
        allocator: PageAllocator,
        max_sequences: int,
        max_tokens: int,
    ) -> None:
        self._waiting = deque(sequences)
        self._running: list[Sequence] = []
        self._allocator = allocator
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens

    def next_chunks(self) -> list[Chunk]:
        """Take the next step's tokens, oldest request first. Empty when all have finished."""
        self._admit()
        chunks = []
        budget = self._max_tokens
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
        self._allocator.release(sequence.id)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_sequences:
            sequence = self._waiting[0]
            if self._running and not self._allocator.can_reserve(sequence.id, sequence.max_length):
                return
            # With nothing running no page will free up, so a request that is too large raises.
            self._allocator.reserve(sequence.id, sequence.max_length)
            self._running.append(self._waiting.popleft())

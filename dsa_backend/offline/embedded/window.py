"""Pages for a sliding window. They are freed as it moves, so their number is fixed."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_kv_cache import PageAllocator, slot_mapping

PAGE_SIZE = 64


class WindowStep(NamedTuple):
    """Positions here count from the first page that a request still needs."""

    block_table: Tensor
    ends: Tensor
    slots: Tensor


class WindowAllocator:
    """The same page numbers serve every layer. Pages belong to a state slot and a page's place."""

    def __init__(self, cache: Cache, size: int) -> None:
        self._cache, self._size = cache, size
        # A request's rows may straddle a page at either end.
        per_request = -(-size // PAGE_SIZE) + 2
        self.num_pages = per_request * cache.states.num_slots + cache.max_step_tokens // PAGE_SIZE
        self._allocator = PageAllocator(self.num_pages, PAGE_SIZE)
        self._held: dict[int, range] = {}
        self._stops: dict[int, int] = {}  # of the previous step's chunks

    def advance(self, batch: Batch) -> WindowStep:
        states = self._cache.states.slots(
            [chunk.sequence.id for chunk in batch.chunks], "cpu"
        ).tolist()
        # Every page that the last step left behind is free before this one takes any.
        for state, stop in self._stops.items():
            self._hold(state, self._pages(stop, stop))
        self._stops = {}
        tables, firsts = [], []
        for state, (_, start, stop) in zip(states, batch.chunks, strict=True):
            self._hold(state, pages := self._pages(start, stop))
            self._stops[state] = stop
            tables.append(self._allocator.block_table([(state, n) for n in pages], "cpu")[:, 0])
            firsts.append(pages.start * PAGE_SIZE)

        device = batch.positions.device
        table = torch.nn.utils.rnn.pad_sequence(tables, True, -1).to(device)
        positions = batch.positions - torch.tensor(firsts, device=device)[batch.owners]
        slots = slot_mapping(table, batch.owners, positions, PAGE_SIZE)
        return WindowStep(table, (positions + 1).int(), slots)

    def _pages(self, start: int, stop: int) -> range:
        """The places of the pages that positions `[start, stop)` read and write."""
        return range(max(start - self._size + 1, 0) // PAGE_SIZE, -(-stop // PAGE_SIZE))

    def _hold(self, state: int, pages: range) -> None:
        for place in self._held.get(state, ()):
            if place not in pages:
                self._allocator.release((state, place))
        for place in pages:
            self._allocator.reserve((state, place), PAGE_SIZE)
        self._held[state] = pages

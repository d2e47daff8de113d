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
        self._held: set[tuple[int, int]] = set()
        self._stops: dict[int, int] = {}  # of each state slot's latest chunk

    def advance(self, batch: Batch) -> WindowStep:
        ids = [chunk.sequence.id for chunk in batch.chunks]
        states = self._cache.states.slots(ids, "cpu").tolist()
        places = {state: self._places(stop, stop) for state, stop in self._stops.items()}
        for state, (_, start, stop) in zip(states, batch.chunks, strict=True):
            places[state], self._stops[state] = self._places(start, stop), stop
        needed = {(state, place) for state, own in places.items() for place in own}
        for page in self._held - needed:
            self._allocator.release(page)
        for page in needed - self._held:
            self._allocator.reserve(page, PAGE_SIZE)
        self._held = needed

        tables = [
            self._allocator.block_table([(s, n) for n in places[s]], "cpu")[:, 0] for s in states
        ]
        firsts = [places[state].start * PAGE_SIZE for state in states]
        device = batch.positions.device
        table = torch.nn.utils.rnn.pad_sequence(tables, True, -1).to(device)
        positions = batch.positions - torch.tensor(firsts, device=device)[batch.owners]
        slots = slot_mapping(table, batch.owners, positions, PAGE_SIZE)
        return WindowStep(table, (positions + 1).int(), slots)

    def _places(self, start: int, stop: int) -> range:
        """The places of the pages that positions `[start, stop)` read and write."""
        return range(max(start - self._size + 1, 0) // PAGE_SIZE, -(-stop // PAGE_SIZE))

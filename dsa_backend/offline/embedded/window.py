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
    """The same page numbers serve every layer. A page belongs to a request and a place in it."""

    def __init__(self, cache: Cache, size: int) -> None:
        self._size = size
        # A request's rows may straddle a page at either end.
        per_request = -(-size // PAGE_SIZE) + 2
        self.num_pages = per_request * cache.states.num_slots + cache.max_step_tokens // PAGE_SIZE
        self._allocator = PageAllocator(self.num_pages, PAGE_SIZE)
        self._held: set[tuple[int, int]] = set()

    def advance(self, batch: Batch) -> WindowStep:
        """A request that is not in the batch has ended, since none skips a step."""
        places = {sequence.id: self._places(start, stop) for sequence, start, stop in batch.chunks}
        needed = {(id, place) for id, own in places.items() for place in own}
        for page in self._held - needed:
            self._allocator.release(page)
        for page in needed - self._held:
            self._allocator.reserve(page, PAGE_SIZE)
        self._held = needed

        pages = ([(id, place) for place in own] for id, own in places.items())
        tables = [self._allocator.block_table(own, "cpu")[:, 0] for own in pages]
        firsts = [own.start * PAGE_SIZE for own in places.values()]
        device = batch.positions.device
        table = torch.nn.utils.rnn.pad_sequence(tables, True, -1).to(device)
        positions = batch.positions - torch.tensor(firsts, device=device)[batch.owners]
        slots = slot_mapping(table, batch.owners, positions, PAGE_SIZE)
        return WindowStep(table, (positions + 1).int(), slots)

    def _places(self, start: int, stop: int) -> range:
        """The places of the pages that positions `[start, stop)` read and write."""
        return range(max(start - self._size + 1, 0) // PAGE_SIZE, -(-stop // PAGE_SIZE))

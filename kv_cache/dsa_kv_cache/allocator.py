"""Which request owns which pages. The same page numbers serve every layer's caches."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor


class OutOfPagesError(RuntimeError):
    """A reservation did not fit. The allocator is as it was before the call."""


class PageAllocator:
    """Hands out pages to requests, which are named by any hashable value."""

    def __init__(self, num_pages: int, page_size: int = 64) -> None:
        if num_pages < 1 or page_size < 1:
            raise ValueError(
                f"num_pages and page_size must be positive, not {num_pages}, {page_size}"
            )
        self.num_pages = num_pages
        self.page_size = page_size
        self._free = list(reversed(range(num_pages)))
        self._owned: dict[Hashable, list[int]] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def can_reserve(self, request: Hashable, tokens: int) -> bool:
        return self._missing_pages(request, tokens) <= len(self._free)

    def reserve(self, request: Hashable, tokens: int) -> None:
        """Grow `request` to hold `tokens` in all. It keeps the pages that it has."""
        missing = self._missing_pages(request, tokens)
        if missing > len(self._free):
            raise OutOfPagesError(
                f"request {request!r} needs {missing} more pages of {self.page_size} to hold "
                f"{tokens} tokens, but {len(self._free)} of {self.num_pages} are free"
            )
        self._owned.setdefault(request, []).extend(self._free.pop() for _ in range(missing))

    def release(self, request: Hashable) -> None:
        self._free.extend(reversed(self._pages_of(request)))
        del self._owned[request]

    def block_table(
        self, requests: Sequence[Hashable], device: torch.device | str | None = None
    ) -> Tensor:
        """Return int32 [requests, most pages]: each request's pages in order, then -1."""
        rows = [self._pages_of(request) for request in requests]
        table = np.full((len(rows), max(map(len, rows), default=0)), -1, dtype=np.int32)
        for row, pages in zip(table, rows, strict=True):
            row[: len(pages)] = pages
        return torch.as_tensor(table, device=device)

    def _missing_pages(self, request: Hashable, tokens: int) -> int:
        if tokens < 0:
            raise ValueError(f"tokens must not be negative, not {tokens}")
        return max(-(-tokens // self.page_size) - len(self._owned.get(request, ())), 0)

    def _pages_of(self, request: Hashable) -> list[int]:
        if request not in self._owned:
            raise KeyError(f"request {request!r} has no reservation")
        return self._owned[request]

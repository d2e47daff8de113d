"""What the runner keeps of each request between steps: pages, and a slot for states."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_kv_cache import PageAllocator, StateSlots


class Cache(PageAllocator):
    """Makes the layers' pages, and gives a request its state slot along with its pages.

    A page stands for `page_size` tokens in every layer, however many rows a layer keeps for them.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        dtype: torch.dtype,
        device: torch.device,
        max_sequences: int,
        max_step_tokens: int,
        fp8_indexer: bool = True,
    ) -> None:
        super().__init__(num_pages, page_size)
        self.dtype, self.device, self.max_step_tokens = dtype, device, max_step_tokens
        self.index_dtype = torch.float8_e4m3fn if fp8_indexer else dtype
        self.states = StateSlots(max_sequences)
        self.paged: list[Tensor] = []  # every layer's pages
        self.fixed: list[Tensor] = []  # its states and windows, which do not grow with the pages

    def new_pages(self, empty: Callable[..., Tensor], ratio: int = 1, **layout: Any) -> Tensor:
        """`empty` is one of `dsa_kv_cache`'s. A row stands for `ratio` tokens."""
        layout = {"dtype": self.dtype, "device": self.device} | layout
        self.paged.append(empty(self.num_pages, self.page_size // ratio, **layout))
        return self.paged[-1]

    def new_index_pages(self, ratio: int = 1) -> Tensor:
        return self.new_pages(dsa_kv_cache.empty_index_pages, ratio, dtype=self.index_dtype)

    def new_window_pages(self, count: int, size: int, **layout: Any) -> Tensor:
        empty = dsa_kv_cache.empty_latent_pages
        self.fixed.append(empty(count, size, dtype=self.dtype, device=self.device, **layout))
        return self.fixed[-1]

    def new_states(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self.fixed.append(self.states.new_pool(*shape, dtype=dtype, device=self.device))
        return self.fixed[-1]

    def can_reserve(self, request: Hashable, tokens: int) -> bool:
        return super().can_reserve(request, tokens) and self.states.can_reserve(request)

    def reserve(self, request: Hashable, tokens: int) -> None:
        super().reserve(request, tokens)
        self.states.reserve(request)

    def release(self, request: Hashable) -> None:
        super().release(request)
        self.states.release(request)

    def release_all(self) -> None:
        for request in list(self._owned):
            self.release(request)

"""Pages of 64 tokens within the blocks of a model that also keeps recurrent states.

vLLM makes such a block as large as a state, which is no power of two, and puts other layers' blocks
between one and the next. So our pages are a view in which one begins at every `unit` elements, and
a table of our own picks those that lie within the request's blocks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dsa_backend.vllm.support import PAGE_SIZE

# Of the distance between blocks, in bytes. It keeps the pages of 2 TiB countable in an int32.
ALIGNMENT = 1024


def as_pages(blocks: Tensor) -> Tensor:
    count, size, width = blocks.shape
    unit = _unit(blocks)
    last = (count - 1) * blocks.stride(0) + (size - PAGE_SIZE) * width
    return blocks.as_strided((last // unit + 1, PAGE_SIZE, width), (unit, width, 1))


def _unit(blocks: Tensor) -> int:
    return math.gcd(blocks.stride(0), PAGE_SIZE * blocks.shape[2])


class PageTable:
    """A table for `as_pages(layer.kv_cache)`, in a buffer that persists for CUDA graphs."""

    def __init__(self, layer: Any, requests: int) -> None:
        self._layer, self._requests = layer, requests
        self._table: Tensor | None = None

    def fill(self, block_table: Tensor, longest: int | None = None) -> None:
        """Translate the blocks that hold the first `longest` tokens, or all."""
        blocks, (rows, columns) = self._layer.kv_cache, block_table.shape
        size, unit = blocks.shape[1], _unit(blocks)
        if self._table is None:  # the cache is bound after its builders are made
            pages = torch.arange(size // PAGE_SIZE, dtype=torch.int32, device=block_table.device)
            self._within = pages * (PAGE_SIZE * blocks.shape[2] // unit)
            self._table = pages.new_zeros((self._requests, columns, len(pages)))
        used = columns if longest is None else -(-longest // size)
        torch.add(
            self._within,
            block_table[:, :used, None],
            alpha=blocks.stride(0) // unit,
            out=self._table[:rows, :used],
        )
        self.pages = self._table[:rows].flatten(1)

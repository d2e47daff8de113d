"""How the launchers describe tensors to the kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_BYTES = 16


def strides(tensor: Tensor, count: int) -> list[int]:
    """The leading strides in bytes."""
    size = tensor.element_size()
    return [stride * size for stride in tensor.stride()[:count]]


def is_chunked(tensor: Tensor) -> bool:
    """Whether rows are dense and can be copied 16 bytes at a time."""
    *outer, inner = tensor.stride()
    size, bits = tensor.element_size(), tensor.data_ptr()
    for stride in outer:
        bits |= stride * size
    return inner == 1 and bits % CHUNK_BYTES == 0


def chunked(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it is not chunked. For inputs much smaller than the cache."""
    return tensor if is_chunked(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def from_row(tensor: Tensor | None, row: int) -> Tensor | None:
    return tensor if tensor is None or row == 0 else tensor[row:]


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def dot_size(size: int) -> int:
    """`size` padded for Triton's products, whose axes are powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


def chunks(count: int, most: int, step: int) -> Iterator[tuple[int, int]]:
    """The first row and size of the fewest even chunks, all starting at a multiple of `step`."""
    steps = ceil_div(count, step)
    size = ceil_div(steps, ceil_div(steps, most // step) or 1) * step
    for first in range(0, count, size or 1):
        yield first, min(size, count - first)

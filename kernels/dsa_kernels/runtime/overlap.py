"""Whether tensors share memory, from their addresses and strides alone."""

import functools
from types import SimpleNamespace

import numpy as np
from torch import Tensor

_View = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and the bytes of an element


def bounds(tensor: Tensor) -> tuple[int, int]:
    """The first byte's address, and that after the last."""
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else _span(*_view(tensor)))


def shares_bytes(a: Tensor, b: Tensor) -> bool:
    """Exact: engines interleave different caches in the pages of one buffer."""
    return _meet(_view(a), _view(b), b.data_ptr() - a.data_ptr())


def repeats_bytes(tensor: Tensor) -> bool:
    """For a tensor whose rows are dense, as those of every output are."""
    return not tensor.is_contiguous() and _repeats(*_view(tensor))


def _view(tensor: Tensor) -> _View:
    return tensor.shape, tensor.stride(), tensor.itemsize


@functools.lru_cache(maxsize=4096)
def _span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    return (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * itemsize


@functools.lru_cache(maxsize=4096)
def _repeats(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    return shape[0] > 1 and strides[0] * itemsize < _span(shape[1:], strides[1:], itemsize)


@functools.lru_cache(maxsize=4096)
def _meet(a: _View, b: _View, distance: int) -> bool:
    base = 1 + abs(distance)
    return np.shares_memory(_outline(base, *a), _outline(base + distance, *b))


def _outline(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> np.ndarray:
    """An array for NumPy's solver. It must never be read."""
    layout = {"shape": tuple(shape), "strides": tuple(stride * itemsize for stride in strides)}
    memory = {"data": (address, True), "typestr": f"|V{itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout | memory))

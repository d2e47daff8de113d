"""Scratch memory for the GPU kernels."""

import math

import torch

BYTES = 128 << 20


def borrow(device: torch.device) -> torch.Tensor:
    """Scratch bytes that last as long as the returned tensor.

    PyTorch's allocator makes this safe across streams and inside CUDA graphs. Every call asks
    for the same size, so the allocator hands back one cached block however the context grows.
    """
    return allocate((BYTES,), torch.uint8, device)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `torch.empty`, which in the deterministic mode would take time to fill the tensor."""
    if not torch.are_deterministic_algorithms_enabled():
        return torch.empty(shape, dtype=dtype, device=device)
    storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage).view(shape)

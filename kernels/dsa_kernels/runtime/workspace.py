"""Scratch memory for the GPU kernels."""

import torch

BYTES = 128 << 20


def borrow(device: torch.device) -> torch.Tensor:
    """Scratch bytes that last as long as the returned tensor.

    PyTorch's allocator makes this safe across streams and inside CUDA graphs. Every call asks
    for the same size, so the allocator hands back one cached block however the context grows.
    """
    return torch.empty(BYTES, dtype=torch.uint8, device=device)


def reserve(device: torch.device) -> None:
    """Allocate the scratch block once, so that an engine's memory profile counts it."""
    borrow(device)

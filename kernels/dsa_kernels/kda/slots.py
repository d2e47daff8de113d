"""Rows of a pool of recurrent states, by slot. Nothing here waits for the GPU."""

import torch
from torch import Tensor


def exists(pool: Tensor, slots: Tensor) -> Tensor:
    return (slots >= 0) & (slots < pool.shape[0])


def read(pool: Tensor, slots: Tensor) -> Tensor:
    """A slot outside the pool reads as zeros."""
    found = exists(pool, slots)
    return pool[slots.where(found, 0)].masked_fill_(~found.view(-1, *[1] * (pool.ndim - 1)), 0)


def write(pool: Tensor, rows: Tensor, slots: Tensor) -> None:
    """A slot outside the pool is skipped."""
    if slots.shape[0] == 0:
        return
    found = exists(pool, slots)
    # Dropping rows would change a shape. Instead they repeat a real write, or rewrite slot 0.
    sources = torch.arange(slots.shape[0], device=slots.device).where(found, found.int().argmax())
    values = rows[sources].to(pool.dtype).where(found.any(), pool[:1])
    pool[slots[sources].where(found.any(), 0)] = values

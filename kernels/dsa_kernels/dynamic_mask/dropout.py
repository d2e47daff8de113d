"""Dropout as a hash of the seed, the query and the key, so no mask is stored.

The Triton kernels compute the same hash, and so drop the same probabilities.
"""

import torch
from torch import Tensor

MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)  # of MurmurHash3's finaliser
_LOW_32 = 0xFFFFFFFF


def draw_seed(probability: float, device: torch.device) -> Tensor | None:
    """Drawing on the device obeys `torch.manual_seed`, checkpointing and CUDA graphs."""
    if not 0 <= probability < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {probability}")
    return torch.randint(2**32, (2,), device=device) if probability else None


def threshold(probability: float) -> int:
    """A probability survives if the upper 31 bits of its hash reach this."""
    return int(probability * 2**31)


def survives(seed: Tensor, rows: Tensor, keys: Tensor, probability: float) -> Tensor:
    """`rows` holds `token * heads + head`, and broadcasts against `keys`."""
    return _mix(_mix(rows + seed[0]) + _mix(keys + seed[1])) >> 1 >= threshold(probability)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = (bits ^ bits >> 16) * MULTIPLIERS[0] & _LOW_32
    bits = (bits ^ bits >> 13) * MULTIPLIERS[1] & _LOW_32
    return bits ^ bits >> 16

"""Sums whose bits do not depend on the order of their terms, for the deterministic gradients.

Integer addition is associative, so kernels add `round(term * scale)` atomically in int64. The
scale stays on the GPU, which spares the host a wait.
"""

import torch
from torch import Tensor

_BITS = 61  # leaves a factor of four for the rounding of the terms and of the bound


def scale_for(bound: Tensor) -> Tensor:
    """The FP32 power of two with which sums up to `bound` fit; NaN unless the bound is finite."""
    bound = bound.float()
    exponent = (_BITS - torch.frexp(bound).exponent).clamp(max=126)
    return ((exponent + 127) << 23).view(torch.float32).where(bound.isfinite(), torch.nan)


def to_float(sums: Tensor, scale: Tensor) -> Tensor:
    return sums.float().div_(scale)

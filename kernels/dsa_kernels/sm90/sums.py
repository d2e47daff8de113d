"""The host's side of `scatter.py`: the table that kernels add to."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.runtime import fixed_point, workspace


def in_channel_order(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Round FP32 sums, and undo the order of every 16 columns, in one copy."""
    ordered = workspace.allocate(sums.shape, dtype, sums.device)
    ordered.view(-1, 2, 4, 2).copy_(sums.view(-1, 4, 2, 2).transpose(1, 2))
    return ordered


class FixedSums(NamedTuple):
    """Of every 32 places in a row, place 4c + i is stored at 8i + c."""

    table: Tensor
    scales: Tensor

    @classmethod
    def zeros(cls, shape: torch.Size, scales: Tensor) -> "FixedSums":
        return cls(scales.new_zeros(shape, dtype=torch.int64), scales)

    def as_floats(self) -> Tensor:
        sums = fixed_point.to_float(self.table, self.scales)
        return sums.view(-1, 4, 8).transpose(1, 2).reshape(sums.shape)

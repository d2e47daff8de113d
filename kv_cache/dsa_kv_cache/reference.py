"""Writing and reading pages in plain PyTorch: the specification of the Triton writers."""

import torch
from torch import Tensor

from dsa_kernels import formats


def write_rows(pages: Tensor, rows: Tensor, rope: Tensor | None, slots: Tensor) -> None:
    formats.write(pages, rows if rope is None else torch.cat([rows, rope], 1), slots)


def read(pages: Tensor, slots: Tensor) -> Tensor:
    exists = (slots >= 0) & (slots.long() < pages.shape[0] * pages.shape[1])
    slots = torch.where(exists, slots, 0).long()
    rows = formats.gather(pages, slots // pages.shape[1], slots % pages.shape[1])
    return formats.dequantise(rows.masked_fill_(~exists[:, None], 0))

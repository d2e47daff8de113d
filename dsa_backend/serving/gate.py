"""The sigmoid gate on attention's output, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES = 2048


def apply_gate(out: Tensor, logits: Tensor) -> None:
    """Multiply `out` [T, H, D], which is contiguous, by the sigmoid of as many `logits`."""
    with torch.cuda.device_of(out):
        dsa_apply_gate[(triton.cdiv(out.numel(), _VALUES),)](
            out, logits.contiguous(), out.numel(), VALUES=_VALUES
        )


@triton.jit
def dsa_apply_gate(out: tl.tensor, logits: tl.tensor, count: int, VALUES: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    gate = tl.sigmoid(tl.load(logits + at, mask=at < count, other=0).to(tl.float32))
    values = tl.load(out + at, mask=at < count, other=0).to(tl.float32)
    tl.store(out + at, (values * gate).to(out.dtype.element_ty), mask=at < count)

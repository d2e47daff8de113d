"""Grouped-query sparse attention in Triton, and the parts of Native Sparse Attention."""

from dsa_kernels.gqa.portable.blocks import choose_blocks
from dsa_kernels.gqa.portable.by_block import backward_by_block
from dsa_kernels.gqa.portable.gates import gated_sum, gated_sum_backward
from dsa_kernels.gqa.portable.launch import attend, backward, can_implement

__all__ = [
    "attend",
    "backward",
    "backward_by_block",
    "can_implement",
    "choose_blocks",
    "gated_sum",
    "gated_sum_backward",
]

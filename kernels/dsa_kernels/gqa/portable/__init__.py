"""Grouped-query sparse attention in Triton, for GPUs without tuned kernels."""

from dsa_kernels.gqa.portable.blocks import choose_blocks
from dsa_kernels.gqa.portable.launch import attend, backward, can_implement

__all__ = ["attend", "backward", "can_implement", "choose_blocks"]

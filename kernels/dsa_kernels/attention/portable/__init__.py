"""Sparse attention in Triton, for any GPU from SM80. See docs/portable.md."""

from dsa_kernels.attention.portable.launch import attend, backward, backward_obstacle, obstacle

__all__ = ["attend", "backward", "backward_obstacle", "obstacle"]

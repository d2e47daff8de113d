"""Sparse attention in Triton, for any GPU from SM80. See docs/development/portable.md."""

from dsa_kernels.attention.portable.launch import (
    attend,
    backward,
    can_implement,
    can_implement_backward,
)

__all__ = ["attend", "backward", "can_implement", "can_implement_backward"]

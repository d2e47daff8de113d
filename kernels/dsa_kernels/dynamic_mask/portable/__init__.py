"""Dynamic mask attention in Triton, for any GPU from SM80. See docs/dynamic_mask.md."""

from dsa_kernels.dynamic_mask.portable.launch import (
    attend,
    attend_pages,
    backward,
    can_implement,
    gather_importance,
)

__all__ = ["attend", "attend_pages", "backward", "can_implement", "gather_importance"]

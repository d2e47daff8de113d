"""Both passes, under the names that every implementation gives them."""

from dsa_kernels.attention.sm90.backward.launch import backward
from dsa_kernels.attention.sm90.backward.launch import can_implement as can_implement_backward
from dsa_kernels.attention.sm90.forward.launch import attend, can_implement

__all__ = ["attend", "backward", "can_implement", "can_implement_backward"]

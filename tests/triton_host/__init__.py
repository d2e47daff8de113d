"""Triton kernels without a GPU: `interpreted` runs them, and `recorded` compiles them."""

from tests.triton_host.cards import CAPABILITIES
from tests.triton_host.compiler import recorded
from tests.triton_host.interpreter import interpreted

__all__ = ["CAPABILITIES", "interpreted", "recorded"]

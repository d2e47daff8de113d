"""KDA on a GPU: whole sequences through fla-core, and a Triton decode step over state slots."""

from dsa_kernels.kda.portable.chunked import can_implement_scan, scan
from dsa_kernels.kda.portable.step import can_implement_decode, decode

__all__ = ["can_implement_decode", "can_implement_scan", "decode", "scan"]

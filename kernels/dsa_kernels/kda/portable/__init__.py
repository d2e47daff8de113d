"""KDA on a GPU: whole sequences through fla-core, and a Triton decode step over state slots."""

from dsa_kernels.kda.portable.chunked import scan, scan_obstacle
from dsa_kernels.kda.portable.step import decode, decode_obstacle

__all__ = ["decode", "decode_obstacle", "scan", "scan_obstacle"]

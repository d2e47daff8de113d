"""The Triton kernels that fill a layer's caches and rotate, on every GPU."""

from dsa_kernels.projection.portable.launch import write_caches
from dsa_kernels.projection.portable.rotary import rotary_embedding

__all__ = ["rotary_embedding", "write_caches"]

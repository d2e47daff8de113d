"""The Triton kernel that fills a layer's caches, on every GPU."""

from dsa_kernels.projection.portable.launch import write_caches

__all__ = ["write_caches"]

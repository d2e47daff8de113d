"""The indexer in Triton, for GPUs without a tuned kernel. See docs/portable.md."""

from dsa_kernels.indexer.portable.launch import obstacle, score_all, select, top_k, top_k_obstacle

__all__ = ["obstacle", "score_all", "select", "top_k", "top_k_obstacle"]

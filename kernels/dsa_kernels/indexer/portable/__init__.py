"""The indexer in Triton, for GPUs without a tuned kernel. See docs/development/portable.md."""

from dsa_kernels.indexer.portable.launch import (
    can_implement,
    can_implement_top_k,
    score_all,
    select,
    top_k,
)

__all__ = ["can_implement", "can_implement_top_k", "score_all", "select", "top_k"]

"""The steps of the indexer's loss in Triton, for GPUs without tuned kernels."""

from dsa_kernels.loss.portable.launch import (
    attention_lse,
    attention_scores,
    indexer_backward,
    indexer_scores,
    obstacle,
)

__all__ = ["attention_lse", "attention_scores", "indexer_backward", "indexer_scores", "obstacle"]

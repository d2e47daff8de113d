"""The steps of the indexer's loss in Triton, for GPUs without tuned kernels."""

from dsa_kernels.loss.portable.launch import (
    attention_lse,
    attention_scores,
    can_implement,
    indexer_backward,
    indexer_scores,
)

__all__ = [
    "attention_lse",
    "attention_scores",
    "can_implement",
    "indexer_backward",
    "indexer_scores",
]

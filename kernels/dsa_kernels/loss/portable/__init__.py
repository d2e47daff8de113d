"""The steps of the indexer's loss in Triton."""

from dsa_kernels.loss.portable.launch import (
    CHUNK_GROWTH,
    attention_lse,
    attention_scores,
    can_implement,
    indexer_backward,
    indexer_scores,
    kl_divergence,
)

__all__ = [
    "CHUNK_GROWTH",
    "attention_lse",
    "attention_scores",
    "can_implement",
    "indexer_backward",
    "indexer_scores",
    "kl_divergence",
]

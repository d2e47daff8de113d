"""The operators of DeepSeek Sparse Attention, on plain tensors. See docs/operators.md."""

from dsa_kernels.attention.call import Window
from dsa_kernels.attention.ops import paged_sparse_attention, sparse_attention
from dsa_kernels.dynamic_mask.ops import dense_dynamic_mask_attention, dynamic_mask_attention
from dsa_kernels.dynamic_mask.paged import paged_dynamic_mask_attention
from dsa_kernels.gqa.nsa import native_sparse_attention
from dsa_kernels.gqa.ops import gqa_sparse_attention, paged_gqa_sparse_attention
from dsa_kernels.indexer.call import Selection
from dsa_kernels.indexer.ops import indexer_scores, indexer_topk, paged_indexer_topk, top_k
from dsa_kernels.kda.module import KimiDeltaAttention
from dsa_kernels.kda.ops import kda, kda_decode
from dsa_kernels.loss.ops import indexer_loss
from dsa_kernels.projection.latent import attend_and_project, project_latent
from dsa_kernels.projection.rotary import rotary_embedding
from dsa_kernels.projection.weights import IndexerWeights, LatentWeights, Linear, Norm
from dsa_kernels.ranges import causal_ranges

__all__ = [
    "IndexerWeights",
    "KimiDeltaAttention",
    "LatentWeights",
    "Linear",
    "Norm",
    "Selection",
    "Window",
    "attend_and_project",
    "causal_ranges",
    "dense_dynamic_mask_attention",
    "dynamic_mask_attention",
    "gqa_sparse_attention",
    "indexer_loss",
    "indexer_scores",
    "indexer_topk",
    "kda",
    "kda_decode",
    "native_sparse_attention",
    "paged_dynamic_mask_attention",
    "paged_gqa_sparse_attention",
    "paged_indexer_topk",
    "paged_sparse_attention",
    "project_latent",
    "rotary_embedding",
    "sparse_attention",
    "top_k",
]

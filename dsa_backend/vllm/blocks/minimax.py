"""MiniMax-M3. vLLM's scores stay: each is a block's largest product, which ours are not."""

import functools
from typing import Any

import torch
from torch import Tensor

from dsa_backend.serving.best_blocks import best_blocks
from dsa_backend.vllm import kernels
from dsa_backend.vllm.blocks import PAGE_SIZE, warm_up
from dsa_backend.vllm.blocks.attention import MetadataBuilder, adopt_after_loading, attend
from dsa_backend.vllm.declared import OurAttention
from dsa_backend.vllm.internals import (
    MiniMaxM3SparseAttention,
    MiniMaxM3SparseBackend,
    MiniMaxM3SparseImpl,
    get_forward_context,
    minimax_m3_index_decode_score,
    patches,
)

_LONGEST_RANKED = 1 << 17  # tokens; the work of `best_blocks` grows with their square


def prepare(worker: Any) -> None:
    patches.wrap("minimax_m3_index_decode", _select_decodes)
    adopt_after_loading(worker, MiniMaxM3SparseAttention, _adopt)


def _adopt(layer: Any, device: torch.device) -> None:
    layer.attn_backend, layer.impl = Backend, Implementation(layer, device)
    # vLLM's memory profile calls this in place of the attention.
    reserve = functools.partial(kernels.reserve_workspace, device, layer.impl.implementation)
    patches.follow(layer.indexer, "reserve_workspace", reserve)


class Backend(OurAttention, MiniMaxM3SparseBackend):
    builder = MetadataBuilder


class Implementation(MiniMaxM3SparseImpl):
    def __init__(self, layer: Any, device: torch.device) -> None:
        heads, kv_heads, width = layer.num_heads, layer.num_kv_heads, layer.head_dim
        k, block = layer.impl.topk_blocks, layer.impl.block_size
        super().__init__(
            *(heads, width, layer.scaling, kv_heads, layer.kv_cache_dtype),
            topk_blocks=k,
            sparse_block_size=block,
        )
        fp8_cache = layer.kv_cache_torch_dtype.itemsize == 1
        self.sizes = warm_up.BlockedLayer(None, heads, kv_heads, width, k, block, fp8_cache)
        self.implementation = kernels.implementation(device)

    def forward(self, layer: Any, query: Tensor, kv_cache: Tensor, output: Tensor) -> Tensor:
        step = get_forward_context().attn_metadata
        if isinstance(step, dict):
            q, out = (x.unflatten(1, (self.num_heads, -1)) for x in (query, output))
            segments = step[layer.layer_name].segments
            attend(layer, segments, q, kv_cache, layer.topk_indices_buffer, out)
        return output


def _select_decodes(stock: Any, *arguments: Any, out: Tensor, **options: Any) -> Tensor:
    """vLLM's scores, without its two launches of top-k."""
    q, cache, table, lengths, longest, _, *others, each, most = arguments
    if longest > _LONGEST_RANKED:
        return stock(*arguments, out=out, **options)
    scoring = q, cache, table, lengths, longest, *others, each, most
    out = out[:, : len(q)]
    best_blocks(minimax_m3_index_decode_score(*scoring, **options), lengths, each, PAGE_SIZE, out)
    return out

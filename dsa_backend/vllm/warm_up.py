"""Makes Triton compile the portable kernels, which it does only when they are launched."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend.vllm.support import PAGE_SIZE
from dsa_kernels import (
    Window,
    paged_gqa_sparse_attention,
    paged_indexer_topk,
    paged_sparse_attention,
)
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kv_cache import empty_index_pages, empty_latent_pages

_POOL_PAGE_SIZES = (32, 64)  # vLLM takes the larger that divides its block
_V4_PAGE_SIZES = (64, 2)  # 256 tokens at ratios 4 and 128
# One query leaves a GPU nearly idle and this many fill it, so they span the launchers' choices.
QUERY_COUNTS = [1 << power for power in range(11)]


class Layer(NamedTuple):
    """What decides which kernels an attention layer and its indexer launch."""

    index_heads: int
    heads: int
    k: int
    fp8_cache: bool
    has_sink: bool = False
    window: int = 0  # DeepSeek-V4's, which comes with planar pages
    rope: bool = True  # whether a row has channels for it beside the latent
    pools: int = 0  # how many the indexer selects, if its keys stand for pools


class GroupedLayer(NamedTuple):
    """The same for a converted model's layer."""

    index_heads: int
    heads: int
    kv_heads: int
    width: int
    k: int
    fp8_cache: bool


def launch_every_variant(
    device: torch.device, layer: Layer | GroupedLayer, batch_invariant: bool = False
) -> None:
    """The queries see no keys, so nothing is read."""
    for count in QUERY_COUNTS:
        zeros = torch.zeros(count, dtype=torch.int32, device=device)
        if isinstance(layer, GroupedLayer):
            select(layer.index_heads, layer.k, zeros, PAGE_SIZE)
            for requests in (1, count):  # a prefill, and decodes
                sizes = PAGE_SIZE, (layer.k,), requests
                attend_grouped(layer, zeros, *sizes, batch_invariant=batch_invariant)
            continue
        for page_size in _POOL_PAGE_SIZES if layer.pools else (PAGE_SIZE,):
            select(layer.index_heads, layer.pools or layer.k, zeros, page_size)
        for page_size in _V4_PAGE_SIZES if layer.window else (PAGE_SIZE,):
            _attend(layer, zeros, page_size, batch_invariant)


def select(
    heads: int, k: int, zeros: Tensor, page_size: int, dtype: torch.dtype = torch.float8_e4m3fn
) -> None:
    shape, table = (len(zeros), heads), zeros.new_zeros(1, 1)
    q = zeros.new_empty((*shape, INDEX_DIM), dtype=dtype)
    weights = zeros.new_empty(shape, dtype=torch.float32)
    pages = empty_index_pages(2, page_size, dtype=dtype, device=zeros.device)
    for tokens_per_request in (1, None):
        paged_indexer_topk(
            q,
            pages,
            weights,
            table,
            zeros,
            zeros,
            k,
            tokens_per_request=tokens_per_request,
            implementation="portable",
        )


def _attend(layer: Layer, zeros: Tensor, page_size: int, batch_invariant: bool) -> None:
    def pages(size: int) -> Tensor:
        dtype = torch.float8_e4m3fn if layer.fp8_cache else torch.bfloat16
        planar = bool(layer.window)
        rows = empty_latent_pages(2, size, dtype=dtype, planar=planar, device=zeros.device)
        return rows if layer.fp8_cache else rows[:, :, :width]

    table = zeros.new_zeros(1, 1)
    width = LATENT_DIM + (ROPE_DIM if layer.rope and not layer.window else 0)
    paged_sparse_attention(
        zeros.new_zeros((len(zeros), layer.heads, width), dtype=torch.bfloat16),
        pages(page_size),
        zeros.new_zeros(len(zeros), layer.k),
        1.0,
        table,
        zeros,
        lengths=zeros,
        sink=zeros.new_zeros(layer.heads, dtype=torch.float32) if layer.has_sink else None,
        window=Window(pages(PAGE_SIZE), table, zeros, layer.window) if layer.window else None,
        batch_invariant=batch_invariant,
        implementation="portable",
    )


def attend_grouped(
    layer: Any, zeros: Tensor, page_size: int, lists: tuple[int, ...], requests: int, **options: Any
) -> None:
    """`lists` is the shape of one query's indices."""
    dtype = torch.float8_e4m3fn if layer.fp8_cache else torch.bfloat16
    pages = zeros.new_empty((2, page_size, layer.kv_heads, 2 * layer.width), dtype=dtype)
    k_pages, v_pages = pages.chunk(2, dim=3)
    scale = zeros.new_ones((), dtype=torch.float32) if layer.fp8_cache else None
    paged_gqa_sparse_attention(
        zeros.new_zeros((len(zeros), layer.heads, layer.width), dtype=torch.bfloat16),
        k_pages,
        v_pages,
        zeros.new_zeros(len(zeros), *lists),
        1.0,
        zeros.new_zeros(requests, 1),
        zeros,
        lengths=zeros,
        k_scale=scale,
        v_scale=scale,
        implementation="portable",
        **options,
    )

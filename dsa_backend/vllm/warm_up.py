"""What decides which kernels a layer can reach, and how to load them before it serves.

Hopper's are loaded by name. Triton compiles the portable ones only when they are launched, so each
layer also makes its calls, with queries that see no keys.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_backend.vllm.support import PAGE_SIZE
from dsa_kernels import (
    Window,
    catalog,
    paged_gqa_sparse_attention,
    paged_indexer_topk,
    paged_sparse_attention,
)
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kv_cache import empty_index_pages, empty_latent_pages

_POOL_PAGE_SIZES = (32, 64)  # vLLM takes the larger that divides its block
_V4_PAGE_SIZES = (64, 2)  # 256 tokens at ratios 4 and 128


class Layer(NamedTuple):
    """A layer of latent attention, or DeepSeek-V4's, and its indexer."""

    index_heads: int
    heads: int
    k: int
    fp8_cache: bool
    has_sink: bool = False
    window: int = 0  # DeepSeek-V4's, which comes with planar pages
    rope: bool = True  # whether a row has channels for it beside the latent
    pools: int = 0  # how many the indexer selects, if its keys stand for pools

    def preload(self, device: torch.device) -> None:
        catalog.preload(
            device,
            index_heads=self.index_heads,
            index_dtype=torch.float8_e4m3fn,
            attention_heads=self.heads,
            rope=self.rope,
            fp8_cache=self.fp8_cache,
            window=bool(self.window),
        )

    def launch(self, zeros: Tensor, batch_invariant: bool) -> None:
        """`zeros` has an int32 for each query."""
        for page_size in _POOL_PAGE_SIZES if self.pools else (PAGE_SIZE,):
            select(self.index_heads, self.pools or self.k, zeros, page_size)
        for page_size in _V4_PAGE_SIZES if self.window else (PAGE_SIZE,):
            _attend(self, zeros, page_size, batch_invariant)


class GroupedLayer(NamedTuple):
    """A converted model's layer."""

    index_heads: int
    heads: int
    kv_heads: int
    width: int
    k: int
    fp8_cache: bool

    def preload(self, device: torch.device) -> None:
        catalog.preload_gqa(
            device, index_heads=self.index_heads, width=self.width, fp8_cache=self.fp8_cache
        )

    def launch(self, zeros: Tensor, batch_invariant: bool) -> None:
        select(self.index_heads, self.k, zeros, PAGE_SIZE)
        for requests in (1, len(zeros)):  # a prefill, and decodes
            sizes = PAGE_SIZE, (self.k,), requests
            attend_grouped(self, zeros, *sizes, batch_invariant=batch_invariant)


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
    width = LATENT_DIM + (ROPE_DIM if layer.rope else 0)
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

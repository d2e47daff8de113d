"""Attention over the listed blocks, on a layer's pages as vLLM holds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.serving import Segment, pages
from dsa_backend.vllm import internals
from dsa_backend.vllm.blocks import PAGE_SIZE


def attend(
    layer: Any, segments: Sequence[Segment], q: Tensor, cache: Tensor, lists: Tensor, out: Tensor
) -> None:
    """`cache` is [P, G, page, 2 * D], with a key and its value in each row."""
    cache, k_scale, v_scale = cache.transpose(1, 2), None, None
    if cache.itemsize == 1:
        cache, (k_scale, v_scale) = cache.view(torch.float8_e4m3fn), internals.cache_scales(layer)
    k_pages, v_pages = pages.subdivided(cache, PAGE_SIZE).chunk(2, dim=3)
    serving.attend_grouped(
        [
            replace(x, block_table=pages.subdivided_table(x.block_table, cache, PAGE_SIZE))
            for x in segments
        ],
        q,
        k_pages,
        v_pages,
        lists,
        layer.impl.scale,
        out,
        block=layer.impl.sizes.block,
        k_scale=k_scale,
        v_scale=v_scale,
        implementation=layer.impl.implementation,
    )

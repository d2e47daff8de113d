"""Loads every kernel that a layer can reach, so that none compiles while serving."""

import functools
from typing import NamedTuple

import torch

from dsa_backend.serving import open_block, pages
from dsa_backend.serving.best_blocks import best_blocks
from dsa_backend.serving.gate import apply_gate
from dsa_backend.vllm.blocks import PAGE_SIZE
from dsa_backend.vllm.internals import logger
from dsa_backend.vllm.support import NAME
from dsa_backend.vllm.warm_up import QUERY_COUNTS, attend_grouped, select


class BlockedLayer(NamedTuple):
    """What decides which kernels a layer launches.

    With an indexer of ours, all heads share a list, which gains the open block, and the output is
    gated. With vLLM's, each KV head has a list.
    """

    index_heads: int | None  # None if the indexer is vLLM's
    heads: int
    kv_heads: int
    width: int
    k: int
    block: int
    fp8_cache: bool


@functools.cache
def take_over(device: torch.device, implementation: str, layer: BlockedLayer) -> None:
    if implementation == "sm90":
        preload_hopper_kernels(device, layer)
    elif implementation == "portable":
        launch_every_variant(device, layer)
    if implementation != "reference":
        launch_helpers(device, layer)
    logger.info(
        "%s took over %ssparse attention (%d heads, %s cache) with its %s kernels",
        NAME,
        "" if layer.index_heads is None else f"the indexer ({layer.index_heads} heads) and ",
        layer.heads,
        "FP8" if layer.fp8_cache else "unquantised",
        implementation,
    )


def launch_every_variant(device: torch.device, layer: BlockedLayer) -> None:
    """Of the portable kernels. The queries see no keys, so nothing is read."""
    lists = (layer.kv_heads, layer.k) if layer.index_heads is None else (layer.k + 1,)
    for count in QUERY_COUNTS:
        zeros = torch.zeros(count, dtype=torch.int32, device=device)
        if layer.index_heads is not None:
            select(layer.index_heads, layer.k, zeros, PAGE_SIZE // layer.block, torch.bfloat16)
        attend_grouped(layer, zeros, PAGE_SIZE, lists, 1, block=layer.block, ends=zeros)


def launch_helpers(device: torch.device, layer: BlockedLayer) -> None:
    selected = torch.zeros(1, layer.k, dtype=torch.int32, device=device)
    pages.subdivided_table(selected, selected.new_empty(1, 2), 1)
    if layer.index_heads is None:
        best_blocks(selected[None].float(), selected[0], 1, layer.block, selected[None].clone())
        return
    open_block.prepend(selected, selected.new_zeros(1, dtype=torch.int64), layer.block)
    apply_gate(*selected.new_zeros((2, 1, layer.heads, layer.width), dtype=torch.bfloat16))


def preload_hopper_kernels(device: torch.device, layer: BlockedLayer) -> None:
    from dsa_kernels import catalog
    from dsa_kernels.jit import driver

    if (verdict := driver.can_implement(device)) is not True:
        raise ValueError(f"The {NAME} attention backend cannot run here: {verdict.reason}")
    catalog.preload_gqa(
        device,
        index_heads=layer.index_heads,
        index_dtype=torch.bfloat16,
        width=layer.width,
        fp8_cache=layer.fp8_cache,
    )

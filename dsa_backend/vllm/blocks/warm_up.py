"""As `vllm.warm_up`, for a layer that selects blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_backend.serving import open_block, pages
from dsa_backend.serving.best_blocks import best_blocks
from dsa_backend.serving.gate import apply_gate
from dsa_backend.vllm.blocks import PAGE_SIZE
from dsa_backend.vllm.warm_up import attend_grouped, select
from dsa_kernels import catalog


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

    def preload(self, device: torch.device) -> None:
        catalog.preload_gqa(
            device,
            index_heads=self.index_heads,
            index_dtype=torch.bfloat16,
            width=self.width,
            fp8_cache=self.fp8_cache,
        )

    def launch(self, zeros: Tensor, batch_invariant: bool) -> None:
        lists = (self.kv_heads, self.k) if self.index_heads is None else (self.k + 1,)
        if self.index_heads is not None:
            select(self.index_heads, self.k, zeros, PAGE_SIZE // self.block, torch.bfloat16)
        attend_grouped(self, zeros, PAGE_SIZE, lists, 1, block=self.block, ends=zeros)

    def launch_helpers(self, device: torch.device) -> None:
        """These Triton kernels run on Hopper too."""
        selected = torch.zeros(1, self.k, dtype=torch.int32, device=device)
        pages.subdivided_table(selected, selected.new_empty(1, 2), 1)
        if self.index_heads is None:
            best_blocks(selected[None].float(), selected[0], 1, self.block, selected[None].clone())
            return
        open_block.prepend(selected, selected.new_zeros(1, dtype=torch.int64), self.block)
        apply_gate(*selected.new_zeros((2, 1, self.heads, self.width), dtype=torch.bfloat16))

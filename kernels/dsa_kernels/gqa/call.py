"""What `ops.py` hands to an implementation of grouped-query attention, once it is checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

WIDTHS = (64, 128, 256)


@dataclass(frozen=True, slots=True)
class GqaCall:
    """Contiguous rows are pages of one row, without a table. No kernel gets an empty tensor."""

    q: Tensor  # [T, heads, width]
    k: Tensor  # [P, page, KV heads, width], of the queries' type or E4M3
    v: Tensor  # the same shape and type
    indices: Tensor  # int32 [T, lists, K]; a query has one list, or one for each KV head
    scale: float
    lengths: Tensor | None = None  # int32 [T, lists]; its last stride may be 0
    block: int = 1  # index i names positions [i * block, (i + 1) * block)
    ends: Tensor | None = None  # int32 [T]
    block_table: Tensor | None = None  # int32 [requests, pages]
    requests: Tensor | None = None  # int32 [T]: each query's row of the block table
    k_scale: Tensor | None = None  # float32 [KV heads], for E4M3 pages; its stride may be 0
    v_scale: Tensor | None = None  # both or neither
    batch_invariant: bool = False

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group_size(self) -> int:
        """The query heads that read one KV head."""
        return self.q.shape[1] // self.k.shape[2]

    @property
    def slots(self) -> int:
        """The positions that a whole list names."""
        return self.indices.shape[2] * self.block

    def positions(self, queries: slice, first: int, stop: int) -> Tensor:
        """Those in some slots, as int64 [queries, lists, slots]. Negative ones do not count."""
        slots = torch.arange(first, stop, device=self.q.device)
        entry = slots // self.block
        positions = self.indices[queries][:, :, entry].long() * self.block + slots % self.block
        if self.lengths is not None:
            positions.masked_fill_(entry >= self.lengths[queries, :, None], -1)
        if self.ends is not None:
            positions.masked_fill_(positions >= self.ends[queries, None, None], -1)
        return positions

"""What `ops.py` hands to an implementation of sparse attention, once the arguments are checked."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from dsa_kernels.formats import LATENT_DIM, ROPE_DIM


class Window(NamedTuple):
    """A second paged cache, of which query t sees positions `[ends[t] - size, ends[t])`."""

    pages: Tensor  # in the format of the selected keys' pages, with any page size
    block_table: Tensor  # int32 [R, max_pages], indexed by the same `requests`
    ends: Tensor  # int32 [T]
    size: int


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """Paged rows have `block_table` and `requests`; contiguous rows have neither.

    Only `indices` may be empty in the forward pass, and only beside a window.
    """

    q_latent: Tensor  # [T, heads, 512]
    q_rope: Tensor | None  # [T, heads, 64]
    kv: Tensor  # [N, width] or pages [P, page, width]; uint8 rows are in an FP8 format
    indices: Tensor  # int32 [T, K]
    scale: float
    lengths: Tensor | None = None  # int32 [T]
    sink: Tensor | None = None  # float [heads]
    block_table: Tensor | None = None  # int32 [requests, pages]
    requests: Tensor | None = None  # int32 [T]: each query's row of the block table
    window: Window | None = None  # only with paged rows
    tokens_per_request: int | None = None  # a hint for speed
    batch_invariant: bool = False

    @property
    def width(self) -> int:
        """The channels of a whole query."""
        return LATENT_DIM if self.q_rope is None else LATENT_DIM + ROPE_DIM

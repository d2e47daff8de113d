"""What `ops.py` hands to an implementation of sparse attention, once the arguments are checked."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """Paged rows have `block_table` and `requests`; contiguous rows have neither."""

    q_latent: Tensor  # [T, heads, 512]
    q_rope: Tensor | None  # [T, heads, 64]
    kv: Tensor  # [N, width] or pages [P, page, width]; uint8 rows are the 656-byte FP8 format
    indices: Tensor  # int32 [T, K]
    scale: float
    lengths: Tensor | None = None  # int32 [T]
    sink: Tensor | None = None  # float [heads]
    block_table: Tensor | None = None  # int32 [requests, pages]
    requests: Tensor | None = None  # int32 [T]: each query's row of the block table

"""What `ops.py` hands to an implementation of the indexer, once the arguments are checked."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Selection(NamedTuple):
    """The keys that each query keeps, in ascending order of index."""

    indices: Tensor  # int32 [T, k], padded with -1
    scores: Tensor | None = None  # float [T, k], padded with -inf
    softmax: Tensor | None = None  # float [T, k] over the selected scores, padded with 0
    lse: Tensor | None = None  # float [T] over all visible keys, -inf for an empty row


@dataclass(frozen=True, slots=True)
class IndexerCall:
    """Contiguous keys have `starts`; paged keys have `block_table` and `requests` instead."""

    q: Tensor  # [T, heads, 128]
    keys: Tensor  # [N, 128], or pages: uint8 [P, page, 132] (planar FP8) or [P, page, 128]
    weights: Tensor  # [T, heads]
    ends: Tensor  # int32 [T]
    max_keys: int  # a row sees at most its first `max_keys` keys
    starts: Tensor | None = None  # int32 [T]
    key_scales: Tensor | None = None  # float32 [N]
    block_table: Tensor | None = None  # int32 [requests, pages]
    requests: Tensor | None = None  # int32 [T]: each query's row of the block table
    tokens_per_request: int | None = None  # a hint for speed; it never changes the result
    q_block_scales: Tensor | None = None  # MXFP8 exponents, uint8 [T, heads, 4]
    key_block_scales: Tensor | None = None  # uint8 [N, 4]; both or neither, and never with pages

"""Which request each query of a step belongs to, and how many keys it sees.

One launch fills persistent buffers from the runner's device tensors, so a step needs no host
synchronisation and CUDA graphs can replay it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


class Rows:
    """A key stands for `ratio` tokens.

    Under context parallelism, keys are dealt out to `ranks` ranks, `interleave` at a time.
    """

    def __init__(
        self,
        capacity: int,
        k: int,
        device: torch.device,
        *,
        ratio: int = 1,
        rank: int = 0,
        ranks: int = 1,
        interleave: int = 1,
    ) -> None:
        self.requests, self.ends, self.lengths = (
            torch.zeros(capacity, dtype=torch.int32, device=device) for _ in range(3)
        )
        self._k, self._ratio = k, ratio
        self._rank, self._ranks, self._interleave = rank, ranks, interleave

    def most_keys_of_a_rank(self, context: int) -> int:
        keys = context // self._ratio
        return min(keys, -(-keys // (self._interleave * self._ranks)) * self._interleave)

    def describe(
        self,
        query_starts: Tensor,
        context_lengths: Tensor,
        row_count: int,
        first_prefill: int,
        first_dense: int,
    ) -> None:
        """Requests are numbered from 0, and again from `first_prefill` and from `first_dense`."""
        request_count = context_lengths.shape[0]
        _describe_rows_kernel[(request_count + 1,)](
            query_starts,
            context_lengths,
            self.requests,
            self.ends,
            self.lengths,
            request_count,
            row_count,
            first_prefill,
            first_dense,
            K=self._k,
            RATIO=self._ratio,
            RANK=self._rank,
            RANKS=self._ranks,
            INTERLEAVE=self._interleave,
            BLOCK=1024,
        )


# Nothing is specialised on, so that this compiles once.
@triton.jit(do_not_specialize=list(range(9)))
def _describe_rows_kernel(
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    requests: tl.tensor,
    ends: tl.tensor,
    lengths: tl.tensor,
    request_count: int,
    row_count: int,
    first_prefill: int,
    first_dense: int,
    K: tl.constexpr,
    RATIO: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per request, and a last one that leaves a graph's padding rows empty."""
    request = tl.program_id(0)
    is_real = request < request_count
    start = tl.load(query_starts + request)
    stop = tl.minimum(tl.load(query_starts + request + 1, mask=is_real, other=row_count), row_count)
    context = tl.load(context_lengths + request, mask=is_real, other=0)
    window_start = tl.where(request >= first_prefill, first_prefill, 0)
    window_start = tl.where(request >= first_dense, first_dense, window_start)
    table_row = tl.where(is_real, request - window_start, 0)
    while start < stop:
        rows = start + tl.arange(0, BLOCK)
        seen = tl.maximum(context - (stop - 1 - rows), 0) // RATIO
        rest = seen % (INTERLEAVE * RANKS) - RANK * INTERLEAVE
        seen = seen // (INTERLEAVE * RANKS) * INTERLEAVE
        seen += tl.minimum(tl.maximum(rest, 0), INTERLEAVE)
        tl.store(requests + rows, table_row, mask=rows < stop)
        tl.store(ends + rows, seen, mask=rows < stop)
        tl.store(lengths + rows, tl.minimum(seen, K), mask=rows < stop)
        start += BLOCK

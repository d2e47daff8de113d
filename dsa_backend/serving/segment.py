"""The part of a step that one call of an operator serves."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Segment:
    """A step's decodes, or its prefills: adjacent rows, for which the kernels take one path."""

    rows: slice  # of the step's queries, indices and outputs
    table_window: tuple[slice, slice]  # the requests and pages in use
    block_table: Tensor  # that window of the cache's table
    requests: Tensor  # each query's row of the window
    ends: Tensor  # how many keys each query sees
    lengths: Tensor  # how many of them it selects
    max_keys: int  # a bound on `ends`
    tokens_per_request: int | None  # None for prefills

    def split(self, size: int) -> list["Segment"]:
        """Cut it into segments of at most `size` rows, without parting a decode's tokens."""
        size -= size % (self.tokens_per_request or 1)
        starts = range(self.rows.start, self.rows.stop, size)
        tensors = (x.split(size) for x in (self.requests, self.ends, self.lengths))
        return [
            replace(self, rows=slice(at, at + len(ends)), requests=own, ends=ends, lengths=lengths)
            for at, own, ends, lengths in zip(starts, *tensors, strict=True)
        ]

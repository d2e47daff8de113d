"""The keys that a row sees, as every indexer kernel reads them."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_kernels.indexer.sm90.parameters import GROUP, SPAN, Rows
from dsa_kernels.sm90 import memory, ptx


class View(NamedTuple):
    """Keys [start, end) of a request. An empty view has start = end = 0."""

    request: Int32
    start: Int32
    end: Int32

    @property
    def first_span(self) -> Int32:
        return self.start >> 8

    @property
    def end_span(self) -> Int32:
        return (self.end + (SPAN - 1)) >> 8

    @property
    def spans(self) -> Int32:
        return self.end_span - self.first_span

    @property
    def origin(self) -> Int32:
        """The key in column 0 of the row's pyramid."""
        return self.start & -SPAN


def view_of(rows: Rows, row: Int32, exists: Any = True) -> View:
    offset = Int64(row) * 4
    start = memory.load(rows.starts + offset, when=(rows.starts != 0) & exists)
    end = memory.load(rows.ends + offset, when=exists)
    request = memory.load(rows.requests + offset, when=(rows.requests != 0) & exists)
    start = ptx.imax(start, 0)
    length = ptx.clamp(ptx.clamp(end, rows.keys) - start, rows.max_keys)
    sees = (length > 0) & (request >= 0) & (request < rows.table_rows)
    return View(request, ptx.choose(sees, start, 0), ptx.choose(sees, start + length, 0))


def store_group(
    rows: Rows, pyramid: Int64, column: Int32, scores: list[Float32], when: Any
) -> None:
    """Write eight adjacent scores and their maximum."""
    memory.store(pyramid + Int64(column * 4), *scores, when=when)
    maximum = pyramid + Int64(rows.width * 4 + (column >> 1))
    memory.store(maximum, ptx.largest(scores[:GROUP]), when=when)

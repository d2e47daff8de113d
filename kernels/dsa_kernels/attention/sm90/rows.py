"""Find the rows that indices name, through a block table or without one."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from dsa_kernels.attention.sm90.parameters import Attend, Cache
from dsa_kernels.formats import PLANAR_VALUE_BYTES
from dsa_kernels.sm90 import memory, ptx

IN_WINDOW = 1 << 22  # marks the offset of a row in the window's cache


class Row(NamedTuple):
    """Where a selected row lies. It counts only if `page` exists."""

    page: Int32
    offset: Int32


def table_row(p: Attend, token: Int32, window: bool = False) -> Int32:
    """The token's row of the block table, or with `window` of the longer table; or -1."""
    request = memory.load(p.requests + Int64(token) * 4, when=p.cache.table != 0, otherwise=-1)
    rows = ptx.imax(p.cache.table_rows, p.window.table_rows) if window else p.cache.table_rows
    return ptx.choose(request < rows, request, -1)


def row_length(p: Attend, token: Int32) -> Int32:
    length = memory.load(p.lengths + Int64(token) * 4, when=p.lengths != 0, otherwise=p.slots)
    return ptx.clamp(length, p.slots)


def window_end(p: Attend, token: Int32) -> Int32:
    """Planar pages take the variants with a window even without one."""
    return ptx.imax(memory.load(p.window_ends + Int64(token) * 4, when=p.window_size > 0), 0)


def locate(cache: Cache, request: Int32, position: Int32) -> Row:
    """Start translating an index. Nothing here waits for the block table."""
    page = position >> cache.page_shift
    listed = (request >= 0) & (page >= 0) & (page < cache.table_width)
    entry = cache.table + Int64(request) * cache.table_stride + Int64(page) * 4
    page = memory.load(entry, when=listed, otherwise=ptx.choose(cache.table == 0, page, -1))
    return Row(page, position & ((Int32(1) << cache.page_shift) - 1))


def locate_in_either(p: Attend, in_window: Boolean, request: Int32, position: Int32) -> Row:
    cache = _either(p, in_window)
    row = locate(cache, ptx.choose(request < cache.table_rows, request, -1), position)
    return Row(row.page, row.offset | ptx.choose(in_window, IN_WINDOW, 0))


def cache_of(p: Attend, row: Row) -> tuple[Cache, Row]:
    """Takes apart a result of `locate_in_either`."""
    return _either(p, row.offset >= IN_WINDOW), Row(row.page, row.offset & (IN_WINDOW - 1))


def _either(p: Attend, in_window: Boolean) -> Cache:
    return Cache._make(ptx.choose_each(in_window, p.window, p.cache))


def exists(cache: Cache, row: Row) -> Boolean:
    return (row.page >= 0) & (row.page < cache.pages)


def address_of(cache: Cache, row: Row) -> Int64:
    """Of the first row in the cache, if this one does not exist."""
    present = exists(cache, row)
    page, offset = ptx.choose(present, row.page, 0), ptx.choose(present, row.offset, 0)
    return cache.rows + Int64(page) * cache.page_stride + Int64(offset * cache.row_stride)


def planar_scales_at(cache: Cache, row: Row) -> Int32:
    """How far a row's eight scale bytes lie after its values."""
    offset = ptx.choose(exists(cache, row), row.offset, 0)
    return (Int32(PLANAR_VALUE_BYTES) << cache.page_shift) - offset * (PLANAR_VALUE_BYTES - 8)

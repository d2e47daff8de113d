"""From a slot of a query's list to a position, then to a row of the pool and its address."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_kernels.gqa.sm90.parameters import Attend, Lists
from dsa_kernels.sm90 import memory, ptx


class View(NamedTuple):
    """How much of its list a query reads, and below which position."""

    request: Int32
    slots: Int32
    end: Int32


def view_of(lists: Lists, token: Int32, index: Int32, exists: Any = True) -> View:
    def read(base: Int64, offset: Int64, otherwise: Any) -> Int32:
        return memory.load(base + offset, when=(base != 0) & exists, otherwise=otherwise)

    request = read(lists.requests, Int64(token) * 4, 0)
    end = read(lists.ends, Int64(token) * 4, lists.positions)
    at = Int64(token) * lists.lengths_token_stride + Int64(index) * lists.lengths_list_stride
    slots = ptx.clamp(read(lists.lengths, at, lists.entries), lists.entries) << lists.block_shift
    real = (request >= 0) & (request < lists.table_rows) & exists
    return View(request, ptx.choose(real, slots, 0), ptx.clamp(end, lists.positions))


def list_of(lists: Lists, token: Int32, index: Int32) -> Int64:
    return lists.indices + Int64(token) * lists.token_stride + Int64(index) * lists.list_stride


def read_entry(lists: Lists, own_list: Int64, slot: Int32, slots: Int32) -> Int32:
    address = own_list + Int64(slot >> lists.block_shift) * 4
    return memory.load(address, when=slot < slots, otherwise=-1)


def position_of(lists: Lists, entry: Int32, slot: Int32, end: Int32) -> Int32:
    """Negative if the slot names none."""
    shift = lists.block_shift
    entry = ptx.imax(ptx.imin(entry, Int32(2**31 - 1) >> shift), -1)
    position = entry << shift | slot & ((Int32(1) << shift) - 1)
    return ptx.choose(position < end, position, -1)


def page_of(lists: Lists, request: Int32, position: Int32) -> Int32:
    """Starts a load, and does not wait for it."""
    column = position >> lists.page_shift
    entry = lists.table + Int64(request) * lists.table_stride + Int64(column) * 4
    return memory.load(entry, when=(lists.table != 0) & (position >= 0), otherwise=column)


def row_of(lists: Lists, page: Int32, position: Int32) -> Int32:
    row = page << lists.page_shift | position & ((Int32(1) << lists.page_shift) - 1)
    return ptx.choose((page >= 0) & (page < lists.pages), row, -1)


def offset_of(p: Attend, row: Int32) -> Int64:
    """In bytes, for KV head 0. That of row 0 if `row` is -1."""
    row, shift = ptx.imax(row, 0), p.lists.page_shift
    within = (row & ((Int32(1) << shift) - 1)) * p.cache.row_stride
    return Int64(row >> shift) * p.cache.page_stride + Int64(within)


def scales_of(p: Attend, kv_head: Int32, fp8: bool) -> tuple[Float32, Float32]:
    """What multiplies a score for a base-2 softmax, and what multiplies the output."""
    if not fp8:
        return p.scale_log2, Float32(1)
    cache = p.cache
    k_scale, v_scale = (
        memory.load(base + Int64(kv_head * stride), "f", when=base != 0, otherwise=1.0)
        for base, stride in (
            (cache.k_scale, cache.k_scale_stride),
            (cache.v_scale, cache.v_scale_stride),
        )
    )
    return p.scale_log2 * k_scale, v_scale

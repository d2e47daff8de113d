"""Share the scoring evenly among thread blocks, without the host knowing any length.

Rows form *tiles* of `tile_rows`. Each tile's cost is estimated in spans of keys, and each block
takes an equal stretch of the running total. Where a stretch covers part of a tile, the block
takes that fraction of the tile's keys. A tile is scored in *runs*: adjacent rows of one request.
"""

from typing import NamedTuple

from cutlass import Int32

from dsa_kernels.indexer.sm90.parameters import Score
from dsa_kernels.indexer.sm90.rows import view_of
from dsa_kernels.sm90 import memory, ptx, scan, sync

_FIRST_TILE, _WARP_TOTALS, _BOUNDS = 0, 4, 4 + scan.SHARED_BYTES


class Share(NamedTuple):
    first_tile: Int32
    begin: Int32
    end: Int32


class Run(NamedTuple):
    row: Int32
    count: Int32
    request: Int32
    first_span: Int32
    end_span: Int32


def shared_bytes(threads: int) -> int:
    return _BOUNDS + 4 * (threads + 2)


def plan(p: Score, table: Int32, threads: int) -> Share:
    """Called by the whole block. A thread estimates one tile, so `threads` tiles is the limit."""
    tile = ptx.thread()
    first = tile * p.tile_rows
    exists, last = first < p.count, ptx.imin(first + p.tile_rows, p.count) - 1
    spans = ptx.imax(view_of(p.rows, first, exists).spans, view_of(p.rows, last, exists).spans)
    cost = ptx.choose(exists, spans + 1, 0)
    before, total = scan.sums(cost, table + _WARP_TOTALS, threads)
    block, blocks = ptx.block_index(), ptx.grid_size()
    begin, end = total * block // blocks, total * (block + 1) // blocks
    memory.store(table + _BOUNDS + tile * 4, before)
    memory.store(table + _BOUNDS + threads * 4, total, when=tile == 0)
    memory.store(table + _FIRST_TILE, tile, when=(before <= begin) & (begin < before + cost))
    sync.block()
    return Share(ptx.shuffle(memory.load(table + _FIRST_TILE), 0), begin, end)


def cost_before(table: Int32, tile: Int32) -> Int32:
    return ptx.shuffle(memory.load(table + _BOUNDS + tile * 4), 0)


def run_at(p: Score, table: Int32, share: Share, tile: Int32, row: Int32, stop: Int32) -> Run:
    """The run that starts at `row`, cut to this block's share. Called by whole warps."""
    lane = ptx.lane()
    view = view_of(p.rows, row + lane, row + lane < stop)
    request = ptx.shuffle(view.request, 0)
    count = ptx.warp_reduce(
        "min", ptx.choose((row + lane < stop) & (view.request == request), 32, lane)
    )
    counts = (lane < count) & (view.end > 0)
    end = ptx.warp_reduce("max", ptx.choose(counts, view.end_span, 0))
    first = ptx.warp_reduce("min", ptx.choose(counts, view.first_span, end))
    before = cost_before(table, tile)
    cost = cost_before(table, tile + 1) - before
    cuts = [(end - first) * ptx.clamp(x - before, cost) // cost for x in (share.begin, share.end)]
    return Run(row, count, request, first + cuts[0], first + cuts[1])

"""The tile scheduler: which queries, heads and keys a thread block takes.

The grid is (lists of indices x blocks of heads, splits). A list belongs to one query, or to a
group of neighbouring queries with few heads, which then share the block's 64 rows.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.parameters import HEAD_BLOCKS, TILE, Attend
from dsa_kernels.sm90 import ptx


class WorkTile(NamedTuple):
    list: Int32
    token: Int32  # the first of the list's queries
    head: Int32 = 0
    split: Int32 = 0
    first_tile: Int32 = 0
    tiles: Int32 = 0
    length: Int32 = 0  # of the whole list


class Query(NamedTuple):
    token: Int64
    head: Int64
    real: Boolean


def window_slots(p: Attend) -> Int32:
    return (p.window_size + (TILE - 1)) & -TILE


def current_work(
    p: Attend, queries: int, ahead: Int32 | None = None, *, window: bool = False
) -> WorkTile:
    """With `ahead`, only the queries and heads of the block that many places later."""
    block, split = ptx.block_index(), ptx.block_index(1)
    if ahead is not None:
        block += ahead
    head_blocks = (p.heads + (TILE - 1)) >> 6 if queries == 1 else 1
    index = block // head_blocks
    head = (block - index * head_blocks) * TILE
    work = WorkTile(index, index * queries, head, split, split * p.split_tiles)
    return with_split_length(p, work, window and queries == 1) if ahead is None else work


def decode_work(p: Attend, queries: int, cluster: int = 1) -> tuple[WorkTile, Int32]:
    """For a block of up to `queries` of one request's tokens: the first, and how many.

    A cluster's blocks share a split's keys. The list's length is not read.
    """
    block, split = ptx.block_index(), ptx.block_index(1)
    token, count = block >> (cluster.bit_length() - 1), Int32(1)
    first_tile = (split * cluster + (block & (cluster - 1))) * p.split_tiles
    if queries > 1:
        groups = (p.tokens_per_request + (queries - 1)) // queries
        request = token // groups
        within = (token - request * groups) * queries
        token = request * p.tokens_per_request + within
        count = ptx.imin(ptx.imin(p.tokens_per_request - within, p.tokens - token), queries)
    return WorkTile(token, token, split=split, first_tile=first_tile), count


def with_split_length(p: Attend, work: WorkTile, window: bool = False) -> WorkTile:
    length = rows.row_length(p, work.list)
    if window:
        length += window_slots(p)
    tiles = ptx.clamp(((length + (TILE - 1)) >> 6) - work.first_tile, p.split_tiles)
    return work._replace(tiles=tiles, length=length)


def work_of_unit(p: Attend, unit: Int32, head_block: Int32) -> WorkTile:
    """For the two-step backward pass. The list's length is not read."""
    heads = TILE * HEAD_BLOCKS
    per_token = (p.heads + (heads - 1)) // heads
    token = unit // per_token
    return WorkTile(token, token, (unit - token * per_token) * heads + head_block * TILE)


def with_length(p: Attend, work: WorkTile) -> WorkTile:
    length = rows.row_length(p, work.list)
    return work._replace(length=length, tiles=(length + (TILE - 1)) >> 6)


def settled(work: WorkTile) -> WorkTile:
    """Waits for the list's length, and tells the assembler that the loops over it are uniform."""
    return work._replace(tiles=ptx.shuffle(work.tiles, 0))


def query_of(p: Attend, work: WorkTile, queries: int, row: Int32) -> Query:
    """The token and head in a row of the block, and whether they exist; zeros if not."""
    token = work.token + (row * queries >> 6)
    head = work.head + (row & (TILE // queries - 1))
    real = (token < p.tokens) & (head < p.heads)
    return Query(Int64(ptx.choose(real, token, 0)), Int64(ptx.choose(real, head, 0)), real)

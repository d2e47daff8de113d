"""Walk a list of indices 64 at a time, and mask the scores of keys that a query does not see.

Eight warps each look up eight entries; lane i takes entry i % 8. With several `queries` the list
is one from `index_union.py`. Bit q of a key's mask says whether the block's query q sees it.
Otherwise a `window` fills whole tiles ahead of the list.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_kernels.attention.sm90 import rows
from dsa_kernels.attention.sm90.gather import Source
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.rows import Row
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, window_slots
from dsa_kernels.sm90 import memory, ptx

ALL_SEEN = 0x0F0F0F0F  # from `read_mask`, for one query


def slot_of(work: WorkTile, warp: Int32, tile: Int32) -> Int32:
    return (work.first_tile + tile) * TILE + 8 * warp + (ptx.lane() & 7)


class Lookup(NamedTuple):
    """The three steps from a slot to its row. None waits for its own load, so they can overlap."""

    queries: int = 1
    window: bool = False

    def entry(self, p: Attend, work: WorkTile, slot: Int32) -> list[Int32]:
        kinds, leads = "rr" if self.queries > 1 else "r", self.window and self.queries == 1
        if leads:
            slot -= window_slots(p)
        address = p.indices.at(work.list) + Int64(slot * (4 * len(kinds)))
        if leads:  # the window's entries all read its end
            address = ptx.choose(slot < 0, p.window_ends + Int64(work.list) * 4, address)
        return memory.load_vector(address, kinds, when=slot < p.slots, otherwise=-1)

    def row(
        self, p: Attend, work: WorkTile, slot: Int32, entry: list[Int32], request: Int32 = -1
    ) -> Row:
        first = ptx.choose(slot < work.length, entry[0], -1)
        if self.queries > 1:
            return Row(first, entry[1])
        if not self.window:
            return rows.locate(p.cache, Int32(request), first)
        in_window = slot < window_slots(p)
        recent = ptx.choose(slot < p.window_size, ptx.imax(first, 0) - p.window_size + slot, -1)
        return rows.locate_in_either(p, in_window, request, ptx.choose(in_window, recent, first))

    def source(self, p: Attend, row: Row) -> Source:
        cache, seen = p.cache, Int32(1)
        if self.queries > 1:
            row, seen = Row(row.page, row.offset >> 8), row.offset
        if self.window:
            cache, row = rows.cache_of(p, row)
        address, present = rows.address_of(cache, row), rows.exists(cache, row)
        return Source(address, ptx.choose(present, seen, 0), rows.planar_scales_at(cache, row))


def store_mask(masks: Int32, warp: Int32, seen: Int32) -> None:
    """Bytes are ordered so that the 16 keys of an accumulator's thread are adjacent."""
    lane = ptx.lane()
    memory.store_byte(masks + (lane >> 1) * 16 + 2 * warp + (lane & 1), seen, when=lane < 8)


def read_mask(masks: Int32, warp: Int32, queries: int) -> Int32:
    """Bit 8 * (k % 4) + k // 4 for the thread's key k; 4 higher for a second query's row."""
    words = memory.load_vector(masks + (ptx.lane() & 3) * 16, "rrrr")
    query = 16 * warp * queries >> 6 if queries > 1 else 0
    return sum(
        (word >> query + half & 0x01010101) << index + 4 * half
        for half in range(2 if queries == 8 else 1)
        for index, word in enumerate(words)
    )


def masked(
    scores: list[Float32], seen: Int32, queries: int, hidden: float = -ptx.INF
) -> list[Float32]:
    masked = []
    for index, score in enumerate(scores):
        key = index // 4 * 2 + index % 2
        bit = key % 4 * 8 + key // 4 + (2 * (index & 2) if queries == 8 else 0)
        masked.append(ptx.choose(seen & Int32(1) << bit != 0, score, hidden))
    return masked

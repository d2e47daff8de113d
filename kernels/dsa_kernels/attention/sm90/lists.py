"""Walk a list of indices 64 at a time, and mask the scores of keys that a query does not see.

Eight warps each look up eight entries; lane i takes entry i % 8. With several `queries` the list
is one from `unite.py`. Bit q of a key's mask says whether the block's query q sees it.
"""

from cutlass import Float32, Int32, Int64

from dsa_kernels.attention.sm90 import gather
from dsa_kernels.attention.sm90.gather import Row
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.work import Work
from dsa_kernels.sm90 import memory, ptx

ALL_SEEN = 0x0F0F0F0F  # from `read_mask`, for one query


def _slot(work: Work, warp: Int32, tile: Int32) -> Int32:
    return (work.first_tile + tile) * TILE + 8 * warp + (ptx.lane() & 7)


def read_entry(p: Attend, work: Work, queries: int, warp: Int32, tile: Int32) -> list[Int32]:
    slot, kinds = _slot(work, warp, tile), "rr" if queries > 1 else "r"
    address = p.indices + Int64(work.list) * p.indices_stride + Int64(slot * (4 * len(kinds)))
    return memory.load_vector(address, kinds, when=slot < p.slots, otherwise=-1)


def locate(
    p: Attend,
    work: Work,
    queries: int,
    warp: Int32,
    request: Int32,
    entry: list[Int32],
    tile: Int32,
) -> Row:
    first = ptx.choose(_slot(work, warp, tile) < work.length, entry[0], -1)
    return Row(first, entry[1]) if queries > 1 else gather.locate(p, request, first)


def address_and_mask(p: Attend, queries: int, row: Row) -> tuple[Int64, Int32]:
    seen = Int32(1)
    if queries > 1:
        row, seen = Row(row.page, row.offset >> 8), row.offset
    return gather.address_of(p, row), ptx.choose(gather.exists(p, row), seen, 0)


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


def masked(scores: list[Float32], seen: Int32, queries: int) -> list[Float32]:
    masked = []
    for index, score in enumerate(scores):
        key = index // 4 * 2 + index % 2
        bit = key % 4 * 8 + key // 4 + (2 * (index & 2) if queries == 8 else 0)
        masked.append(ptx.choose(seen & Int32(1) << bit != 0, score, -ptx.INF, "f"))
    return masked

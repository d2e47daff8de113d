"""Keep the thread blocks in step as they go through their lists.

Lists ascend, so blocks that are at the same tile touch the same few rows, which then stay in the L2
cache. Left alone, blocks drift apart. So each starts at the tile that the foremost has reached, and
wraps around. The order of dQ's sum then varies between runs. With a null cursor, all start at 0.
"""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from dsa_kernels.sm90 import memory, ptx, sync


class Sweep(NamedTuple):
    start: Int32  # the cursor counts on through every turn
    tiles: Int32

    @classmethod
    def join(cls, cursor: Int64, tiles: Int32, word: Int32, barrier: int, threads: int) -> "Sweep":
        """For the `threads` that meet at a named barrier. They agree through a shared `word`."""
        leads = ptx.thread() % threads == 0
        memory.store(word, memory.load(cursor, when=leads & (cursor != 0)), when=leads)
        sync.named_barrier_sync(barrier, threads)
        return cls(ptx.shuffle(memory.load(word), 0), ptx.imax(tiles, 1))

    def tile(self, step: Int32) -> Int32:
        return (self.start + step) % self.tiles

    def report(self, cursor: Int64, step: Int32, leads: Boolean) -> None:
        text = "red.global.max.s32 [$0], $1;"
        ptx.emit(text, "", "lr", cursor, self.start + step, when=leads & (cursor != 0))

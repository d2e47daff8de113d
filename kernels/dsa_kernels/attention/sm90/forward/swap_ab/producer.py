"""The warpgroup that looks rows up and keeps the pipeline's stages filled."""

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from dsa_kernels.attention.sm90 import lists, rows
from dsa_kernels.attention.sm90.forward import block_union
from dsa_kernels.attention.sm90.forward.swap_ab.layout import PITCH, STAGES, Layout, wait_for
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, settled
from dsa_kernels.formats import FP8_ROPE_OFFSET
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import shared


class Producer(Layout):
    @cute.jit
    def produce(self, p: Attend, work: WorkTile, warp: Int32) -> None:
        """Indices run ahead of pages, and pages of copies, so no lookup is waited for."""
        request, lane = rows.table_row(p, work.token), ptx.lane()
        indices = [lists.Lookup().entry(p, work, _slot(work, pair)) for pair in range(3)]
        located = [
            lists.Lookup().row(p, work, _slot(work, i), indices[i], request) for i in range(2)
        ]
        row, upcoming, index = located[0], located[1], indices[2]
        work = settled(work)
        for pair in cutlass.range((work.tiles + 1) >> 1, unroll=1):
            source, exists = rows.address_of(p.cache, row), rows.exists(p.cache, row)
            row, upcoming = (
                upcoming,
                lists.Lookup().row(p, work, _slot(work, pair + 2), index, request),
            )
            index = lists.Lookup().entry(p, work, _slot(work, pair + 3))
            for tile in cutlass.range(2 * pair, ptx.imin(2 * pair + 2, work.tiles), unroll=1):
                self.fill(p, warp, tile, source, exists & (lane >> 4 == tile & 1))
        if const_expr(self.queries > 1):
            sync.wait(shared(self.united_at), 0)
            size = ptx.shuffle(block_union.size(shared(self.union_at)), 0)
            for tile in cutlass.range(work.tiles, (size + (TILE - 1)) >> 6, 1, unroll=1):
                slot = tile * TILE + 16 * warp + lane
                entry = memory.load(
                    shared(self.union_at) + slot * 4, when=(lane < 16) & (slot < size)
                )
                added = rows.address_of(p.cache, block_union.row_of(p, entry))
                self.fill(p, warp, tile, added, entry != 0)

    def fill(self, p: Attend, warp: Int32, tile: Int32, source: Int64, own: Boolean) -> None:
        """Start copying the warp's 16 rows of a tile, which either half of its lanes may `own`."""
        lane, stage, owners = ptx.lane(), tile & (STAGES - 1), ptx.ballot(own)
        size = PITCH if self.rope else FP8_ROPE_OFFSET
        full, present = shared(self.full_at) + stage * 8, (owners | owners >> 16) & 0xFFFF
        wait_for(shared(self.empty_at), tile - STAGES)
        memory.store(shared(self.present_at) + stage * 16 + warp * 4, present, when=lane == 0)
        sync.arrive_expecting(full, ptx.count_bits(present) * size, when=lane == 0)
        sync.warp()
        target = self.tile_at(tile) + (16 * warp + (lane & 15)) * PITCH
        memory.copy_bulk(target, source, size, full, policy=p.kv_policy, when=own)


def _slot(work: WorkTile, pair: Int32) -> Int32:
    """A producer warp looks up its 16 rows of two tiles at once."""
    tile = work.first_tile + 2 * pair + (ptx.lane() >> 4)
    return tile * TILE + (ptx.thread() >> 5 & 3) * 16 + (ptx.lane() & 15)

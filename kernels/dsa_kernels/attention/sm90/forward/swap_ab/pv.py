"""The two warpgroups that accumulate and write the outputs. First they make the union."""

from operator import add

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from dsa_kernels.attention.sm90.forward import block_union, transposed
from dsa_kernels.attention.sm90.forward.swap_ab.layout import (
    FINISHED,
    PITCH,
    PV,
    PV_WARPS,
    STAGES,
    Layout,
    rank,
    receive,
    start_product,
    wait_for,
)
from dsa_kernels.attention.sm90.forward.transposed import FACTOR_BYTES
from dsa_kernels.attention.sm90.gather import LATENT_BLOCKS
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile
from dsa_kernels.sm90 import e4m3, memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import shared

BLOCKS = LATENT_BLOCKS // 2  # of 64 channels, for each warpgroup


class Pv(Layout):
    @cute.jit
    def accumulate(self, p: Attend, work: WorkTile, count: Int32, warp: Int32) -> None:
        tiles = work.tiles
        if const_expr(self.queries > 1):
            union = shared(self.union_at)
            requests = block_union.join(p, work, count, self.queries, union, PV)
            sync.arrive_as_warp(shared(self.masked_at))
            tiles = (block_union.append(p, work, requests, union, PV) + (TILE - 1)) >> 6
            sync.arrive_as_warp(shared(self.united_at))
        total = [Float32(0)] * (BLOCKS * self.columns // 2)
        for tile in cutlass.range(ptx.shuffle(tiles, 0), unroll=1):
            wait_for(shared(self.p_ready_at), tile)
            if self.rose(tile):
                factors = self.read_columns(shared(self.shrink_at), tile)
                total = transposed.columns_scaled(total, factors)
            total = self.pv(warp, tile, total)
            sync.arrive_as_warp(shared(self.empty_at) + (tile & (STAGES - 1)) * 8)
        self.wait_for_cluster()
        sync.named_barrier_sync(FINISHED, 32 * (PV_WARPS + 1))
        shares = [memory.load(at, "f") for at in self.cells(shared(self.totals_at), 0, 8)]
        total, writes = transposed.columns_scaled(total, shares), Boolean(True)
        if const_expr(self.cluster > 1):
            writes = warp >> 2 == rank()
            if ~writes:
                self.send_term(total)
        if writes:
            if const_expr(self.cluster > 1):
                total = self.with_other_term(total)
            if p.partial_out == 0:
                self.write_outputs(p, work, count, warp, total, True)
            else:
                self.write_outputs(p, work, count, warp, total, False)

    def pv(self, warp: Int32, tile: Int32, total: list[Float32]) -> list[Float32]:
        """In product b, a warp's rows r and r + 8 are channels 64b + 16 warp + 2r and + 1."""
        half, size, total = warp >> 2, self.columns // 2, wgmma.pin(total)
        first = self.tile_at(tile) + ptx.lane() * PITCH + half * 256 + (warp & 3) * 16
        table = self.factors_of(tile, 2 * half) + (ptx.lane() & 3) * 32
        weights = shared(self.p_at) + (tile & 1) * self.p_bytes
        blocks = [total[block * size :][:size] for block in range(BLOCKS)]
        # Two blocks have the same scales. All 64 keys at once would not fit the registers.
        order = [(pair + block, key) for pair in (0, 2) for key in (0, 32) for block in (0, 1)]

        def words_of(block: int, key: int) -> list[Int32]:
            return memory.load_matrices(first + (64 * block + key * PITCH), transpose=True)

        def factors_of(block: int, key: int) -> list[Int32]:
            return memory.load_vector(table + (block // 2 * FACTOR_BYTES + key // 2), "rrrr")

        upcoming, factors = words_of(0, 0), factors_of(0, 0)
        for (block, key), later in zip(order, [*order[1:], None], strict=True):
            words = upcoming
            if later:
                upcoming = words_of(*later)
            fragments = [
                [e4m3.pair(words[i], b, b + 2, factors[i]) for i in (j, j + 1) for b in (0, 1)]
                for j in (0, 2)
            ]
            if later and block % 2:
                factors = factors_of(*later)
            blocks[block] = start_product(blocks[block], fragments, weights, 2 * key)
        return wgmma.wait([value for block in blocks for value in block])

    def send_term(self, total: list[Float32]) -> None:
        """Over the other block's queries, which it finished with before it sent its LSEs."""
        for at in range(0, len(total), 4):
            words = map(ptx.bits, total[at:][:4])
            memory.send(_parcel(at), shared(self.got_terms_at), rank() ^ 1, *words)

    def with_other_term(self, total: list[Float32]) -> list[Float32]:
        receive(shared(self.got_terms_at), 512 * len(total), ptx.thread() & 127 == 0)
        parcels = [_parcel(at) for at in range(0, len(total), 4)]
        return list(map(add, total, [x for at in parcels for x in memory.load_vector(at, "ffff")]))

    def write_outputs(
        self,
        p: Attend,
        work: WorkTile,
        count: Int32,
        warp: Int32,
        total: list[Float32],
        whole: bool,
    ) -> None:
        chunk = (warp >> 2) * (4 * BLOCKS) + (warp & 3)
        for first in range(0, self.columns, 8):
            query = self.query_in(p, work, count, first + 2 * (ptx.lane() & 3))
            target = transposed.target_of(p, work, query, chunk, whole)
            for block in range(BLOCKS):
                values = total[(block * self.columns + first) // 2 :][:4]
                transposed.store_chunk(p, query, target, 4 * block, values, whole)


def _parcel(entry: int) -> Int32:
    return shared((ptx.thread() & 127) * 16) + entry * 512

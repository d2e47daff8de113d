"""Dequantise every row of a block table once, for a prefill that reads each many times.

A warp takes a row. The limit is memory bandwidth, and the time is about 1% of the attention.
"""

from cutlass import Int64, cute

from dsa_kernels.attention.sm90 import gather, rows
from dsa_kernels.attention.sm90.parameters import DEQUANTISED_ROWS, Dequantise
from dsa_kernels.formats import FP8_ROPE_OFFSET, LATENT_DIM, PLANAR_CODES, ROPE_DIM
from dsa_kernels.sm90 import memory, ptx, sync


class Kernel:
    """The grid is (positions, requests)."""

    threads = 32 * DEQUANTISED_ROWS
    resident_blocks = 4

    def __init__(self, planar: bool) -> None:
        self.planar = planar

    @cute.kernel(preprocess=False)
    def run(self, p: Dequantise) -> None:
        sync.griddepcontrol_wait()
        cache, lane = p.cache, ptx.lane()
        block, request = ptx.block_index(), ptx.block_index(1)
        position = block * DEQUANTISED_ROWS + (ptx.thread() >> 5)
        row = rows.locate(cache, request, position)
        present, source = rows.exists(cache, row), rows.address_of(cache, row)
        column = position >> cache.page_shift
        page = request * cache.table_width + column
        listed = (column < cache.table_width) & (row.offset == 0) & (lane == 0)
        memory.store(p.table + Int64(page * 4), ptx.choose(present, page, -1), when=listed)

        codes, rope_at = (PLANAR_CODES,) * 2 if self.planar else (LATENT_DIM, FP8_ROPE_OFFSET)
        coded = present & (lane * 16 < codes) if self.planar else present
        rotary = present & (lane < 8)
        rope = memory.load_vector(source + Int64(rope_at + lane * 16), "rrrr", when=rotary)
        pairs = gather.read_dequantised(
            source, rows.planar_scales_at(cache, row), coded, self.planar
        )
        target = p.rows + Int64((page << cache.page_shift | row.offset) * (2 * (codes + ROPE_DIM)))
        memory.store(target + Int64(lane * 32), *pairs, when=coded)
        memory.store(target + Int64(2 * codes + lane * 16), *rope, when=rotary)

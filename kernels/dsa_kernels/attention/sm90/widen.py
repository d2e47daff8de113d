"""Dequantise every row of a block table once, for a prefill that reads each many times.

A warp takes a row. The limit is memory bandwidth, and the time is about 1% of the attention.
"""

from cutlass import Int32, Int64, cute

from dsa_kernels.attention.sm90 import gather
from dsa_kernels.attention.sm90.parameters import (
    FP8_ROPE_AT,
    FP8_SCALES_AT,
    LATENT,
    ROPE,
    WIDENED_ROWS,
    Widen,
)
from dsa_kernels.sm90 import memory, ptx, sync


class Kernel:
    """The grid is (positions, requests)."""

    Parameters = Widen
    threads = 32 * WIDENED_ROWS
    resident_blocks = 4
    shared_bytes = 0

    @cute.kernel
    def run(self, parameters: Widen) -> None:
        sync.follow_previous_kernel()
        self.widen_row(parameters)

    def widen_row(self, parameters: Widen) -> None:
        p, lane = parameters.call, ptx.lane()
        block, request, _ = (Int32(index) for index in cute.arch.block_idx())
        position = block * WIDENED_ROWS + (ptx.thread() >> 5)
        row = gather.locate(p, request, position)
        present, source = gather.exists(p, row), gather.address_of(p, row)
        page = request * p.table_width + (position >> p.page_shift)
        listed = (position >> p.page_shift < p.table_width) & (row.offset == 0) & (lane == 0)
        memory.store(parameters.table + Int64(page * 4), ptx.choose(present, page, -1), when=listed)

        words = memory.load_vector(source + Int64(lane * 16), "rrrr", when=present)
        scale = memory.load(source + Int64(FP8_SCALES_AT + (lane >> 3) * 4), "f", when=present)
        rotary = present & (lane < 8)
        rope = memory.load_vector(source + Int64(FP8_ROPE_AT + lane * 16), "rrrr", when=rotary)
        factor, rest = gather.widening_factors(scale)
        pairs = [pair for word in words for pair in gather.widen_word(word, factor)]
        pairs = gather.scaled(pairs, rest)
        target = parameters.rows + Int64(
            (page << p.page_shift | row.offset) * (2 * (LATENT + ROPE))
        )
        for half in range(2):
            memory.store(
                target + Int64(lane * 32 + half * 16), *pairs[4 * half :][:4], when=present
            )
        memory.store(target + Int64(2 * LATENT + lane * 16), *rope, when=rotary)

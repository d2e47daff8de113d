"""Redo alone the queries that another query's row spoiled in an index union.

A key that a query does not see has P = 0, and PV turns 0 x infinity into NaN. Such a value leaves
its channel non-finite in all 64 rows of the block, so reading one row tells whether a group needs
anything. That read is the whole cost for a finite cache. Scores are masked by selection, so the
LSEs are right either way.

Otherwise a warp takes a head and walks its own list key by key, without the tensor cores. Heads
whose LSE is NaN named the row themselves, and are left as they are.
"""

from functools import reduce
from operator import add, or_

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90 import gather, lists, rows
from dsa_kernels.attention.sm90.forward import epilogue
from dsa_kernels.attention.sm90.parameters import Attend, Redo
from dsa_kernels.formats import FP8_ROPE_OFFSET, LATENT_DIM, PLANAR_CODES
from dsa_kernels.sm90 import memory, ptx, sync

WARPS = 8


class Kernel:
    """A block takes a group of queries. A lane holds 16 latent channels of a row, and 2 of RoPE."""

    threads = 32 * WARPS
    resident_blocks = 3

    def __init__(self, fp8: bool, rope: bool, window: bool) -> None:
        self.fp8, self.rope, self.window = fp8, rope, window

    @cute.kernel
    def run(self, parameters: Redo) -> None:
        sync.griddepcontrol_wait()
        p, first = parameters.call, ptx.block_index() * parameters.queries
        spoiled = _is_spoiled(p, Int64(first) * Int64(p.heads))
        sync.block()  # the first warp is about to mend that row
        if spoiled:
            count = ptx.imin(parameters.queries, p.tokens - first) * p.heads
            for index in cutlass.range(ptx.warp(), count, WARPS, unroll=1):
                token, head = first + index // p.heads, Int64(index % p.heads)
                row = p.dense_row(Int64(token), head)
                if _is_spoiled(p, row) & (memory.load(p.lse + row * 4, "f") < ptx.INF):
                    self.attend(p, token, head)

    @cute.jit
    def attend(self, p: Attend, token: Int32, head: Int64) -> None:
        q = _read_bf16(p.q_latent.at(Int64(token), head), None)
        q = ptx.unpack_bf16(*q + self.read_rope(p.q_rope.at(Int64(token), head)))
        request, end = rows.table_row(p, token, self.window), rows.window_end(p, token)
        maximum, total, acc_o = Float32(ptx.NO_MAXIMUM), Float32(0), [Float32(0)] * 16
        for slot in cutlass.range(-p.window_size, rows.row_length(p, token), 1, unroll=1):
            source = self.find_row(p, token, request, end, slot)
            if source.seen != 0:
                key = self.read_row(source)
                maximum, total, acc_o = _add_key(p, q, key, maximum, total, acc_o)
        _write_output(p, token, head, maximum, total, acc_o)

    def find_row(
        self, p: Attend, token: Int32, request: Int32, end: Int32, slot: Int32
    ) -> gather.Source:
        """Negative slots are the window's."""
        entry = p.indices.at(token) + Int64(slot * 4)
        position = memory.load(entry, when=slot >= 0, otherwise=end + slot)
        if self.window:
            row = rows.locate_in_either(p, slot < 0, request, position)
        else:
            row = rows.locate(p.cache, request, position)
        return lists.Lookup(1, self.window).source(p, row)

    def read_row(self, source: gather.Source) -> list[Float32]:
        if not self.fp8:
            pairs = _read_bf16(source.address, None)
            return ptx.unpack_bf16(*pairs + self.read_rope(source.address + 2 * LATENT_DIM))
        coded = ptx.lane() * 16 < (PLANAR_CODES if self.window else LATENT_DIM)
        pairs = gather.read_dequantised(source.address, source.scales_at, coded, self.window)
        if self.window:
            plain = _read_bf16(source.address - PLANAR_CODES, ~coded)
            pairs = ptx.choose_each(coded, pairs, plain)
        return ptx.unpack_bf16(*pairs + self.read_rope(source.address + FP8_ROPE_OFFSET))

    def read_rope(self, address: Int64) -> list[Int32]:
        return [memory.load(address + Int64(ptx.lane() * 4))] if self.rope else []


def _read_bf16(row: Int64, when: Boolean | None) -> list[Int32]:
    return memory.load_vector(row + Int64(ptx.lane() * 32), "r" * 8, when=when)


def _is_spoiled(p: Attend, row: Int64) -> Boolean:
    """Only an exponent of all ones carries into the sign."""
    pairs = _read_bf16(p.out + row * (2 * LATENT_DIM), None)
    carries = reduce(or_, ((pair & 0x7F807F80) + 0x00800080 for pair in pairs))
    return ptx.ballot(carries & (0x80008000 - 2**32) != 0) != 0


def _add_key(
    p: Attend,
    q: list[Float32],
    key: list[Float32],
    maximum: Float32,
    total: Float32,
    acc_o: list[Float32],
) -> tuple[Float32, Float32, list[Float32]]:
    dot = sum(a * b for a, b in zip(q, key, strict=True))
    score = ptx.multiply(ptx.across_lanes(add, dot, ptx.WARP), p.scale_log2)
    raised = ptx.fmax(maximum, score)
    decay, weight = ptx.exp2(maximum - raised), ptx.exp2(score - raised)
    acc_o = [ptx.fma(weight, value, old * decay) for old, value in zip(acc_o, key, strict=False)]
    return raised, total * decay + weight, acc_o


def _write_output(
    p: Attend, token: Int32, head: Int64, maximum: Float32, total: Float32, acc_o: list[Float32]
) -> None:
    sink = memory.load(p.sink + head * 4, "f", when=p.sink != 0, otherwise=-ptx.INF)
    share = epilogue.normaliser(total, maximum, sink)
    pairs = ptx.pack_pairs([value * share for value in acc_o])
    own = p.out + p.dense_row(Int64(token), head) * (2 * LATENT_DIM) + Int64(ptx.lane() * 32)
    memory.store(own, *pairs)

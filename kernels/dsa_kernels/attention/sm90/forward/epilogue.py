"""The epilogue: write a thread block's final results, or one split's."""

from operator import add

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90.parameters import Attend
from dsa_kernels.attention.sm90.tile_scheduler import Query, WorkTile, query_of
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.sm90 import memory, ptx, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES


def normaliser(total: Float32, maximum: Float32, sink: Float32) -> Float32:
    """One over the softmax's denominator, whose terms are relative to 2**maximum."""
    share = ptx.reciprocal(total + ptx.exp2(sink * ptx.LOG2_E - maximum))
    return ptx.choose(total == 0.0, 0.0, share)


def partial_row(p: Attend, work: WorkTile, token: Int64, head: Int64) -> Int64:
    splits = Int64(ptx.grid_size(1))
    return (token * splits + Int64(work.split)) * Int64((p.heads + 7) & ~7) + head


def finish_row(
    p: Attend, work: WorkTile, query: Query, maximum: Float32, total: Float32, writes: Boolean
) -> Float32:
    """Write a head's LSE, and return the factor that normalises its output."""
    token, head, real = query
    whole, lse_log2 = p.partial_out == 0, maximum + ptx.log2(total)
    sink = memory.load(p.sink + head * 4, "f", when=whole & (p.sink != 0), otherwise=-ptx.INF)
    final = p.lse + p.dense_row(token, head) * 4
    memory.store(final, lse_log2 * ptx.LN_2, when=real & writes & whole)
    partial = p.partial_lse + partial_row(p, work, token, head) * 4
    memory.store(partial, lse_log2, when=real & writes & ~whole)
    return normaliser(total, maximum, sink)


def write_lse(
    p: Attend, work: WorkTile, queries: int, warp: Int32, maxima: list[Float32], sums: list[Float32]
) -> list[Float32]:
    """Returns the factors that normalise this thread's two rows."""
    lane, factors = ptx.lane(), []
    for half, (maximum, total) in enumerate(zip(maxima, sums, strict=True)):
        total = ptx.across_lanes(add, total, ptx.QUAD)
        query = query_of(p, work, queries, 16 * warp + 8 * half + (lane >> 2))
        factors.append(finish_row(p, work, query, maximum, total, lane & 3 == 0))
    return factors


@cute.jit
def write_output(
    p: Attend,
    work: WorkTile,
    queries: Constexpr,
    staging: Int32,
    warp: Int32,
    total: list[Float32],
    factors: list[Float32],
) -> None:
    if p.partial_out == 0:
        _write_final(p, work, queries, staging, warp, total, factors)
    else:
        _write_partial(p, work, queries, warp, total, factors)


def _write_final(
    p: Attend,
    work: WorkTile,
    queries: int,
    staging: Int32,
    warp: Int32,
    total: list[Float32],
    factors: list[Float32],
) -> None:
    """Passes through shared memory so that each store covers 512 adjacent bytes."""
    lane, first_row = ptx.lane(), 16 * (warp & 3)
    staging += (warp >> 2) * (4 * BLOCK_BYTES)
    target = staging + memory.swizzled(first_row + (lane & 15), lane >> 4)
    for step in range(16):
        values = wgmma.rows_scaled(wgmma.pin(total[8 * step :][:8]), factors)
        pairs = ptx.pack_pairs(values)
        memory.store_matrices((target ^ (step % 4 << 5)) + step // 4 * BLOCK_BYTES, pairs)
    sync.warp()
    column = Int64((warp >> 2) * LATENT_DIM + lane * 16)
    for first in (first_row, first_row + 8):  # eight rows are adjacent heads of one token
        token, head, real = query_of(p, work, queries, first)
        address = p.out + p.dense_row(token, head) * (2 * LATENT_DIM) + column
        heads_left = ptx.choose(real, p.heads - Int32(head), 0)
        source = staging + (lane >> 3) * BLOCK_BYTES + first * ROW_BYTES
        rows = [memory.load_vector(source + memory.swizzled(i, lane & 7), "rrrr") for i in range(8)]
        for i, words in enumerate(rows):
            memory.store(address + i * 2 * LATENT_DIM, *words, when=i < heads_left, streaming=True)


def _write_partial(
    p: Attend,
    work: WorkTile,
    queries: int,
    warp: Int32,
    total: list[Float32],
    factors: list[Float32],
) -> None:
    lane = ptx.lane()
    for half in range(2):
        token, head, real = query_of(p, work, queries, 16 * (warp & 3) + 8 * half + (lane >> 2))
        address = p.partial_out + partial_row(p, work, token, head & ~7) * (4 * LATENT_DIM)
        address += Int64((warp >> 2) * (16 * 512) + lane * 16)
        for step in range(16):
            values = [
                ptx.pinned(total[8 * step + 2 * half + i]) * factors[half] for i in (0, 1, 4, 5)
            ]
            memory.store(address + step * 512, *values, when=real)

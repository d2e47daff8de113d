"""Sums a token's split down-projections, normalises and rotates them, and writes both caches.

Latency is the limit. All that does not come from the GEMM is loaded before the wait, and the next
GEMM may start at once, so that its weights arrive meanwhile.
"""

from operator import add
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from dsa_kernels import formats
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.projection.sm90 import vectors
from dsa_kernels.projection.sm90.parameters import MOST_RANK, MOST_SPLITS, Floats, Normalise, Pages
from dsa_kernels.projection.sm90.vectors import HALF_WARP, Vector
from dsa_kernels.sm90 import memory, ptx, sync
from dsa_kernels.sm90.memory import shared

Q_WARPS, KV_WARPS = MOST_RANK // 256, LATENT_DIM // 256
KEY_LANES, ROPE_LANE = 16, 24  # the last warp holds the index key, the head weights, the RoPE key


class Place(NamedTuple):
    page: Int64
    row: Int32
    exists: Boolean


class Kernel:
    """A block for each token."""

    threads = 32 * (Q_WARPS + KV_WARPS + 1)
    resident_blocks = 2
    shared_bytes = 4 * (Q_WARPS + KV_WARPS)

    @cute.kernel
    def run(self, p: Normalise) -> None:
        sync.griddepcontrol_launch_dependents()
        token, warp = ptx.block_index(), ptx.warp()
        if warp < Q_WARPS:
            _query_latent(p, token)
        elif warp < Q_WARPS + KV_WARPS:
            _cached_latent(p, token)
        else:
            _keys(p, token)


def _query_latent(p: Normalise, token: Int32) -> None:
    column = 8 * ptx.thread()
    real = column < p.q.width
    gains = _load_eight(p.q_norm.values, column, real)
    values = _summed(p, token, column, ptx.choose(real, p.splits, 0))
    values = _rms_norm(values, gains, p.q_norm.epsilon, p.q.width, range(Q_WARPS))
    vectors.store_both(p.q, token, column, values, real)


def _cached_latent(p: Normalise, token: Int32) -> None:
    column, place = 8 * ptx.thread() - MOST_RANK, _place(p.rows, token)
    gains = _load_eight(p.kv_norm.values, column, place.exists)
    values = _summed(p, token, p.q.width + column, p.splits)
    warps = range(Q_WARPS, Q_WARPS + KV_WARPS)
    values = _rms_norm(values, gains, p.kv_norm.epsilon, Int32(LATENT_DIM), warps)
    row = place.page + Int64(place.row) * Int64(p.rows.row_stride)
    as_fp8, as_bf16 = place.exists & (p.rows_are_fp8 != 0), place.exists & (p.rows_are_fp8 == 0)
    memory.store(row + Int64(2 * column), *ptx.pack_pairs(values), when=as_bf16)
    codes, scale = vectors.quantised(values, formats.MIN_LATENT_SCALE)
    memory.store(row + Int64(column), *codes, when=as_fp8)
    scale_at = row + Int64(formats.FP8_SCALES_OFFSET + (column >> 7) * 4)
    memory.store(scale_at, scale, when=as_fp8 & (column & 127 == 0))


def _keys(p: Normalise, token: Int32) -> None:
    lane, has_indexer = ptx.lane(), p.index_heads > 0
    is_key, is_rope = has_indexer & (lane < KEY_LANES), lane >= ROPE_LANE
    head = 8 * lane - INDEX_DIM
    is_weight = (head >= 0) & (head < p.index_heads)
    gains = _load_eight(p.key_norm.values, 8 * lane, is_key)
    biases = _load_eight(Floats(p.key_bias, p.key_norm.values.is_fp32), 8 * lane, is_key)
    interleaved = is_rope | (p.rotary.index_interleaved != 0)
    turn = vectors.turn(p.rotary, token, interleaved, is_rope | (lane < 8))
    row_place, key_place = _place(p.rows, token), _place(p.keys, token)

    column = LATENT_DIM + ptx.choose(is_rope, 8 * (lane - ROPE_LANE), ROPE_DIM + 8 * lane)
    splits = ptx.choose(is_rope, p.splits, ptx.choose(is_key | is_weight, p.index_splits, 0))
    values = _summed(p, token, p.q.width + column, splits)
    weights_at = p.head_weights + Int64(token * p.index_heads + head) * 4
    memory.store(weights_at, *values, when=is_weight)

    mean = ptx.across_lanes(add, sum(values), HALF_WARP) * (1 / INDEX_DIM)
    centred = [value - mean for value in values]
    variance = ptx.across_lanes(add, sum(x * x for x in centred), HALF_WARP) * (1 / INDEX_DIM)
    factor = ptx.rsqrt(variance + p.key_norm.epsilon)
    normed = [ptx.fma(x * factor, g, b) for x, g, b in zip(centred, gains, biases, strict=True)]
    values = turn(ptx.choose_each(is_key, normed, values))

    rope_at = ptx.choose(p.rows_are_fp8 != 0, formats.FP8_ROPE_OFFSET, 2 * LATENT_DIM)
    rope_at += 16 * (lane - ROPE_LANE)
    row = row_place.page + Int64(row_place.row) * Int64(p.rows.row_stride)
    memory.store(row + Int64(rope_at), *ptx.pack_pairs(values), when=is_rope & row_place.exists)
    codes, scale = vectors.quantised(values, formats.MIN_INDEX_SCALE)
    page, stored = key_place.page, is_key & key_place.exists
    memory.store(page + Int64(key_place.row * INDEX_DIM + 8 * lane), *codes, when=stored)
    scale_at = page + Int64(p.keys.page_size * INDEX_DIM + 4 * key_place.row)
    memory.store(scale_at, scale, when=stored & (lane == 0))


def _place(pages: Pages, token: Int32) -> Place:
    slot = memory.load_long(pages.slots + Int64(token) * 8)
    page = Int32(slot) // pages.page_size
    start, row = pages.start + Int64(page) * pages.page_stride, Int32(slot) - page * pages.page_size
    return Place(start, row, (slot >= 0) & (slot < pages.capacity))


def _load_eight(floats: Floats, first: Int32, when: Boolean) -> list[Float32]:
    return [x for at in (0, 4) for x in vectors.load_four(floats, Int64(first + at), when)]


def _summed(p: Normalise, token: Int32, column: Int32, splits: Int32) -> list[Float32]:
    """Waits for the GEMM, and returns its result rounded to BF16."""
    start = p.partials + (Int64(token) * Int64(p.columns) + Int64(column)) * 4
    stride = Int64(p.q.tokens) * Int64(p.columns) * 4
    sync.griddepcontrol_wait()
    sums: list[Float32] = []
    for half in (0, 16):
        parts = [
            memory.load_vector(start + stride * split + half, "ffff", when=splits > split)
            for split in range(MOST_SPLITS)
        ]
        sums += [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
    return ptx.unpack_bf16(*ptx.pack_pairs(sums))


def _rms_norm(
    values: Vector, gains: Vector, epsilon: Float32, width: Int32, warps: range
) -> list[Float32]:
    own = ptx.across_lanes(add, sum(x * x for x in values), ptx.WARP)
    memory.store(shared(4 * (ptx.thread() >> 5)), own, when=ptx.lane() == 0)
    sync.named_barrier_sync(1 + warps.start, 32 * len(warps))
    squares = sum(memory.load(shared(4 * warp), "f") for warp in warps)
    factor = ptx.rsqrt(ptx.fma(squares, ptx.reciprocal(Float32(width)), epsilon))
    return [x * factor * gain for x, gain in zip(values, gains, strict=True)]

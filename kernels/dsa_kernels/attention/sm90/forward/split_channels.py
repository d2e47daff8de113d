"""The softmax and PV of a small batch, with the bits that one block of `attend.py` would give.

Split-KV changes the order of the sums, so batch invariance cannot use it for them. But a score
depends on no other key, and an output channel on no other channel. So `attend.py` splits the keys
and stores its scores, and here a block takes 16 heads and 16 channels through every key in order.
`mma.sync` rounds as `wgmma` does.

All warps gather the values, while the scores are still being computed, and turn scores into P. Two
then run the chain of products, whose latency is the limit.
"""

import functools
from operator import add

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.attention.sm90 import gather, rows
from dsa_kernels.attention.sm90.forward import epilogue, online_softmax
from dsa_kernels.attention.sm90.parameters import (
    CHANNEL_SLICE,
    HEAD_GROUP,
    SCORE_BYTES,
    TILE,
    Attend,
)
from dsa_kernels.attention.sm90.tile_scheduler import WorkTile, query_of, with_length
from dsa_kernels.formats import FP8_SCALES_OFFSET, GROUP_SIZE, LATENT_DIM
from dsa_kernels.sm90 import e4m3, memory, mma, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import shared

THREADS = 512
PASS_TILES = 32  # two for each warp
SLICE_BYTES = 2 * CHANNEL_SLICE

VALUES = 0  # BF16 [key, channel]
P = VALUES + PASS_TILES * TILE * SLICE_BYTES  # fragments: [tile, step, lane]
UPDATES = P + PASS_TILES * 2048  # [tile, lane]: its two sums, and the factors of earlier ones
TOPS = UPDATES + PASS_TILES * 512  # [tile, head]
MAXIMA = TOPS + PASS_TILES * HEAD_GROUP * 4  # before each tile, and after the last


class Kernel:
    """The grid is (slices of channels, groups of heads, tokens)."""

    threads = THREADS
    shared_bytes = MAXIMA + (PASS_TILES + 1) * HEAD_GROUP * 4

    def __init__(self, fp8: bool) -> None:
        self.fp8 = fp8

    @cute.kernel
    def run(self, p: Attend) -> None:
        warp, work = ptx.warp(), _current_work(p)
        maximum = Float32(ptx.NO_MAXIMUM)  # of head `lane % 16`
        sums, total = [Float32(0)] * 2, [Float32(0)] * 4
        for first in cutlass.range(0, ptx.imax(work.tiles, 1), PASS_TILES, unroll=1):
            # Safe already: `attend.py` waited for the lists and rows before this started.
            self.gather_values(p, work, first)
            sync.griddepcontrol_wait()
            scores = _read_scores(p, work, first, warp)
            sync.block()
            if warp < 2:
                maximum = _running_maxima(maximum)
            sync.block()
            _store_p(p, warp, scores)
            sync.block()
            if warp < 2:
                for tile in cutlass.range(ptx.imin(work.tiles - first, PASS_TILES), unroll=4):
                    sums, total = _add_tile(warp, tile, sums, total)
            sync.block()
        if warp < 2:
            _epilogue(p, work, warp, maximum, sums, total)

    def gather_values(self, p: Attend, work: WorkTile, first: Int32) -> None:
        """FP8 codes and their scales land where their BF16 values then go."""
        keys = [ptx.thread() + at for at in range(0, PASS_TILES * TILE, THREADS)]
        slots, request = [first * TILE + key for key in keys], rows.table_row(p, work.token)
        own = p.indices.at(work.list)
        indices = [
            memory.load(own + Int64(s * 4), when=s < work.length, otherwise=-1) for s in slots
        ]
        located = [rows.locate(p.cache, request, index) for index in indices]
        part = ptx.block_index()
        group = part // (GROUP_SIZE // CHANNEL_SLICE)
        offsets = (part * 16, FP8_SCALES_OFFSET) if self.fp8 else (part * 32, part * 32 + 16)
        for key, row in zip(keys, located, strict=True):
            start = rows.address_of(p.cache, row)
            size = ptx.choose(rows.exists(p.cache, row), 16, 0)
            for chunk, at in enumerate(offsets):
                memory.copy_or_clear_chunk(_chunk_at(key, chunk), start + Int64(at), size)
        memory.finish_copies()
        for key in keys * self.fp8:
            words = memory.load_vector(_chunk_at(key, 0), "rrrr")
            scale = memory.load(_chunk_at(key, 1) + group * 4, "f")
            factor, rest = gather.dequantising_factors(scale)
            pairs = gather.scaled(
                [x for word in words for x in e4m3.dequantise(word, factor)], rest
            )
            for chunk in range(2):
                memory.store(_chunk_at(key, chunk), *pairs[4 * chunk :][:4])


def _current_work(p: Attend) -> WorkTile:
    group, token = ptx.block_index(1), ptx.block_index(2)
    return with_length(p, WorkTile(token, token, group * HEAD_GROUP))


def _chunk_at(key: Int32, chunk: Int32) -> Int32:
    return shared(VALUES) + key * SLICE_BYTES + ((key >> 2 & 1 ^ chunk) << 4)


def _cell(table: Int32, tile: Int32, half: int) -> Int32:
    """For one of the two heads that a thread holds."""
    return table + (tile * HEAD_GROUP + 8 * half + (ptx.lane() >> 2)) * 4


def _read_scores(p: Attend, work: WorkTile, first: Int32, warp: Int32) -> list[list[Float32]]:
    """Those of the warp's two tiles. Stores their tops."""
    groups = (p.heads + (TILE - 1)) // TILE * (TILE // HEAD_GROUP)
    own = (work.token * groups + work.head // HEAD_GROUP) * p.split_tiles + first
    scores = []
    for tile in (2 * warp, 2 * warp + 1):
        at, used = p.scores + Int64((own + tile) * SCORE_BYTES + ptx.lane() * 16), first + tile
        vectors = [
            memory.load_vector(at + offset, "ffff", when=used < work.tiles, otherwise=-ptx.INF)
            for offset in range(0, SCORE_BYTES, 512)
        ]
        scores.append([score for vector in vectors for score in vector])
    for index, tile_scores in enumerate(scores):
        for half, top in enumerate(online_softmax.own_tops(tile_scores, p.scale_log2)):
            cell, top = _cell(shared(TOPS), 2 * warp + index, half), softmax.row_top(top)
            memory.store(cell, top, when=ptx.lane() & 3 == 0)
    return scores


def _running_maxima(maximum: Float32) -> Float32:
    own, maxima = shared((ptx.lane() & (HEAD_GROUP - 1)) * 4), [maximum]
    for tile in range(PASS_TILES):
        top = memory.load(own + TOPS + tile * HEAD_GROUP * 4, "f")
        maxima.append(online_softmax.raised(maxima[-1], top))
    for tile, value in enumerate(maxima):
        memory.store(own + MAXIMA + tile * HEAD_GROUP * 4, value, when=ptx.thread() < HEAD_GROUP)
    return maxima[-1]


def _store_p(p: Attend, warp: Int32, scores: list[list[Float32]]) -> None:
    own = shared(ptx.lane() * 16)
    for index, tile_scores in enumerate(scores):
        tile = 2 * warp + index
        before, maxima = (
            [memory.load(_cell(shared(MAXIMA), at, half), "f") for half in range(2)]
            for at in (tile, tile + 1)
        )
        store = functools.partial(_store_fragment, own + P + tile * 2048)
        sums = online_softmax.probabilities(tile_scores, p.scale_log2, maxima, store)
        factors = [ptx.exp2(old - new) for old, new in zip(before, maxima, strict=True)]
        memory.store(own + UPDATES + tile * 512, *sums, *factors)


def _store_fragment(first: Int32, step: int, fragment: list[Int32]) -> None:
    memory.store(first + step * 512, *fragment)


def _add_tile(
    warp: Int32, tile: Int32, sums: list[Float32], total: list[Float32]
) -> tuple[list[Float32], list[Float32]]:
    """A warp has 8 of the channels."""
    own, first = shared(ptx.lane() * 16), _chunk_at(ptx.lane(), warp)
    update = memory.load_vector(own + UPDATES + tile * 512, "ffff")
    halves = [first + (tile * TILE + key) * SLICE_BYTES for key in (0, 32)]
    values = [word for at in halves for word in memory.load_matrices(at, transpose=True)]
    weights = [memory.load_vector(own + P + tile * 2048 + step * 512, "rrrr") for step in range(4)]
    total = wgmma.rows_scaled(total, update[2:])
    for step, fragment in enumerate(weights):
        total = mma.multiply(total, fragment, values[2 * step :][:2])
    return [ptx.multiply(sums[half], update[2 + half]) + update[half] for half in range(2)], total


def _epilogue(
    p: Attend,
    work: WorkTile,
    warp: Int32,
    maximum: Float32,
    sums: list[Float32],
    total: list[Float32],
) -> None:
    lane = ptx.lane()
    channel = ptx.block_index() * CHANNEL_SLICE + 8 * warp + 2 * (lane & 3)
    for half in range(2):
        row = 8 * half + (lane >> 2)
        token, head, real = query = query_of(p, work, 1, row)
        own, whole = ptx.shuffle(maximum, row), ptx.across_lanes(add, sums[half], ptx.QUAD)
        factor = epilogue.finish_row(p, work, query, own, whole, channel == 0)
        pair = ptx.pack_bf16(*(value * factor for value in total[2 * half :][:2]))
        memory.store(
            p.out + (p.dense_row(token, head) * LATENT_DIM + Int64(channel)) * 2, pair, when=real
        )

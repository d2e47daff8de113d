"""Swap-AB attention for a block that has only a tile or a few: a small batch with 8 or 16 heads.

The operands are those of `swap_ab`, which gives a tile to one warpgroup. Here latency is the
limit, so all 16 warps work on every tile with `mma.sync`, in three short steps:

- QK: a warp takes 16 keys and a quarter of the channels, whose queries stay in its registers;
- softmax: a warp takes a head, and adds the four quarters;
- PV: a warp takes 32 channels, so the epilogue has nothing to combine.

The `planar` variants are DeepSeek-V4's, and have its window.
"""

from operator import add
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute, range_constexpr

from dsa_kernels.attention.sm90 import gather, lists, rows
from dsa_kernels.attention.sm90.forward import epilogue, transposed
from dsa_kernels.attention.sm90.forward.transposed import BOOST, FACTOR_BYTES, REMAINDER
from dsa_kernels.attention.sm90.gather import Source
from dsa_kernels.attention.sm90.parameters import TILE, Attend
from dsa_kernels.attention.sm90.tile_scheduler import (
    WorkTile,
    decode_work,
    query_of,
    settled,
    with_split_length,
)
from dsa_kernels.formats import (
    FP8_LATENT_BYTES,
    FP8_ROPE_OFFSET,
    FP8_SCALES_OFFSET,
    LATENT_DIM,
    PLANAR_CODES,
    PLANAR_VALUE_BYTES,
    ROPE_DIM,
)
from dsa_kernels.sm90 import e4m3, memory, mma, ptx, sync
from dsa_kernels.sm90.memory import shared

WARPS, STAGES = 16, 4
# Each pitch keeps the rows of one access in different banks.
PITCH = FP8_LATENT_BYTES
QUERY_PITCH = 2 * (LATENT_DIM + ROPE_DIM) + 16
DOT_PITCH = 4 * TILE + 16
P_PITCH = 2 * TILE + 16
TILE_BYTES = TILE * PITCH

QUERIES = STAGES * TILE_BYTES
DOTS = QUERIES + WARPS * QUERY_PITCH  # [quarter, head, key]
P = DOTS + 4 * WARPS * DOT_PITCH
FACTORS = P + WARPS * P_PITCH  # for each 64 channels
SEEN = FACTORS + 8 * FACTOR_BYTES  # [stage, key]
HEAD_SCALES = SEEN + STAGES * TILE * 4


class State(NamedTuple):
    maximum: Float32  # of the warp's head
    sum: Float32  # over this lane's keys
    total: list[Float32]  # [chunk of 16 channels, group of 8 heads, 4]


class Kernel:
    threads = 32 * WARPS
    shared_bytes = HEAD_SCALES + WARPS * 4

    def __init__(self, rope: bool, planar: bool, heads: int) -> None:
        self.rope, self.planar, self.heads, self.groups = rope, planar, heads, heads // 8
        self.row_bytes = PLANAR_VALUE_BYTES if planar else PITCH if rope else FP8_ROPE_OFFSET
        self.lookup = lists.Lookup(1, planar)
        # A row's BF16 channels: where they are, and the first one's number.
        self.plain = (PLANAR_CODES,) * 2 if planar else (FP8_ROPE_OFFSET, LATENT_DIM)

    @cute.kernel
    def run(self, p: Attend) -> None:
        warp, ahead = ptx.warp(), STAGES - 1
        work = decode_work(p, 1)[0]
        transposed.prefetch_lookups(p, work)
        sync.griddepcontrol_wait()
        work = with_split_length(p, work, self.planar)
        request = rows.table_row(p, work.token, self.planar)
        # Each of a row's eight lanes looks it up for one tile, so eight tiles is the limit.
        slot = (work.first_tile + (ptx.thread() & 7)) * TILE + (ptx.thread() >> 3)
        entry = self.lookup.entry(p, work, slot)
        self.copy_queries(p, work, warp)
        row = self.lookup.row(p, work, slot, entry, request)
        work, sources = settled(work), self.lookup.source(p, row)
        for tile in range_constexpr(ahead):
            self.start_tile(p, work, sources, tile)
        memory.wait_for_copies(ahead)
        sync.block()
        q = self.query_fragments(warp)

        state = State(Float32(ptx.NO_MAXIMUM), Float32(0), [Float32(0)] * self.heads)
        for index in cutlass.range(work.tiles, unroll=1):
            stage = index & (STAGES - 1)
            memory.wait_for_copies(ahead - 1)
            sync.block()
            self.start_tile(p, work, sources, index + ahead)
            self.qk(warp, shared(stage * TILE_BYTES), q)
            sync.block()
            if warp < self.heads:
                state = _softmax(p, warp, stage, state)
            sync.block()
            total = self.pv(warp, shared(stage * TILE_BYTES), state.total)
            state = State(state.maximum, state.sum, total)
        self.epilogue(p, work, warp, state)

    def copy_queries(self, p: Attend, work: WorkTile, warp: Int32) -> None:
        (token, head, real), offset = query_of(p, work, 1, warp), ptx.lane() * 16
        target, size = shared(QUERIES) + warp * QUERY_PITCH + offset, ptx.choose(real, 16, 0)
        source = p.q_latent.at(token, head) + Int64(offset)
        for at in (0, LATENT_DIM):
            memory.copy_or_clear_chunk(target + at, source + at, size)
        if self.rope:
            source, own = p.q_rope.at(token, head) + Int64(offset), offset < 2 * ROPE_DIM
            memory.copy_or_clear_chunk(target + 2 * LATENT_DIM, source, size, when=own)
        memory.commit_copies()

    @cute.jit
    def start_tile(self, p: Attend, work: WorkTile, sources: Source, tile: Int32) -> None:
        if tile < work.tiles:
            self.copy_row(p, sources, tile)
        memory.commit_copies()

    def copy_row(self, p: Attend, sources: Source, tile: Int32) -> None:
        """Eight lanes take a row, one cache line at a time. A missing row becomes zeros."""
        lane, key, stage = ptx.lane(), ptx.thread() >> 3, tile & (STAGES - 1)
        owner, row = lane & 24 | tile, shared(stage * TILE_BYTES) + key * PITCH
        start, seen = ptx.shuffle_address(sources.address, owner), ptx.shuffle(sources.seen, owner)
        memory.store(shared(SEEN) + (stage * TILE + key) * 4, seen)
        offset = (lane & 7) * 16 - (Int32(start) & 127)
        source, target = start + Int64(offset), _opaque(row + offset)
        for line in range(0, self.row_bytes + 112, 128):
            inside = offset >= 0 if line == 0 else None
            if line + 112 >= self.row_bytes:
                inside = offset < self.row_bytes - line
            memory.copy_or_clear_chunk(
                target + line, source + line, seen * 16, policy=p.kv_policy, when=inside
            )
        if self.planar:
            scales = start + Int64(ptx.shuffle(sources.scales_at, owner))
            memory.copy_or_clear_pair(row + self.row_bytes, scales, seen * 8, when=lane & 7 == 0)

    def query_fragments(self, warp: Int32) -> list[list[list[Int32]]]:
        """[group of heads, step]: the same four adjacent channels as the lane's word of a key."""
        first = shared(QUERIES) + (ptx.lane() >> 2) * QUERY_PITCH
        boost = ptx.pack_bf16(REMAINDER, REMAINDER)
        channel, fragments = _first_channel(warp), []
        coded = channel < PLANAR_CODES if self.planar else None
        for group in range(self.groups):
            head = first + 8 * group * QUERY_PITCH
            chunks = [head + 2 * channel + at for at in (0, 16, 64, 80)]
            words = [w for at in chunks for w in memory.load_vector(at, "rrrr", when=coded)]
            words = [ptx.multiply_bf16x2(word, boost) for word in words]
            if self.rope or self.planar:
                words += memory.load_vector(head + 2 * self.plain[1] + _plain_offset(warp), "rr")
            fragments.append([words[at:][:2] for at in range(0, len(words), 2)])
        return fragments

    def factor(self, row: Int32, channel: Int32) -> Float32:
        """For dequantising. BF16 values take one too, which makes them as small as the others."""
        if not self.planar:
            return memory.load(row + FP8_SCALES_OFFSET + (channel >> 7) * 4, "f") * BOOST
        word = memory.load(row + PLANAR_VALUE_BYTES + (channel >> 8) * 4)
        factor = gather.planar_scale(word, channel >> 6) * BOOST
        return ptx.choose(channel < PLANAR_CODES, factor, 1 / REMAINDER)

    def qk(self, warp: Int32, tile: Int32, q: list[list[list[Int32]]]) -> None:
        """A product's rows r and r + 8 are keys 2r and 2r + 1."""
        lane, channel = ptx.lane(), _first_channel(warp)
        key = 16 * (warp & 3) + 2 * (lane >> 2)
        own = [tile + (key + i) * PITCH for i in range(2)]
        words = [
            [w for at in (0, 32) for w in memory.load_vector(row + channel + at, "rrrr")]
            for row in own
        ]
        factors = [self.factor(row, channel) for row in own]
        table = shared(FACTORS) + (channel >> 6) * FACTOR_BYTES
        memory.store(transposed.factor_at(table, key), ptx.pack_bf16(*factors))
        both = [ptx.pack_bf16(factor, factor) for factor in factors]
        steps = [
            [e4m3.pair(words[i][step], byte, byte + 1, both[i]) for byte in (0, 2) for i in (0, 1)]
            for step in range(8)
        ]
        if self.rope or self.planar:
            pairs = [
                memory.load_vector(row + self.plain[0] + _plain_offset(warp), "rr") for row in own
            ]
            steps.append([pairs[i][word] for word in (0, 1) for i in (0, 1)])
        dots = [[Float32(0)] * 4] * self.groups
        for step, fragment in enumerate(steps):
            dots = [mma.multiply(dots[g], fragment, q[g][step]) for g in range(self.groups)]
        target = shared(DOTS) + ((warp >> 2) * WARPS + 2 * (lane & 3)) * DOT_PITCH + key * 4
        for head in (8 * group + i for group in range(self.groups) for i in (0, 1)):
            memory.store(target + head * DOT_PITCH, *dots[head // 8][head % 8 :: 2])

    @cute.jit
    def pv(self, warp: Int32, tile: Int32, total: list[Float32]) -> list[Float32]:
        weights, total = self.read_p(warp), self.heads_scaled(total)
        if const_expr(not self.planar):
            total = _accumulated(total, _coded_values(tile, warp), weights)
        elif warp < PLANAR_CODES // 32:
            total = _accumulated(total, _coded_values(tile, warp), weights)
        else:
            total = _accumulated(total, _plain_values(tile, warp), weights)
        return total

    def read_p(self, warp: Int32) -> list[list[Int32]]:
        """For each group of heads, eight pairs of probabilities times their keys' factors."""
        lane = ptx.lane()
        factors = transposed.load_factors(shared(FACTORS) + (warp >> 1) * FACTOR_BYTES)
        first = shared(P) + (lane & 7) * P_PITCH + (lane >> 3) * 16
        heads = [first + 8 * group * P_PITCH for group in range(self.groups)]
        words = [memory.load_matrices(at) + memory.load_matrices(at + 64) for at in heads]
        return [list(map(ptx.multiply_bf16x2, own, factors)) for own in words]

    def heads_scaled(self, total: list[Float32]) -> list[Float32]:
        first = shared(HEAD_SCALES) + (ptx.lane() & 3) * 8
        scales = [x for g in range(self.groups) for x in memory.load_vector(first + 32 * g, "ff")]
        return transposed.columns_scaled(total, scales)

    @cute.jit
    def epilogue(self, p: Attend, work: WorkTile, warp: Int32, state: State) -> None:
        whole = ptx.across_lanes(add, state.sum, ptx.WARP)
        query = query_of(p, work, 1, warp)
        share = epilogue.finish_row(p, work, query, state.maximum, whole, ptx.lane() == 0)
        sync.block()  # the last PV has read the table
        memory.store(shared(HEAD_SCALES) + warp * 4, share * REMAINDER)
        sync.block()
        total = self.heads_scaled(state.total)
        if p.partial_out == 0:
            self.store_outputs(p, work, warp, total, True)
        else:
            self.store_outputs(p, work, warp, total, False)

    def store_outputs(
        self, p: Attend, work: WorkTile, warp: Int32, total: list[Float32], whole: bool
    ) -> None:
        for group in range(self.groups):
            query = query_of(p, work, 1, 8 * group + 2 * (ptx.lane() & 3))
            target = transposed.target_of(p, work, query, 2 * warp, whole)
            for chunk in range(2):
                values = total[4 * (chunk * self.groups + group) :][:4]
                transposed.store_chunk(p, query, target, chunk, values, whole)


def _opaque(address: Int32) -> Int32:
    """See `memory.chunk_address`."""
    return ptx.emit("and.b32 $0, $1, 0xFFFFFF;", "r", "r", address, pure=True)[0]


def _first_channel(warp: Int32) -> Int32:
    """In QK a lane has 16 channels from here, and 16 from 32 later."""
    return (warp >> 2) * 128 + (ptx.lane() & 2) * 32 + (ptx.lane() & 1) * 16


def _plain_offset(warp: Int32) -> Int32:
    """And four of the BF16 channels."""
    return (warp >> 2) * 32 + (ptx.lane() & 3) * 8


def _softmax(p: Attend, head: Int32, stage: Int32, state: State) -> State:
    """A lane takes two keys."""
    own = shared(ptx.lane() * 8)
    parts = [
        memory.load_vector(own + DOTS + (i * WARPS + head) * DOT_PITCH, "ff") for i in range(4)
    ]
    seen = memory.load_vector(own + SEEN + stage * (TILE * 4), "rr")
    dots = [(a + b) + (c + d) for a, b, c, d in zip(*parts, strict=True)]
    scores = [
        ptx.choose(x != 0, dot * p.scale_log2, -ptx.INF) for x, dot in zip(seen, dots, strict=True)
    ]
    maximum = _warp_maximum(ptx.largest([state.maximum, *scores]))
    weights, decay = [ptx.exp2(s - maximum) for s in scores], ptx.exp2(state.maximum - maximum)
    memory.store(shared(P) + head * P_PITCH + ptx.lane() * 4, ptx.pack_bf16(*weights))
    memory.store(shared(HEAD_SCALES) + head * 4, decay)
    return State(maximum, ptx.fma(state.sum, decay, weights[0] + weights[1]), state.total)


def _warp_maximum(value: Float32) -> Float32:
    return ptx.from_bits(ptx.ordered(ptx.warp_reduce("max", ptx.ordered(ptx.bits(value)))))


def _coded_values(tile: Int32, warp: Int32) -> list[list[Int32]]:
    """For each chunk, four steps' fragments, without their factors."""
    first, chunks = tile + ptx.lane() * PITCH + warp * 32, []
    for at in (first, first + 16):
        words = [
            w for key in (0, 32) for w in memory.load_matrices(at + key * PITCH, transpose=True)
        ]
        chunks.append(
            [e4m3.shifted_pair(word, byte, byte + 2) for word in words for byte in (0, 1)]
        )
    return chunks


def _plain_values(tile: Int32, warp: Int32) -> list[list[Int32]]:
    """The same for a planar row's BF16 channels."""
    first = tile + 2 * (ptx.lane() & 3) * PITCH + warp * 64 - PLANAR_CODES + (ptx.lane() >> 2) * 4
    chunks: list[list[Int32]] = [[], []]
    for chunk, fragments in enumerate(chunks):
        for key in range(0, TILE, 8):
            even, odd = (memory.load(first + chunk * 32 + (key + i) * PITCH) for i in (0, 1))
            fragments += [even & 0xFFFF | odd << 16, even >> 16 & 0xFFFF | odd & -0x10000]
    return chunks


def _accumulated(
    total: list[Float32], values: list[list[Int32]], weights: list[list[Int32]]
) -> list[Float32]:
    operands = [(chunk, group) for chunk in values for group in weights]
    sums = [total[4 * index :][:4] for index in range(len(operands))]
    for step in range(4):
        sums = [
            mma.multiply(own, a[4 * step :][:4], b[2 * step :][:2])
            for own, (a, b) in zip(sums, operands, strict=True)
        ]
    return [value for own in sums for value in own]

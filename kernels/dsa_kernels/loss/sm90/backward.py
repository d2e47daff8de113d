"""The gradients of the indexer's scores for one query, or for one split of its columns.

With g a score's gradient, and m the 0 or 1 that says whether a head's ReLU passes a key:

    u[head] = sum over keys of m g key      q's gradient is weight u, and the weight's is q . u
    a key's gradient = g times the sum over heads of m weight q

So m is an exact BF16 operand, and only g and weight q need rounding. Each goes in as two BF16
terms, because the g of a row sum to zero and would magnify the rounding of one. That makes 20
tensor-core cycles a key, under the 30 that adding its 512 bytes to global memory takes. The
additions are the limit, so a block is one warpgroup, and three resident ones keep them flowing.
"""

from operator import add

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from dsa_kernels.loss.sm90 import columns
from dsa_kernels.loss.sm90.columns import Reach
from dsa_kernels.loss.sm90.parameters import DEPTH, TILE, Backward
from dsa_kernels.sm90 import memory, ptx, scan, scatter, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared

BLOCKS = DEPTH // 64
QUERIES = 0
WEIGHTED = QUERIES + BLOCKS * BLOCK_BYTES  # weight q: the leading terms, then the rest
KEYS = WEIGHTED + 2 * BLOCKS * BLOCK_BYTES
PASSES = KEYS + BLOCKS * BLOCK_BYTES  # m, as [head, key]
TARGETS = PASSES + BLOCK_BYTES  # each key's row, or -1
GRADS = TARGETS + TILE * 4
GRAD_TERMS = GRADS + TILE * 4  # [term, lane % 4, 8 pairs], as the product's fragments hold them
SCRATCH = GRAD_TERMS + TILE * 4
ONES = 0x3F803F80


class Kernel:
    threads = 128
    resident_blocks = 3
    shared_bytes = SCRATCH + scan.SHARED_BYTES

    def __init__(self, fixed: bool) -> None:
        self.fixed = fixed

    @cute.kernel
    def run(self, p: Backward) -> None:
        sync.griddepcontrol_wait()
        c, warp = p.columns, ptx.warp()
        token = ptx.block_index()
        _store_queries(p, token)
        sync.fence_proxy_async()
        reach = columns.reach_of_block(c, token, Int32(1), shared(SCRATCH), self.threads)
        first, tiles = columns.tiles_of_split(reach)
        reach = reach._replace(end=ptx.imin(reach.end, (first + tiles) * TILE))
        scales = p.sums_scales if const_expr(self.fixed) else None
        _start_tile(p, *_read_tile(p, reach, token, first))
        keys, score_grads = _read_tile(p, reach, token, first + 1)

        unweighted = [Float32(0)] * (DEPTH // 2)
        for tile in cutlass.range(first, first + tiles, unroll=1):
            memory.wait_for_copies()
            sync.block()
            unweighted = _add_passed_keys(warp, unweighted)
            rows = scatter.own_rows(shared(TARGETS), warp)
            targets = scatter.targets(p.keys_grad, DEPTH, rows, scales)
            grads = _own_grads(warp)
            sync.fence_proxy_async()
            sync.block()
            _start_tile(p, keys, score_grads)
            keys, score_grads = _read_tile(p, reach, token, tile + 2)  # ahead of the additions
            _add_key_gradients(grads, targets)
        memory.wait_for_copies()
        sync.block()  # without tiles, nothing has yet ordered the stored queries
        _write_gradients(p, warp, token, unweighted)


def _in_two_terms(low: Float32, high: Float32) -> tuple[Int32, Int32]:
    leading = ptx.pack_bf16(low, high)
    rounded = ptx.unpack_bf16(leading)
    return leading, ptx.pack_bf16(low - rounded[0], high - rounded[1])


def _store_queries(p: Backward, token: Int32) -> None:
    """The weighted copies' channels are ordered so that `scatter` leaves them in order."""
    sixteen = ptx.thread() & 7
    for first in range(0, TILE, 16):
        head = first + (ptx.thread() >> 3)
        real = head < p.heads
        source = p.q.at(token, head) + Int64(sixteen * 32)
        words = memory.load_vector(source, "r" * 8, when=real)
        weight = _weight(p, token, head)
        terms = [_in_two_terms(*(x * weight for x in ptx.unpack_bf16(word))) for word in words]
        for half in range(2):
            target = shared((sixteen >> 2) * BLOCK_BYTES)
            target += memory.swizzled(head, 2 * (sixteen & 3) + half)
            memory.store(target + QUERIES, *words[4 * half :][:4])
            for term in range(2):
                at = WEIGHTED + term * BLOCKS * BLOCK_BYTES
                memory.store(target + at, *(pair[term] for pair in terms[half::2]))


def _weight(p: Backward, token: Int32, head: Int32) -> Float32:
    address = p.weights + (Int64(token) * Int64(p.heads) + Int64(head)) * 4
    return memory.load(address, "f", when=head < p.heads)


def _own_pair() -> tuple[Int32, Boolean]:
    """Of the eight threads that copy four keys, two each look after a pair of them."""
    return ptx.lane() & 1, ptx.lane() & 7 < 2


def _read_tile(
    p: Backward, reach: Reach, token: Int32, tile: Int32
) -> tuple[list[Int32], list[Float32]]:
    second, owns = _own_pair()
    column = tile * TILE + columns.first_own_row() + 2 * second
    address = p.score_grad + (Int64(token) * Int64(p.columns.count) + Int64(column)) * 4
    grads = [
        memory.load(address + 4 * i, "f", when=owns & (column + i < reach.end)) for i in (0, 1)
    ]
    return columns.keys_to_copy(p.columns, reach, tile), grads


def _start_tile(p: Backward, keys: list[Int32], grads: list[Float32]) -> None:
    columns.copy_keys(p.columns, keys, p.keys, shared(KEYS), BLOCKS)
    memory.commit_copies()
    second, owns = _own_pair()
    pair = (columns.first_own_row() >> 1) + second
    keys = [ptx.choose(second != 0, keys[2 + i], keys[i]) for i in range(2)]
    counts = [columns.exists(p.columns, key) for key in keys]
    targets = [ptx.choose(counts[i], keys[i], -1) for i in range(2)]
    grads = [ptx.choose(counts[i], grads[i], 0.0) for i in range(2)]
    memory.store(shared(TARGETS) + pair * 8, *targets, when=owns)
    memory.store(shared(GRADS) + pair * 8, *grads, when=owns)
    place = shared(GRAD_TERMS) + ((pair & 3) * 8 + (pair >> 2)) * 4
    for term, word in enumerate(_in_two_terms(*grads)):
        memory.store(place + term * 128, word, when=owns)


def _add_passed_keys(warp: Int32, total: list[Float32]) -> list[Float32]:
    """Add this tile's part of u, and leave m in shared memory."""
    dots = wgmma.dot_products(shared(QUERIES), shared(KEYS), BLOCKS)
    masks = [_passes(low, high) for low, high in zip(dots[::2], dots[1::2], strict=True)]
    wgmma.store_fragments(shared(PASSES), warp, [mask & ONES for mask in masks])
    fragments = []
    for term in range(2):
        own = shared(GRAD_TERMS) + term * 128 + (ptx.lane() & 3) * 32
        pairs = memory.load_vector(own, "r" * 8)
        passed = [mask & pairs[index // 2] for index, mask in enumerate(masks)]
        fragments += [wgmma.pin(passed[4 * step :][:4]) for step in range(4)]
    keys = (wgmma.descriptor(shared(KEYS), i % 4 * 16 * ROW_BYTES) for i in range(len(fragments)))
    steps = zip(fragments, keys, strict=True)
    return wgmma.wait(wgmma.start(wgmma.pin(total), steps, transpose_b=True))


def _passes(low: Float32, high: Float32) -> Int32:
    """Sixteen ones for each product that is positive or NaN."""
    stops = [dot <= 0.0 for dot in (low, high)]
    return ptx.choose(stops[0], 0, 0xFFFF) | ptx.choose(stops[1], 0, -0x10000)


def _own_grads(warp: Int32) -> list[Float32]:
    first = shared(GRADS) + (16 * warp + (ptx.lane() >> 2)) * 4
    return [memory.load(first + 32 * half, "f") for half in range(2)]


def _add_key_gradients(grads: list[Float32], targets: list[scatter.Target]) -> None:
    for block in range(BLOCKS):
        terms = [shared(WEIGHTED) + (term * BLOCKS + block) * BLOCK_BYTES for term in range(2)]
        blocks = [(shared(PASSES), weighted) for weighted in terms]
        total = wgmma.start_block_products(TILE, blocks, transpose_a=True)
        scaled = wgmma.rows_scaled(wgmma.wait(total), grads)
        scatter.add(targets, block, scatter.trade(scaled))


def _write_gradients(p: Backward, warp: Int32, token: Int32, unweighted: list[Float32]) -> None:
    """A zero in u gives zeros even beside a NaN, as in a query without keys."""
    lane, fragments = ptx.lane(), wgmma.load_fragments(shared(QUERIES), warp, 4 * BLOCKS)
    q = [value for words in fragments for value in ptx.unpack_bf16(*words)]
    before = Int64(ptx.block_index(1)) * Int64(p.columns.tokens)
    is_whole = ptx.grid_size(1) == 1
    for half in range(2):
        head, row = 16 * warp + 8 * half + (lane >> 2), wgmma.row_of(unweighted, half)
        flat = (before + Int64(token)) * Int64(p.heads) + Int64(head)
        weight = _weight(p, token, head)
        first, real = flat * DEPTH + Int64((lane & 3) * 2), head < p.heads
        for chunk in range(DEPTH // 8):
            pair, at = [_times(u, weight) for u in row[2 * chunk :][:2]], first + 8 * chunk
            memory.store(p.q_grad + at * 2, ptx.pack_bf16(*pair), when=real & is_whole)
            memory.store(p.q_grad + at * 4, *pair, when=real & ~is_whole)
        own = sum(_times(u, x) for u, x in zip(row, wgmma.row_of(q, half), strict=True))
        total = ptx.across_lanes(add, own, ptx.QUAD)
        memory.store(p.weights_grad + flat * 4, total, when=real & (lane & 3 == 0))


def _times(u: Float32, factor: Float32) -> Float32:
    return ptx.choose(u == 0.0, 0.0, u * factor)

"""The split-KV combine, the value projection and its quantisation, for 128 channels of a head.

A scale needs all 128 channels, but their weights are 128 KB, which one multiprocessor takes over a
microsecond to read. So a cluster shares the work by latent channel: each block combines 64 of them
and multiplies by 16 KB of weights, then finishes an eighth of the tokens from all blocks' sums.
"""

from operator import add

from cutlass import Int32, Int64, cute

from dsa_kernels.formats import GROUP_SIZE, LATENT_DIM
from dsa_kernels.projection.sm90 import vectors
from dsa_kernels.projection.sm90.parameters import COMBINED_PARTIALS, SLICES, TILE, Value
from dsa_kernels.sm90 import memory, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, shared

PER_THREAD = COMBINED_PARTIALS // 16  # sixteen threads hold a partial's 64 channels
SUM_BYTES = 4 * (GROUP_SIZE + 8)  # of a token, padded against bank conflicts
ATTENDED_AT, SUMS_AT = 2 * BLOCK_BYTES, 3 * BLOCK_BYTES


class Kernel:
    """The grid is (heads x groups x slices, tiles of tokens)."""

    threads = 256
    resident_blocks = 2
    cluster = SLICES

    def __init__(self, splits: int, spread: bool) -> None:
        self.splits, self.tokens = splits, min(COMBINED_PARTIALS // splits, TILE)
        # A small grid would crowd the multiprocessors that attention frees first. This allows two.
        self.shared_bytes = 76 * 1024 if spread else SUMS_AT + self.tokens * SUM_BYTES

    @cute.kernel(preprocess=False)
    def run(self, p: Value) -> None:
        sync.griddepcontrol_launch_dependents()
        block, tile = ptx.block_index(), ptx.block_index(1)
        unit, rank, first_token = block // SLICES, block % SLICES, tile * self.tokens
        head = unit // p.groups
        tokens = ptx.imin(p.out.tokens - first_token, self.tokens)

        source = p.value.start + Int64(head) * p.value.head_stride + Int64(rank * ROW_BYTES)
        source += Int64((unit - head * p.groups) * GROUP_SIZE) * p.value.row_stride
        self.copy_rows(shared(), source, p.value.row_stride, GROUP_SIZE, Int32(GROUP_SIZE))
        sync.griddepcontrol_wait()
        if self.splits == 1:
            stride = Int64(p.value.heads * (2 * LATENT_DIM))
            source = p.attended + Int64(first_token) * stride
            source += Int64(head * (2 * LATENT_DIM) + rank * ROW_BYTES)
            self.copy_rows(shared(ATTENDED_AT), source, stride, TILE, tokens)
        else:
            self.combine(p, head, rank, first_token, tokens)
        memory.wait_for_copies()
        sync.fence_proxy_async()
        sync.block()

        warp, lane = ptx.warp(), ptx.lane()
        half = warp >> 2
        total = wgmma.dot_products(shared(ATTENDED_AT), shared(half * BLOCK_BYTES), 1)
        for lower in (0, 1):
            token, values = 16 * (warp & 3) + 8 * lower + (lane >> 2), wgmma.row_of(total, lower)
            target = shared(SUMS_AT) + token * SUM_BYTES + 4 * TILE * half + 8 * (lane & 3)
            for i in range(0, len(values), 2):
                memory.store(target + 16 * i, *values[i : i + 2], when=token < tokens)
        sync.cluster_arrive(release=True)
        sync.cluster_wait()

        token = warp * SLICES + rank
        own, real = shared(SUMS_AT) + token * SUM_BYTES + 16 * lane, token < tokens
        parts = [memory.load_in_cluster(memory.in_block(own, n), when=real) for n in range(SLICES)]
        sums = [ptx.pinned(sum(terms[1:], terms[0])) for terms in zip(*parts, strict=True)]
        sync.cluster_arrive(release=False)
        vectors.store_both(p.out, first_token + token, unit * GROUP_SIZE + 4 * lane, sums, real)
        sync.cluster_wait()  # until no block reads this one's memory

    def copy_rows(self, block: Int32, start: Int64, stride: Int64, count: int, end: Int32) -> None:
        row, chunk = ptx.thread() >> 3, ptx.thread() & 7
        for skipped in range(0, count, self.threads // 8):
            target = block + memory.swizzled(row, chunk) + skipped * ROW_BYTES
            source = start + Int64(row + skipped) * stride + Int64(chunk * 16)
            memory.copy_chunk(target, source, when=row + skipped < end)
        memory.commit_copies()

    def combine(
        self, p: Value, head: Int32, rank: Int32, first_token: Int32, tokens: Int32
    ) -> None:
        """Partials are laid out as `attention/sm90/forward/combine.py` describes."""
        lane, warp = ptx.lane(), ptx.thread() >> 5
        step, first = (warp & 1) * 2 + (lane >> 2 & 1), ((warp >> 1) * 4 + (lane >> 3)) * PER_THREAD
        padded_heads = (p.value.heads + 7) & ~7
        within = (head & ~7) * (4 * LATENT_DIM) + (rank * 4 + step) * 512
        within += (head & 7) * 64 + (lane & 3) * 16
        lses, parts = [], []
        for index in range(PER_THREAD):
            token, split = (first + index) // self.splits, (first + index) % self.splits
            row = ((first_token + token) * p.splits + split) * padded_heads
            used = (token < tokens) & (split < p.splits)
            lse_at = p.partial_lse + Int64((row + head) * 4)
            lses.append(memory.load(lse_at, "f", when=used, otherwise=-ptx.INF))
            source = p.attended + Int64(row * (4 * LATENT_DIM) + within)
            parts.append(memory.load_vector(source, "ffff", when=used))

        own = min(self.splits, PER_THREAD)
        sharing = (8, 16)[: (self.splits // own).bit_length() - 1]  # lanes with the same token
        for index in range(0, PER_THREAD, own):
            maximum, total, values = softmax.combine(lses[index:][:own], parts[index:][:own])
            if sharing:
                factor = ptx.exp2(maximum - ptx.across_lanes(ptx.fmax, maximum, sharing))
                total, *values = (
                    ptx.across_lanes(add, x * factor, sharing) for x in (total, *values)
                )
            words = ptx.pack_pairs([value * softmax.normaliser(total) for value in values])
            token = (first + index) // self.splits
            for half, word in enumerate(words):
                at = ATTENDED_AT + memory.swizzled(token, 2 * step + half) + 4 * (lane & 3)
                memory.store(shared(at), word)

"""One query against its own list: up to 16 heads of one KV head, and one split of the keys.

A key of width 128 is 512 bytes, or 28 cycles of a multiprocessor's share of the memory bandwidth,
and its products cost 3. So the design is all about keeping bytes in flight. Each warp gathers 16
keys at a time into its own stages and multiplies them with `mma.sync`; no barrier joins the warps
until they combine their results. Steps are dealt in turn to all the warps of all the splits, so a
list shorter than its buffer still spreads evenly.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.gqa.sm90 import combine, lists
from dsa_kernels.gqa.sm90.lists import View
from dsa_kernels.gqa.sm90.parameters import DECODE_HEADS, DECODE_KEYS, DECODE_WARPS, Attend, Decode
from dsa_kernels.sm90 import e4m3, memory, mma, ptx, softmax, sync, wgmma
from dsa_kernels.sm90.memory import ROW_BYTES, shared

STAGES = 3
LINE_BYTES = DECODE_KEYS * ROW_BYTES  # 128 bytes of each key of a step


class Kernel:
    threads = 32 * DECODE_WARPS

    def __init__(self, width: int, fp8: bool) -> None:
        self.width, self.fp8 = width, fp8
        self.key_bytes = width if fp8 else 2 * width  # a row holds the key, then the value
        self.stage_bytes = DECODE_KEYS * 2 * self.key_bytes
        self.warp_bytes = STAGES * self.stage_bytes
        self.q_at, self.q_pitch = DECODE_WARPS * self.warp_bytes, 2 * width + 16
        self.lses_at = self.q_at + DECODE_HEADS * self.q_pitch
        self.shared_bytes = self.lses_at + DECODE_WARPS * DECODE_HEADS * 4
        self.resident_blocks = min(227 * 1024 // self.shared_bytes, 2)

    @cute.kernel
    def run(self, parameters: Decode) -> None:
        p, warp = parameters.call, ptx.warp()
        block, split = ptx.block_index(), ptx.block_index(1)
        token = block // parameters.units
        unit = block - token * parameters.units
        kv_head = unit // p.head_blocks
        within = (unit - kv_head * p.head_blocks) * DECODE_HEADS
        head, heads = kv_head * p.group_size + within, ptx.imin(p.group_size - within, DECODE_HEADS)
        sync.griddepcontrol_wait()

        own_list = lists.list_of(p.lists, token, kv_head)
        first = (split * DECODE_WARPS + warp) * DECODE_KEYS
        stride = parameters.partials.splits * (DECODE_WARPS * DECODE_KEYS)
        # Entries run two steps ahead of the copies and pages one, so no lookup is waited for.
        slots = [first + (ptx.lane() & 15) + i * stride for i in range(STAGES + 2)]
        entries = [_entry(p, own_list, slot) for slot in slots]
        view = lists.view_of(p.lists, token, kv_head)
        scale_log2, v_scale = lists.scales_of(p, kv_head, self.fp8)
        self.copy_queries(p, token, head, heads)
        found = [_find(p, view, entries[i], slots[i]) for i in range(STAGES + 1)]
        own = shared(warp * self.warp_bytes)
        present = [
            self.gather(parameters, kv_head, found[i], own + i * self.stage_bytes)
            for i in range(STAGES)
        ]
        memory.wait_for_copies(STAGES)
        sync.block()
        q = self.query_fragments()

        upcoming, entry, slot = found[-1], entries[-1], slots[-1]
        state, total, stage = softmax.start(), [Float32(0)] * (self.width // 2), Int32(0)
        for _ in cutlass.range(first, ptx.shuffle(view.slots, 0), stride, unroll=1):
            memory.wait_for_copies(STAGES - 1)
            sync.warp()
            rows = own + stage * self.stage_bytes
            scores = _masked(self.multiply_keys(q, rows), present[0])
            state, weights, factors = softmax.update(state, scores, scale_log2)
            total = self.add_values(wgmma.rows_scaled(total, factors), weights, rows)
            sync.warp()
            present = [*present[1:], self.gather(parameters, kv_head, upcoming, rows)]
            upcoming, slot = _find(p, view, entry, slot), slot + stride
            entry = _entry(p, own_list, slot)
            stage = ptx.choose(stage == STAGES - 1, 0, stage + 1)
        memory.wait_for_copies()
        sync.warp()
        self.store_partial(warp, heads, state, total, v_scale)
        sync.block()
        for item in cutlass.range(ptx.thread(), heads * (self.width // 4), self.threads, unroll=1):
            self.combine_warps(parameters, token * p.heads + head, split, item)

    def copy_queries(self, p: Attend, token: Int32, head: Int32, heads: Int32) -> None:
        per_row = self.width // 8
        for first in range(0, DECODE_HEADS * per_row, self.threads):
            index = first + ptx.thread()
            row, offset = index // per_row, index % per_row * 16
            source = p.q.address + Int64(token) * p.q.token_stride + Int64(offset)
            source += Int64(head + ptx.imin(row, heads - 1)) * p.q.head_stride
            target = shared(self.q_at) + row * self.q_pitch + offset
            size = ptx.choose(row < heads, 16, 0)
            memory.copy_or_clear_chunk(target, source, size, when=row < DECODE_HEADS)
        memory.commit_copies()

    def query_fragments(self) -> list[list[Int32]]:
        """A word of FP8 keys holds four channels, so the queries' channels are ordered alike."""
        lane, (lane_bytes, second) = ptx.lane(), (8, 4) if self.fp8 else (4, 16)
        first = shared(self.q_at) + (lane >> 2) * self.q_pitch + (lane & 3) * lane_bytes
        offsets = [0, 8 * self.q_pitch, second, second + 8 * self.q_pitch]
        steps = range(0, 2 * self.width, 32)
        return [[memory.load(first + step + offset) for offset in offsets] for step in steps]

    def gather(self, parameters: Decode, kv_head: Int32, found: list[Int32], rows: Int32) -> Int32:
        """Start copying a step; missing rows become zeros. Returns a bit for each that exists."""
        p, lane = parameters.call, ptx.lane()
        row = lists.row_of(p.lists, *found)
        offset = lists.offset_of(p, row) + Int64(kv_head) * p.cache.head_stride
        present, chunk = ptx.ballot(row >= 0), lane & 7
        for first in range(0, DECODE_KEYS, 4):  # eight lanes take a row: a whole cache line
            key = first + (lane >> 3)
            start = ptx.shuffle_address(offset, key) + Int64(chunk * 16)
            target, size = memory.chunk_address(rows, key, chunk), (present >> key & 1) * 16
            for line, source in enumerate(self.lines(p, chunk)):
                memory.copy_or_clear_chunk(
                    target + line * LINE_BYTES, source + start, size, policy=parameters.kv_policy
                )
        memory.commit_copies()
        return present

    def lines(self, p: Attend, chunk: Int32) -> list[Int64]:
        k, v = p.cache.k, p.cache.v
        if self.key_bytes < ROW_BYTES:
            return [ptx.choose(chunk * 16 < self.key_bytes, k, v - self.key_bytes)]
        return [base + at for base in (k, v) for at in range(0, self.key_bytes, ROW_BYTES)]

    def multiply_keys(self, q: list[list[Int32]], rows: Int32) -> list[Float32]:
        keys: list[list[Int32]] = [[], []]  # of the first and the last eight keys
        for at in range(0, self.key_bytes, 32):
            for index, word in enumerate(memory.load_matrices(_matrices(rows, at))):
                keys[index % 2] += e4m3.dequantise(word) if self.fp8 else [word]
        scores = [[Float32(0)] * 4] * 2
        for step, fragment in enumerate(q):
            scores = [mma.multiply(scores[h], fragment, keys[h][2 * step :][:2]) for h in (0, 1)]
        return scores[0] + scores[1]

    def add_values(
        self, total: list[Float32], weights: list[Float32], rows: Int32
    ) -> list[Float32]:
        """Of every 16 FP8 channels, the first product takes the even ones."""
        probabilities = ptx.pack_pairs(weights)
        updated: list[Float32] = []
        for at in range(self.key_bytes, 2 * self.key_bytes, 32):
            words = memory.load_matrices(_matrices(rows, at), transpose=True)
            values = [words[:2], words[2:]]
            if self.fp8:
                values = [[e4m3.pair(w, i, i + 2) for w in two] for two in values for i in (0, 1)]
            for fragment in values:
                updated += mma.multiply(total[len(updated) :][:4], probabilities, fragment)
        return updated

    def store_partial(
        self,
        warp: Int32,
        heads: Int32,
        state: softmax.State,
        total: list[Float32],
        v_scale: Float32,
    ) -> None:
        """Over the warp's own stages."""
        lane, (factors, lses) = ptx.lane(), softmax.finish(state)
        total = wgmma.rows_scaled(total, [factor * v_scale for factor in factors])
        for half in (0, 1):
            row, values = 8 * half + (lane >> 2), wgmma.row_of(total, half)
            memory.store(shared(self.lses_at) + (warp * DECODE_HEADS + row) * 4, lses[half])
            run = 4 if self.fp8 else 2  # adjacent channels in a thread
            for first in range(0, len(values), run):
                own = [values[first + i] for i in ((0, 2, 1, 3) if self.fp8 else (0, 1))]
                at = self.partial_at(row, 4 * first + run * (lane & 3))
                memory.store(shared(warp * self.warp_bytes) + at, *own, when=row < heads)

    def partial_at(self, row: Int32, channel: Int32) -> Int32:
        return (row * self.width + (channel ^ (row & 7) << 3)) * 4

    @cute.jit
    def combine_warps(
        self, parameters: Decode, first_row: Int32, split: Int32, item: Int32
    ) -> None:
        p, partials = parameters.call, parameters.partials
        row, channel = item // (self.width // 4), item % (self.width // 4) * 4
        own, own_lse = shared(self.partial_at(row, channel)), shared(self.lses_at) + row * 4
        lse, values = combine.normalised(
            [memory.load(own_lse + w * DECODE_HEADS * 4, "f") for w in range(DECODE_WARPS)],
            [memory.load_vector(own + w * self.warp_bytes, "ffff") for w in range(DECODE_WARPS)],
        )
        flat = Int64(first_row + row)
        if partials.splits == 1:
            combine.store(p.out + flat * (2 * self.width), p.lse + flat * 4, channel, lse, values)
        else:
            part = flat * Int64(partials.splits) + Int64(split)
            memory.store(partials.out + part * (4 * self.width) + Int64(channel * 4), *values)
            memory.store(partials.lse + part * 4, lse, when=channel == 0)


def _entry(p: Attend, own_list: Int64, slot: Int32) -> Int32:
    """Does not wait for the list's length."""
    return lists.read_entry(p.lists, own_list, slot, p.lists.entries << p.lists.block_shift)


def _find(p: Attend, view: View, entry: Int32, slot: Int32) -> list[Int32]:
    """A slot's page and position."""
    position = lists.position_of(p.lists, entry, slot, view.end)
    position = ptx.choose(slot < view.slots, position, -1)
    return [lists.page_of(p.lists, view.request, position), position]


def _matrices(rows: Int32, at: int) -> Int32:
    """For `load_matrices` of 32 bytes of each key."""
    lane = ptx.lane()
    chunk = at % ROW_BYTES // 16 + (lane >> 4)
    return rows + memory.swizzled(lane & 15, chunk) + at // ROW_BYTES * LINE_BYTES


def _masked(scores: list[Float32], present: Int32) -> list[Float32]:
    own = present >> 2 * (ptx.lane() & 3)
    bits = [1 << index // 4 * 8 + index % 2 for index in range(len(scores))]
    return [ptx.choose(own & b != 0, s, -ptx.INF) for b, s in zip(bits, scores, strict=True)]

"""The delta rule over one segment of one head, 16 tokens at a time.

Nothing but the inputs and the output touches global memory. Eight producer warps each take every
eighth chunk: they load it, prepare it (`products.py`, then `intra_chunk.py`), and later store its
output. Two consumer warpgroups hold the state in registers and take the chunks in order
(`recurrence.py`).

Scalar instructions are the limit, not the tensor cores. A chunk takes a producer about 3,000, or
2,500 with a bounded gate, and each of the eight consumer warps 225.
"""

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsa_kernels.kda.sm90 import gates, intra_chunk, products, recurrence, stage
from dsa_kernels.kda.sm90.parameters import CHUNK, WIDTH, Prefill
from dsa_kernels.kda.sm90.tile_scheduler import Segment, find_segment
from dsa_kernels.sm90 import memory, pipeline, ptx, sync

PRODUCERS = CONSUMERS = 8  # warps
STAGES = 12
_SCRATCH = STAGES * stage.BYTES
_BIASES = _SCRATCH + PRODUCERS * intra_chunk.SCRATCH_BYTES
_FULL = _BIASES + 4 * WIDTH
_EMPTY = _FULL + 8 * STAGES


class Kernel:
    threads = 32 * (PRODUCERS + CONSUMERS)
    shared_bytes = _EMPTY + 8 * STAGES

    def __init__(self, bounded: bool, fp32_gate: bool) -> None:
        """A `bounded` gate passes through the sigmoid, and its decays can be inverted."""
        self.bounded, self.fp32_gate = bounded, fp32_gate
        self.products = products.ByInversion if bounded else products.ByLevels

    @cute.kernel
    def run(self, p: Prefill) -> None:
        # The shuffle keeps the assembler from reading the base afresh for every chunk.
        shared, warp = ptx.shuffle(memory.shared(), 0), ptx.warp()
        sync.initialise_each(shared + _FULL, STAGES, arrivals=32)
        sync.initialise_each(shared + _EMPTY, STAGES, arrivals=CONSUMERS)
        sync.griddepcontrol_wait()
        segment = find_segment(p)
        if cutlass.const_expr(self.bounded):
            gates.store_biases(p, segment.head, shared + _BIASES)
        sync.block()
        if segment.tokens >= 0:
            if warp < PRODUCERS:
                sync.set_registers(112, grow=False)
                self.produce(p, segment, shared, warp)
            else:
                sync.set_registers(144, grow=True)
                self.consume(segment, shared, warp - PRODUCERS)

    @cute.jit
    def consume(self, segment: Segment, shared: Int32, warp: Int32) -> None:
        state, place = recurrence.load_state(segment, warp), pipeline.start()
        for _ in cutlass.range(0, segment.tokens, CHUNK, unroll=1):
            sync.wait(shared + _FULL + 8 * place.stage, place.parity)
            state = recurrence.advance(shared + place.stage * stage.BYTES, warp, state)
            sync.arrive_as_warp(shared + _EMPTY + 8 * place.stage)
            place = pipeline.advance(place, STAGES)
        recurrence.store_state(segment, warp, state)

    @cute.jit
    def produce(self, p: Prefill, segment: Segment, shared: Int32, warp: Int32) -> None:
        heads = [stage.head_address(rows, segment.head) for rows in (p.q, p.k, p.v, p.gate, p.beta)]
        rate = gates.rate_of(p, segment.head)
        chunks = (segment.tokens + CHUNK - 1) // CHUNK
        for chunk in cutlass.range(warp, chunks + STAGES, PRODUCERS, unroll=1):
            lap = chunk // STAGES
            index = chunk - lap * STAGES
            at = shared + index * stage.BYTES
            token, count = segment.first + chunk * CHUNK, segment.tokens - chunk * CHUNK
            if lap > 0:
                sync.wait(shared + _EMPTY + 8 * index, ~lap & 1)
                self.store_output(p, segment, at, token - STAGES * CHUNK, count + STAGES * CHUNK)
            if count > 0:
                activation = gates.Activation(
                    rate, shared + _BIASES, gates.limits_of(p, count, self.bounded)
                )
                scratch = shared + _SCRATCH + warp * intra_chunk.SCRATCH_BYTES
                self.prepare(p, segment, heads, activation, at, scratch, token, count)
                sync.arrive(shared + _FULL + 8 * index)

    def store_output(
        self, p: Prefill, segment: Segment, at: Int32, token: Int32, count: Int32
    ) -> None:
        first = p.out + (Int64(token) * Int64(p.heads) + Int64(segment.head)) * (2 * WIDTH)
        count = ptx.choose(p.out != 0, count, 0)
        stage.store(at + stage.VALUES, first, Int64(p.heads * (2 * WIDTH)), count)
        sync.warp()

    @cute.jit
    def prepare(
        self,
        p: Prefill,
        segment: Segment,
        heads: list[Int64],
        activation: gates.Activation,
        at: Int32,
        scratch: Int32,
        token: Int32,
        count: Int32,
    ) -> None:
        betas = self.load(p, heads, at, token, count)
        sums = [Float32(0)] * self.products.SUMS
        decays = self.decays(p, activation, at, Int32(0))
        for step in cutlass.range(stage.STEPS, unroll=1):
            # A step ahead, so that the special-function unit works beside the others.
            following = self.decays(p, activation, at, (step + 1) & (stage.STEPS - 1))
            sums = self.products(sums).add_step(at, step, decays)
            decays = following
        sync.warp()
        values = heads[2] + Int64(token) * p.v.token_stride
        stage.load(
            at + stage.VALUES, values, p.v.token_stride, ptx.choose(segment.is_transition, 0, count)
        )
        memory.commit_copies()
        intra_chunk.finish(
            p, at, scratch, self.products(sums), [gates.beta_of(p, word) for word in betas]
        )
        memory.wait_for_copies()
        sync.fence_proxy_async()

    def load(
        self, p: Prefill, heads: list[Int64], at: Int32, token: Int32, count: Int32
    ) -> list[Int32]:
        """All but the values, whose place an FP32 gate needs first. Returns the raw betas."""
        strides = [rows.token_stride for rows in (p.q, p.k, p.v, p.gate, p.beta)]
        q, k, v, gate, beta = (
            (head + Int64(token) * stride, stride)
            for head, stride in zip(heads, strides, strict=True)
        )
        if self.fp32_gate:
            stage.load_wide_gates(at, *gate, count)
        else:
            stage.load(at + stage.GATES, *gate, count)
        stage.load(at + stage.KEYS, *k, count)
        stage.load(at + stage.QUERIES, *q, count)
        memory.commit_copies()
        betas = gates.load_betas(p, beta[0], count)
        stage.prefetch(*v, count, 2 * WIDTH)
        ahead = PRODUCERS * CHUNK
        for (first, stride), size in (q, 2), (k, 2), (gate, 4 if self.fp32_gate else 2):
            stage.prefetch(first + stride * ahead, stride, count - ahead, size * WIDTH)
        memory.wait_for_copies()
        sync.warp()
        return betas

    def decays(
        self, p: Prefill, activation: gates.Activation, at: Int32, step: Int32
    ) -> list[Float32]:
        return gates.decays(p, activation, gates.read(at, step, self.fp32_gate), step, self.bounded)

"""A warpgroup's 64 columns of the state, carried from chunk to chunk.

The state is transposed, so that it is both an FP32 accumulator and, rounded, the register operand
of the next product. Every other accumulator is likewise [value channel, token].
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from dsa_kernels.kda.sm90 import stage
from dsa_kernels.kda.sm90.parameters import WIDTH
from dsa_kernels.kda.sm90.tile_scheduler import Segment
from dsa_kernels.sm90 import memory, ptx, wgmma

# Steps of the state that decay during the first products, and the rest during the second. They must
# be written before the first and after the second, or the assembler waits for the products.
_EARLY = stage.STEPS // 2
# Of each entry of a thread's state from its first, along the keys and the values.
_OFFSETS = [(8 * j + e, 8 * half) for j in range(WIDTH // 8) for half in (0, 1) for e in (0, 1)]


def _first_entry(warp: Int32) -> tuple[Int32, Int32]:
    return 2 * (ptx.lane() & 3), 16 * warp + (ptx.lane() >> 2)


def load_state(segment: Segment, warp: Int32) -> list[Float32]:
    key, value = _first_entry(warp)
    first, given = segment.source + Int64((key * WIDTH + value) * 4), segment.source != 0
    one_at = ptx.choose(segment.is_transition, value - key, WIDTH)
    return [
        memory.load(
            first + (row * WIDTH + column) * 4,
            "f",
            when=given,
            otherwise=ptx.choose(one_at == row - column, 1.0, 0.0),
        )
        for row, column in _OFFSETS
    ]


def store_state(segment: Segment, warp: Int32, state: Sequence[Float32]) -> None:
    key, value = _first_entry(warp)
    first = segment.target + Int64((key * WIDTH + value) * 4)
    for (row, column), entry in zip(_OFFSETS, state, strict=True):
        memory.store(first + (row * WIDTH + column) * 4, entry, when=segment.target != 0)


def advance(at: Int32, warp: Int32, state: list[Float32]) -> list[Float32]:
    """Take in the chunk of a stage, and leave its output there."""
    rounded, state = _rounded(state), _decayed(at, state, range(_EARLY))
    products = _start_reading(at, rounded)
    lane = ptx.lane()
    row = (lane & 7) + (lane >> 4) * 8
    own_values = stage.step_address(at + stage.VALUES, row, warp, lane >> 3 & 1)
    words = memory.load_matrices(own_values, transpose=True)
    values = ptx.unpack_bf16(*words)
    values = [v * s for v, s in zip(values, _scales(at, stage.VALUE_SCALES), strict=True)]
    key_scales, out_scales = (
        _scales(at, offset) for offset in (stage.KEY_SCALES, stage.OUT_SCALES)
    )

    products = wgmma.wait(products)
    errors = [ptx.fma(-s, x, v) for s, x, v in zip(key_scales, products[:8], values, strict=True)]
    errors, rounded = wgmma.pin(errors), _rounded(errors)
    wgmma.begin()
    updates = wgmma.multiply(errors, rounded, wgmma.narrow_descriptor(at + stage.INVERSE))
    wgmma.commit()
    state = _decayed(at, state, range(_EARLY, stage.STEPS))
    out = wgmma.pin([x * s for x, s in zip(products[8:], out_scales, strict=True)])

    rounded, state = _rounded(wgmma.wait(updates)), wgmma.pin(state)
    wgmma.begin()
    out = wgmma.multiply(out, rounded, wgmma.narrow_descriptor(at + stage.SCORES))
    wgmma.commit()
    state = wgmma.multiply(state, rounded, wgmma.descriptor(at, stage.GATES), transpose_b=True)
    wgmma.commit()
    memory.store_matrices(own_values, _rounded(wgmma.wait(out, 1)), transpose=True)
    return wgmma.wait(state)


def _start_reading(at: Int32, rounded: Sequence[Int32]) -> list[Float32]:
    """What the state holds for the chunk's keys, and then for its queries."""
    keys = (wgmma.descriptor(at, wgmma.step_offset(step)) for step in range(stage.STEPS))
    return wgmma.start(32, ((rounded[4 * step :][:4], b) for step, b in enumerate(keys)))


def _decayed(at: Int32, state: Sequence[Float32], steps: range) -> list[Float32]:
    decayed = list(state)
    for step in steps:
        decays = memory.load_vector(at + stage.DECAYS + stage.channel_offset(Int32(step)), "ffff")
        for i in range(8):
            decayed[8 * step + i] *= decays[i // 4 * 2 + i % 2]
    return wgmma.pin(decayed)


def _scales(at: Int32, offset: int) -> list[Float32]:
    """One for each entry of an accumulator."""
    scales = memory.load_vector(at + offset + stage.scales_offset(), "ffff")
    return [scales[i % 2 * 2 + i // 4] for i in range(8)]


def _rounded(values: Sequence[Float32]) -> list[Int32]:
    return wgmma.pin(ptx.pack_pairs(values))

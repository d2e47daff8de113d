"""From raw gates to decays, and from raw step sizes to beta."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from dsa_kernels.kda.call import LEAST_LINEAR_GATE
from dsa_kernels.kda.sm90 import stage
from dsa_kernels.kda.sm90.parameters import WIDTH, Prefill
from dsa_kernels.sm90 import memory, ptx


class Activation(NamedTuple):
    """What a thread needs for its two tokens of a chunk."""

    rate: Float32
    biases: Int32  # times the rate, in shared memory
    limits: list[Float32]  # for each token: the gate's bound, or the least linear gate


def rate_of(p: Prefill, head: Int32) -> Float32:
    """The factor that makes a gate the base-2 exponent in its sigmoid."""
    a_log = memory.load(p.a_log + Int64(head * 4), "f", when=p.a_log != 0)
    return ptx.exp2(a_log * ptx.LOG2_E) * -ptx.LOG2_E


def store_biases(p: Prefill, head: Int32, biases: Int32) -> None:
    thread = ptx.thread()
    channel = (thread & ~15) + (thread >> 2 & 3) * 2 + (thread & 2) * 4 + (thread & 1)
    source = p.dt_bias + Int64((head * WIDTH + channel) * 4)
    bias = memory.load(source, "f", when=(p.dt_bias != 0) & (thread < WIDTH))
    memory.store(biases + thread * 4, bias * rate_of(p, head), when=thread < WIDTH)


def limits_of(p: Prefill, count: Int32, bounded: bool) -> list[Float32]:
    """Past the last token, these turn a gate of zeros into no decay."""
    usual, padding = (p.bound_log2, 0.0) if bounded else (LEAST_LINEAR_GATE, 1.0)
    return [ptx.choose(2 * (ptx.lane() >> 2) + odd < count, usual, padding) for odd in (0, 1)]


def read(at: Int32, step: Int32, wide: bool) -> list[Float32]:
    """A fragment of raw gates: entry `4 * half + 2 * odd + e`, for channel `8 * half + 2t + e`."""
    if not wide:
        words = memory.load_matrices(stage.fragment_address(at + stage.GATES, step))
        return ptx.unpack_bf16(*words)
    lane, values = ptx.lane(), []
    for half in (0, 1):
        for odd in (0, 1):
            quad = stage.wide_gate_address(at, 2 * (lane >> 2) + odd, step, half, lane >> 1 & 1)
            values += memory.load_vector(quad + (lane & 1) * 8, "ff")
    return values


def decays(
    p: Prefill, activation: Activation, raw: list[Float32], step: Int32, bounded: bool
) -> list[Float32]:
    limits = [activation.limits[index >> 1 & 1] for index in range(8)]
    if not bounded:
        return [
            ptx.choose(p.linear_gate != 0, _at_least(gate, least), ptx.exp2(gate * ptx.LOG2_E))
            for gate, least in zip(raw, limits, strict=True)
        ]
    biases = memory.load_vector(activation.biases + stage.channel_offset(step), "ffff")
    exponents = [ptx.fma(g, activation.rate, biases[i // 4 * 2 + i % 2]) for i, g in enumerate(raw)]
    return [ptx.exp2(bound * _sigmoid(x)) for x, bound in zip(exponents, limits, strict=True)]


def load_betas(p: Prefill, first: Int64, count: Int32) -> list[Int32]:
    """The raw bits for a thread's two tokens. Nothing waits for them until `beta_of`."""
    words = []
    for odd in (0, 1):
        token = 2 * (ptx.lane() >> 2) + odd
        address, exists = first + Int64(token) * p.beta.token_stride, token < count
        word = memory.load(address, when=exists & (p.beta_is_fp32 != 0))
        narrow = exists & (p.beta_is_fp32 == 0)
        words += ptx.emit("ld.global.u16 $0, [$1];", "r", "l", address, when=narrow, initial=[word])
    return words


def beta_of(p: Prefill, word: Int32) -> Float32:
    raw = ptx.from_bits(ptx.choose(p.beta_is_fp32 != 0, word, word << 16))
    return ptx.choose(p.beta_range > 0, p.beta_range * _sigmoid(raw * -ptx.LOG2_E), raw)


def _sigmoid(negated_log2: Float32) -> Float32:
    """Not by `tanh`, whose absolute error would swamp a weak decay."""
    return ptx.reciprocal(ptx.exp2(negated_log2) + 1.0)


def _at_least(value: Float32, least: Float32) -> Float32:
    return ptx.emit("max.NaN.f32 $0, $1, $2;", "f", "ff", value, least, pure=True)[0]

"""Single PTX instructions for arithmetic and warp exchange, and the means to emit others."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm

INF = float("inf")
NAN = float("nan")
NO_MAXIMUM = -1e30  # finite, so that masked scores give exp(-inf) and never inf - inf
LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
QUAD, WARP = (1, 2), (1, 2, 4, 8, 16)  # for `across_lanes`; a quad shares an accumulator's row

_TYPES = {"r": Int32, "l": Int64, "f": Float32, "b": Boolean}


def emit(
    text: str,
    outputs: str = "",
    inputs: str = "",
    *values: Any,
    initial: Sequence[Any] = (),
    when: Any = None,
    pure: bool = False,
) -> list[Any]:
    """Emit `text`, whose operands $0, $1, ... are the outputs and then the inputs.

    `outputs` and `inputs` have a letter for each operand: r, l, f or b for 32 bits, 64 bits, a
    float or a predicate. Outputs start as `initial`, and keep that value unless `when` holds.
    """
    kinds = list(inputs)
    operands = [_TYPES[kind](value) for kind, value in zip(inputs, values, strict=True)]
    if when is not None:
        text = f"@${len(outputs) + len(operands)} {text}"
        kinds.append("b")
        operands.append(Boolean(when))
    for position, value in enumerate(initial):
        kinds.append(str(position))
        operands.append(_TYPES[outputs[position]](value))
    types = [_TYPES[kind].mlir_type for kind in outputs]
    result_type = types[0] if len(types) == 1 else None
    if len(types) > 1:
        result_type = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, types))})>")
    result = llvm.inline_asm(
        result_type,
        [operand.ir_value() for operand in operands],
        text,
        ",".join([f"={kind}" for kind in outputs] + kinds),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [_TYPES[outputs](result)]
    return [_TYPES[k](llvm.extractvalue(types[i], result, [i])) for i, k in enumerate(outputs)]


def operand_list(first: int, count: int) -> str:
    """Operands in braces, as vector instructions take them."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _apply(instruction: str, output: str, inputs: str, *values: Any) -> Any:
    operands = ", ".join(f"${i}" for i in range(len(inputs) + 1))
    return emit(f"{instruction} {operands};", output, inputs, *values, pure=True)[0]


def kind_of(*values: Any) -> str:
    """The letter of the type that holds all of `values`."""
    if any(isinstance(value, float | Float32) for value in values):
        return "f"
    return "l" if any(isinstance(value, Int64) for value in values) else "r"


def choose(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """A selection without a branch."""
    cast = _TYPES[kind_of(if_true, if_false)]
    operands = Boolean(condition), cast(if_true), cast(if_false)
    return cast(arith.select(*(operand.ir_value() for operand in operands)))


def choose_each(condition: Boolean, if_true: Sequence[Any], if_false: Sequence[Any]) -> list[Any]:
    return [choose(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]


def imin(a: Int32, b: Int32) -> Int32:
    return Int32(arith.minsi(Int32(a).ir_value(), Int32(b).ir_value()))


def imax(a: Int32, b: Int32) -> Int32:
    return Int32(arith.maxsi(Int32(a).ir_value(), Int32(b).ir_value()))


def clamp(value: Int32, limit: Int32) -> Int32:
    """Into [0, limit]."""
    return imax(imin(value, limit), 0)


def add_if(condition: Boolean, value: Int32, step: int) -> Int32:
    """One predicated instruction, where the compiler would use two."""
    return emit(f"add.s32 $0, $0, {step};", "r", when=condition, initial=[value], pure=True)[0]


def pinned(value: Any) -> Any:
    """Keep the compiler from moving arithmetic on `value` above this point."""
    return emit("", kind_of(value), initial=[value])[0]


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return _apply("fma.rn.f32", "f", "fff", a, b, c)


def multiply(a: Float32, b: Float32) -> Float32:
    """A product that is never fused into a later sum, so its bits do not depend on context."""
    return _apply("mul.rn.f32", "f", "ff", a, b)


def fmax(a: Float32, b: Float32) -> Float32:
    """Ignores NaN, like `fmin`."""
    return _apply("max.f32", "f", "ff", a, b)


def fmin(a: Float32, b: Float32) -> Float32:
    return _apply("min.f32", "f", "ff", a, b)


def fabs(value: Float32) -> Float32:
    return _apply("abs.f32", "f", "f", value)


def largest(values: Sequence[Float32]) -> Float32:
    if len(values) == 1:
        return values[0]
    return fmax(largest(values[: len(values) // 2]), largest(values[len(values) // 2 :]))


def relu(value: Float32) -> Float32:
    """Keeps NaN."""
    return _apply("max.NaN.f32", "f", "ff", value, 0.0)


def exp2(value: Float32) -> Float32:
    return _apply("ex2.approx.ftz.f32", "f", "f", value)


def log2(value: Float32) -> Float32:
    return _apply("lg2.approx.ftz.f32", "f", "f", value)


def reciprocal(value: Float32) -> Float32:
    return _apply("rcp.approx.ftz.f32", "f", "f", value)


def rsqrt(value: Float32) -> Float32:
    return _apply("rsqrt.approx.ftz.f32", "f", "f", value)


def bits(value: Float32) -> Int32:
    return Int32(llvm.bitcast(Int32.mlir_type, Float32(value).ir_value()))


def from_bits(word: Int32) -> Float32:
    return Float32(llvm.bitcast(Float32.mlir_type, Int32(word).ir_value()))


def ordered(word: Int32) -> Int32:
    """Maps a float's bits to an integer of the same order, and back."""
    return word ^ (word >> 31 & 0x7FFFFFFF)


def pack_bf16(low: Float32, high: Float32) -> Int32:
    return _apply("cvt.rn.bf16x2.f32", "r", "ff", high, low)


def pack_pairs(values: Sequence[Float32]) -> list[Int32]:
    """Of an accumulator, every four words are one step of a product's operand."""
    return [pack_bf16(*values[i : i + 2]) for i in range(0, len(values), 2)]


def unpack_bf16(*pairs: Int32) -> list[Float32]:
    return [from_bits(word) for pair in pairs for word in (pair << 16, pair & -0x10000)]


def add_products(total: Float32, a: Sequence[Int32], b: Sequence[Int32]) -> Float32:
    """`total` plus the dot product of two lists of BF16 pairs."""
    for x, y in zip(unpack_bf16(*a), unpack_bf16(*b), strict=True):
        total = fma(x, y, total)
    return total


def multiply_bf16x2(a: Int32, b: Int32) -> Int32:
    return _apply("mul.rn.bf16x2", "r", "rr", a, b)


def permute_bytes(word: Int32, selector: int) -> Int32:
    """Nibble i of `selector` names the source of byte i; adding 8 spreads that byte's sign."""
    return _apply("prmt.b32", "r", "rrr", word, 0, selector)


def count_bits(word: Int32) -> Int32:
    return _apply("popc.b32", "r", "r", word)


def lowest_bit(word: Int32) -> Int32:
    return count_bits(~word & (word - 1))


def shuffle(value: Any, lane: Int32, mode: str = "idx") -> Any:
    kind, clamp = kind_of(value), 0 if mode == "up" else 31
    return emit(f"shfl.sync.{mode}.b32 $0, $1, $2, {clamp}, -1;", kind, kind + "r", value, lane)[0]


def exchange(value: Any, distance: int) -> Any:
    """The value of lane `lane ^ distance`."""
    return shuffle(value, distance, "bfly")


def across_lanes(
    combine: Callable[[Float32, Float32], Float32], value: Float32, distances: Sequence[int]
) -> Float32:
    """Combine the values of lanes whose numbers differ by these bits. All get the result."""
    for distance in distances:
        value = combine(value, exchange(value, distance))
    return value


def halved_sums(values: Sequence[Float32], distance: int) -> list[Float32]:
    """Add to those of lane `lane ^ distance`. Each of the two ends up with half of the sums."""
    upper, pairs = thread() & distance != 0, zip(values, values[len(values) // 2 :], strict=False)
    return [choose(upper, b, a) + exchange(choose(upper, a, b), distance) for a, b in pairs]


def shuffle_address(address: Int64, lane: Int32) -> Int64:
    halves = emit("mov.b64 {$0, $1}, $2;", "rr", "l", address, pure=True)
    return emit("mov.b64 $0, {$1, $2};", "l", "rr", *(shuffle(h, lane) for h in halves))[0]


def ballot(condition: Boolean) -> Int32:
    return emit("vote.sync.ballot.b32 $0, $1, -1;", "r", "b", condition)[0]


def warp_reduce(operation: str, value: Int32) -> Int32:
    """`operation` is add, min or max."""
    return emit(f"redux.sync.{operation}.s32 $0, $1, -1;", "r", "r", value)[0]


def warp_running_sum(value: Int32) -> Int32:
    """The sum over this lane and the lanes below it."""
    for distance in WARP:
        value += choose(lane() >= distance, shuffle(value, distance, mode="up"), 0)
    return value


def block_index(axis: int = 0) -> Int32:
    return Int32(cute.arch.block_idx()[axis])


def grid_size(axis: int = 0) -> Int32:
    return Int32(cute.arch.grid_dim()[axis])


def thread() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def lane() -> Int32:
    return thread() & 31


def warp() -> Int32:
    """Goes through a shuffle so that the assembler knows it to be uniform."""
    return shuffle(thread() >> 5, 0)

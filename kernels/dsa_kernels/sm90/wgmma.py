"""Warpgroup matrix products on swizzled blocks of shared memory.

Accumulators are lists of floats. Of a 64 x N product, a thread holds row `16 * warp + lane // 4`
and the row 8 below it: entry `4 * j + 2 * half + e` is column `8 * j + 2 * (lane % 4) + e`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from dsa_kernels.sm90.memory import BLOCK_BYTES, ROW_BYTES, load_matrices, store_matrices, swizzled
from dsa_kernels.sm90.ptx import emit, kind_of, lane, operand_list

STEP_BYTES = 32  # the depth of one instruction
_SWIZZLE_128 = 1 << 30

Accumulator = Sequence[Float32] | int  # or the number of columns of a new one
Step = tuple[Int64 | Sequence[Int32], Int64]  # the operands of one instruction


def descriptor(address: Int32, offset: int = 0) -> Int64:
    """Names an operand at `address + offset`. Rows go on in the next block when transposed.

    In a cluster, an address also holds the block's rank, which would spoil that stride. So an
    operand that spans blocks there needs `address & 0x3FFFF`, and the emulator does not notice.
    """
    low = (address >> 4) + (BLOCK_BYTES >> 4 << 16)
    high = (8 * ROW_BYTES >> 4) | _SWIZZLE_128
    # A 64-bit sum takes one instruction a step; a new pair of words takes two or three.
    return emit("mov.b64 $0, {$1, $2};", "l", "rr", low, high, pure=True)[0] + (offset >> 4)


def narrow_descriptor(address: Int32) -> Int64:
    """Names 64 unswizzled rows of one step: every row's first 16 bytes, then their second."""
    low = (address >> 4) + (64 << 16)
    return emit("mov.b64 $0, {$1, $2};", "l", "rr", low, 8, pure=True)[0]


def multiply(
    total: Accumulator,
    a: Int64 | Sequence[Int32],
    b: Int64,
    *,
    fp8: bool = False,
    transpose_a: bool = False,
    transpose_b: bool = False,
    keep: Boolean | None = None,
) -> list[Float32]:
    """Start `total + a @ b.T`.

    `a` is a descriptor or four registers. The result may be read only after `wait`. If
    `keep` is false at run time, the product replaces `total` in the very same registers.
    """
    count, initial = (total // 2, ()) if isinstance(total, int) else (len(total), total)
    if isinstance(a, Int64):
        kinds, values, a_text, flags = "ll", [a, b], f"${count}", f", {int(transpose_a)}"
    else:
        kinds, values, a_text, flags = "rrrrl", [*a, b], operand_list(count, 4), ""
    shape = f"m64n{2 * count}" + ("k32.f32.e4m3.e4m3" if fp8 else "k16.f32.bf16.bf16")
    flags = "" if fp8 else f"{flags}, {int(transpose_b)}"
    operands = f"{operand_list(0, count)}, {a_text}, ${count + len(kinds) - 1}"
    accumulate = str(int(bool(initial)))
    if keep is not None:
        accumulate, kinds, values = f"${count + len(kinds)}", kinds + "b", [*values, keep]
    text = f"wgmma.mma_async.sync.aligned.{shape} {operands}, {accumulate}, 1, 1{flags};"
    return emit(text, "f" * count, kinds, *values, initial=initial)


def step_offset(step: int) -> int:
    """Where a step lies in rows that span several blocks."""
    return step // 4 * BLOCK_BYTES + step % 4 * STEP_BYTES


def fragment_address(block: Int32, warp: Int32, step: int) -> Int32:
    """For `load_matrices` and `store_matrices` of one step of the warp's 16 rows."""
    row, chunk = 16 * (warp & 3) + (lane() & 15), 2 * (step % 4) + (lane() >> 4)
    return block + swizzled(row, chunk) + step // 4 * BLOCK_BYTES


def load_fragments(block: Int32, warp: Int32, steps: int) -> list[list[Int32]]:
    return [load_matrices(fragment_address(block, warp, step)) for step in range(steps)]


def store_fragments(block: Int32, warp: Int32, words: Sequence[Int32]) -> None:
    for step in range(len(words) // 4):
        store_matrices(fragment_address(block, warp, step), words[4 * step :][:4])


def chain(
    total: Accumulator, steps: Iterable[Step], keep: Boolean | None = None, **options: bool
) -> list[Float32]:
    """`multiply` for each step in turn. `keep` applies to the first."""
    for a, b in steps:
        total, keep = multiply(total, a, b, keep=keep, **options), None
    assert isinstance(total, list)
    return total


def start(total: Accumulator, steps: Iterable[Step], **options: Any) -> list[Float32]:
    """`chain`, as a group of its own."""
    begin()
    total = chain(total, steps, **options)
    commit()
    return total


def start_block_products(
    total: Accumulator, blocks: Iterable[tuple[Int32, Int32]], *, transpose_a: bool, **options: Any
) -> list[Float32]:
    """`start`, with the `block_steps` of each pair."""
    steps = (step for a, b in blocks for step in block_steps(a, b, transpose_a))
    return start(total, steps, transpose_a=transpose_a, transpose_b=True, **options)


def block_steps(a: Int32, b: Int32, transpose_a: bool = False) -> Iterator[Step]:
    """Of `a`, a 64 x 64 block, or its transpose, times the 64 rows of `b`, with `transpose_b`."""
    for step in range(4):
        left = descriptor(a, step * (16 * ROW_BYTES if transpose_a else STEP_BYTES))
        yield left, descriptor(b, step * 16 * ROW_BYTES)


def dot_products(rows: Int32, keys: Int32, blocks: int) -> list[Float32]:
    """Those of 64 rows with 64 keys, both `blocks` blocks wide. Waits for them."""
    offsets = map(step_offset, range(4 * blocks))
    return wait(start(64, ((descriptor(rows, at), descriptor(keys, at)) for at in offsets)))


def start_dot_products(fragments: Sequence[Sequence[Int32]], keys: Int32) -> list[Float32]:
    """As `dot_products`, for rows in registers. Does not wait."""
    return start(64, ((a, descriptor(keys, step_offset(i))) for i, a in enumerate(fragments)))


def row_of(total: Sequence[Float32], half: int) -> list[Float32]:
    """One of the two rows that a thread holds of an accumulator."""
    return [value for index, value in enumerate(total) if index >> 1 & 1 == half]


def rows_scaled(total: Sequence[Float32], factors: Sequence[Float32]) -> list[Float32]:
    return [value * factors[index >> 1 & 1] for index, value in enumerate(total)]


def begin() -> None:
    emit("wgmma.fence.sync.aligned;")


def commit() -> None:
    emit("wgmma.commit_group.sync.aligned;")


def pin(values: Sequence[Any]) -> list[Any]:
    """Keep the compiler from moving arithmetic on `values` across this point."""
    return emit("", kind_of(*values) * len(values), initial=values)


def wait_for_groups(pending: int) -> None:
    emit(f"wgmma.wait_group.sync.aligned {pending};")


def wait(total: Sequence[Float32], pending: int = 0) -> list[Float32]:
    """Wait until at most `pending` groups are in flight, and return the finished `total`."""
    wait_for_groups(pending)
    return pin(total)

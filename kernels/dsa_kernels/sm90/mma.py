"""A warp's synchronous matrix product, for work too small for a warpgroup."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsa_kernels.sm90.ptx import emit, operand_list


def multiply(total: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32]) -> list[Float32]:
    """`total + a @ b.T` for BF16 `a` of 16 x 16 and `b` of 8 x 16, laid out as in `wgmma.py`."""
    operands = ", ".join(operand_list(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};"
    return emit(text, "ffff", "rrrrrrffff", *a, *b, *total)

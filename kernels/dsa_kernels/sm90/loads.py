"""Wait for loads from shared memory before a bulk copy may overwrite their source.

A barrier does not wait for them. It only keeps later stores behind them in the same queue, and the
copy engine does not use that queue, where a load can sit behind atomics for microseconds. A proxy
fence would do, but it also waits for the thread's atomics.
"""

import functools
import operator

from cutlass import Boolean, Float32, Int32

from dsa_kernels.sm90 import ptx


def returned(words: list[Int32], after: Float32 | None = None) -> Boolean:
    """Always true, which the assembler cannot tell. Make it the condition of the barrier.

    Takes a word of each load. `after`, a product's result, keeps the wait from delaying it.
    """
    never_zero = ptx.grid_size() | (0 if after is None else ptx.bits(after))
    return functools.reduce(operator.or_, words, ptx.pinned(never_zero)) != 0

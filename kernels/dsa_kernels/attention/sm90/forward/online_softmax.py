"""The arithmetic that `attend.py` and `split_channels.py` must share to give the same bits.

A thread holds two rows of a tile's scores. Each row decides alone when to raise its maximum, so its
bits do not depend on the other heads.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

from cutlass import Float32, Int32

from dsa_kernels.sm90 import ptx, softmax, wgmma

RESCALE_MARGIN = 6.0  # a stale maximum is kept while probabilities stay below 2**6


def own_tops(scores: list[Float32], scale_log2: Float32) -> list[Float32]:
    return [ptx.multiply(ptx.largest(wgmma.row_of(scores, half)), scale_log2) for half in range(2)]


def raised(maximum: Float32, top: Float32) -> Float32:
    return ptx.choose(top > maximum + RESCALE_MARGIN, top, maximum)


def probabilities(
    scores: list[Float32],
    scale_log2: Float32,
    maxima: list[Float32],
    store: Callable[[int, list[Int32]], None],
) -> list[Float32]:
    """Hand each step's fragment of P to `store`. Returns this thread's share of each row's sum.

    Storing a step before the next is computed makes prefill with 64 heads or more 1% faster.
    """
    pairs = []
    for step in range(4):
        weights = softmax.exponentials(scores[8 * step :][:8], scale_log2, maxima)
        pairs += [low + high for low, high in zip(weights[::2], weights[1::2], strict=True)]
        store(step, ptx.pack_pairs(weights))
    return [reduce(add, pairs[half::2]) for half in range(2)]

"""The indexer's gradients in the sparse loss, from those of its scores.

A block takes one query and walks its list. It scatters the keys' gradient by atomic adds, 512 bytes
to a pair, which is what limits it.

A score's gradients sum to zero, so their products cancel. Each therefore enters the tensor cores as
two BF16 halves, which keep 16 bits.
"""

import triton
import triton.language as tl

from dsa_kernels.formats import INDEX_DIM
from dsa_kernels.loss.portable.support import locate
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads, load_rows, locate_heads

_KEYS = tl.constexpr(32)  # as the registers allow
_DEPTH = tl.constexpr(INDEX_DIM)


@kernel(unaligned="indices score_grad")
def dsa_sparse_backward(
    index_q: Heads,
    index_keys: tl.tensor,
    key_stride: tl.tensor,
    head_weights: tl.tensor,
    indices: tl.tensor,
    indices_stride: tl.int64,
    rows: tl.int32,
    columns: tl.int32,
    key_count: tl.int32,
    score_grad: tl.tensor,
    q_grad: tl.tensor,
    weights_grad: tl.tensor,
    keys_grad: tl.tensor,
    fixed_scales: tl.tensor | None,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
) -> None:
    """On a grid of (rows, splits), write each split's share of `q_grad` and `weights_grad`.

    `head_weights` is contiguous FP32. `keys_grad` is FP32, or with `fixed_scales` int64.
    """
    support = (indices, None, None, indices_stride, rows, columns, key_count)
    row, split = tl.program_id(0), tl.program_id(1)
    heads, channels = tl.arange(0, PADDED_HEADS), tl.arange(0, _DEPTH)[None, :]
    q = load_rows(locate_heads(index_q, row, heads), heads < HEADS, _DEPTH)
    weights = tl.load(head_weights + row.to(tl.int64) * HEADS + heads, heads < HEADS, 0.0)
    q_sum, weights_sum = tl.zeros(q.shape, tl.float32), tl.zeros(weights.shape, tl.float32)

    for first in range(split * _KEYS, columns, tl.num_programs(1) * _KEYS):
        tile = first + tl.arange(0, _KEYS)
        positions, exists = locate(support, row, tile, columns)
        keys = load_rows(index_keys + positions * key_stride, exists, _DEPTH)
        upstream = tl.load(score_grad + row.to(tl.int64) * columns + tile, exists, 0.0)[None, :]
        products = tl.where(exists[None, :], tl.dot(q, keys.T), 0.0)
        weights_sum += tl.sum(tl.maximum(products, 0.0, tl.PropagateNan.ALL) * upstream, 1)
        high, low = _product_grad(products, upstream, weights[:, None], exists[None, :])
        q_sum = tl.dot(high, keys, tl.dot(low, keys, q_sum))
        dk = tl.dot(high.T, q, tl.dot(low.T, q))
        if fixed_scales is not None:
            dk = (dk * tl.load(fixed_scales + positions, exists, 0.0)[:, None]).to(tl.int64)
        places = positions[:, None] * _DEPTH + channels
        tl.atomic_add(keys_grad + places, dk, exists[:, None], "relaxed")

    lines = (split.to(tl.int64) * rows + row) * HEADS + heads
    tl.store(q_grad + lines[:, None] * _DEPTH + channels, q_sum, heads[:, None] < HEADS)
    tl.store(weights_grad + lines, weights_sum, heads < HEADS)


@triton.jit
def _product_grad(
    products: tl.tensor, upstream: tl.tensor, weights: tl.tensor, seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two BF16 halves. A NaN from upstream passes on either side of the ReLU, if it is `seen`."""
    grad = tl.where(seen, upstream * tl.where(products <= 0, 0.0, weights), 0.0)
    high = grad.to(tl.bfloat16)
    return high, (grad - high.to(tl.float32)).to(tl.bfloat16)

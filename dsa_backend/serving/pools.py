"""Index keys that each stand for a pool of adjacent tokens.

A pool's key is the mean of its tokens' keys, each channel weighted by a softmax of their gates. It
is turned by the Hadamard matrix, as the queries are, and cached in FP8. A step may begin anywhere
in a pool, so each request keeps its latest keys and gates in a ring, at `position % size`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_kernels import formats
from dsa_kernels.portable import fp8
from dsa_kernels.portable.jit import kernel

_WIDTH = tl.constexpr(formats.INDEX_DIM)
_STAGES = tl.constexpr(formats.INDEX_DIM.bit_length() - 1)
_NORMALISER = tl.constexpr(formats.INDEX_DIM**-0.5)
_MIN_SCALE = tl.constexpr(formats.MIN_INDEX_SCALE)
_MOST_PROGRAMS = 1 << 15  # a long prompt beside many decodes would leave millions idle


def write_pools(
    keys: Tensor,
    gates: Tensor,
    biases: Tensor,
    query_starts: Tensor,
    context_lengths: Tensor,
    most_queries: int,
    pages: Tensor,
    block_table: Tensor,
    rings: Tensor,
    ring_table: Tensor,
) -> None:
    """Cache the pools that a step completes, and keep its last tokens for the next.

    Args:
        keys, gates: [T, 128], with dense rows.
        biases: FP32 [pool, 128], added to the gates by their place in the pool.
        query_starts, context_lengths: [R + 1] and [R]; a context includes the step's tokens.
        most_queries: of a request. It affects only the speed.
        pages, block_table: the FP8 index cache, whose positions count pools.
        rings: [blocks, 2, size, 128], keys and then gates. A step may go back by `size - pool`
            tokens, as after rejected drafts.
        ring_table: [R, 1]. Block 0 marks a padding request, for which nothing is written.
    """
    requests, pool = len(context_lengths), len(biases)
    spread = min(triton.cdiv(most_queries, pool), _MOST_PROGRAMS // max(requests, 1))
    with torch.cuda.device_of(keys):
        dsa_write_pools[requests, max(spread, 1)](
            keys, keys.stride(0), gates, gates.stride(0), biases,
            query_starts, context_lengths,
            pages, pages.stride(0), pages.shape[1],
            block_table, block_table.stride(0), block_table.shape[1],
            rings, rings.stride(0), rings.stride(1), rings.shape[2],
            ring_table, ring_table.stride(0),
            POOL=pool, num_warps=1,
        )  # fmt: skip


@kernel("keys gates biases query_starts context_lengths pages table rings ring_table")
def dsa_write_pools(
    keys: tl.tensor,
    key_stride: tl.int64,
    gates: tl.tensor,
    gate_stride: tl.int64,
    biases: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.int64,
    page_size: tl.int32,
    table: tl.tensor,
    table_stride: tl.int64,
    table_width: tl.int32,
    rings: tl.tensor,
    ring_stride: tl.int64,
    ring_gates: tl.int64,
    ring_size: tl.int32,
    ring_table: tl.tensor,
    ring_table_stride: tl.int64,
    POOL: tl.constexpr,
) -> None:
    """Only a request's first pool reads its ring, so the program that takes it also refills it."""
    request, channels = tl.program_id(0).to(tl.int64), tl.arange(0, _WIDTH)
    start, stop = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    end = tl.load(context_lengths + request)
    first = end - (stop - start)
    block = tl.load(ring_table + request * ring_table_stride).to(tl.int64)
    if (block <= 0) | (first < 0):
        return
    ring = rings + block * ring_stride + channels
    shift = (start - first).to(tl.int64)  # from a position to its row of the step

    places = tl.arange(0, POOL)[:, None]
    pool = first // POOL + tl.program_id(1)
    while pool < tl.minimum(end // POOL, table_width * page_size):
        positions = pool * POOL + places
        rows, kept = positions + shift, ring[None, :] + positions % ring_size * _WIDTH
        is_new = positions >= first
        members = _either(keys + rows * key_stride + channels[None, :], kept, is_new)
        logits = _either(gates + rows * gate_stride + channels[None, :], kept + ring_gates, is_new)
        logits += tl.load(biases + places * _WIDTH + channels[None, :])
        shares = tl.exp(logits - tl.max(logits, 0)[None, :])
        key = tl.sum(members * shares, 0) / tl.sum(shares, 0)
        # Both roundings are vLLM's, whose queries take the second too.
        key = _hadamard(key.to(keys.dtype.element_ty).to(tl.float32))
        key = key.to(keys.dtype.element_ty).to(tl.float32)

        scale = fp8.scale_for(tl.max(tl.abs(key), 0), _MIN_SCALE)
        page = tl.load(table + request * table_stride + pool // page_size).to(tl.int64)
        codes, slot = pages + page * page_stride, pool % page_size
        tl.store(codes + slot * _WIDTH + channels, fp8.encode_e4m3(key * tl.div_rn(1.0, scale)))
        tl.store((codes + page_size * _WIDTH).to(tl.pointer_type(tl.float32)) + slot, scale)
        pool += tl.num_programs(1)

    if tl.program_id(1) == 0:
        tl.debug_barrier()
        position = tl.maximum(first, end - ring_size)
        while position < end:
            row, target = position + shift, ring + position % ring_size * _WIDTH
            tl.store(target, tl.load(keys + row * key_stride + channels))
            tl.store(target + ring_gates, tl.load(gates + row * gate_stride + channels))
            position += 1


@triton.jit
def _either(new: tl.tensor, kept: tl.tensor, is_new: tl.tensor) -> tl.tensor:
    return tl.load(new, is_new, 0.0).to(tl.float32) + tl.load(kept, ~is_new, 0.0).to(tl.float32)


@triton.jit
def _hadamard(values: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, _WIDTH)
    for stage in tl.static_range(_STAGES):
        partners = tl.gather(values, channels ^ (1 << stage), 0)
        values = partners + tl.where((channels & (1 << stage)) == 0, values, -values)
    return values * _NORMALISER

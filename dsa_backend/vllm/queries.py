"""Rotates the attention and index queries of V3.2 and GLM, and quantises the index queries.

vLLM's kernel starts three blocks for every head of every token, and is limited by how fast a GPU
starts blocks. Here a block takes many heads, which leaves only the memory traffic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_backend.vllm import kernels
from dsa_backend.vllm.support import HOPPER
from dsa_kernels import formats
from dsa_kernels.portable import fp8

_ROPE_DIM = tl.constexpr(formats.ROPE_DIM)
_PAIRS = tl.constexpr(formats.ROPE_DIM // 2)
_INDEX_DIM = tl.constexpr(formats.INDEX_DIM)
_MIN_SCALE = tl.constexpr(formats.MIN_INDEX_SCALE)
_BLOCK_HEADS, _WARPS = 16, 2


def prepare_queries(
    positions: Tensor,
    q_rope: Tensor,
    angles: Tensor,
    rotated: Tensor,
    index_q: Tensor | None,
    index_angles: Tensor | None,
    weights: Tensor | None,
    softmax_scale: float,
    head_scale: float,
    index_interleaved: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Fill `rotated`, and return the E4M3 index queries and their FP32 weights, scales folded in.

    `rotated` may be `q_rope`. A row of angles holds a position's cosines, then its sines. A layer
    that shares another's selection has no index queries.
    """
    tokens, heads, _ = q_rope.shape
    codes = scaled_weights = None
    index_heads, index_strides = 0, [0, 0, 0]
    if index_q is not None and weights is not None:
        index_heads, index_strides = index_q.shape[1], [*index_q.stride()[:2], weights.stride(0)]
        codes = index_q.new_empty(index_q.shape, dtype=torch.uint8)
        scaled_weights = weights.new_empty(weights.shape, dtype=torch.float32)
    from_hopper = kernels.capability(q_rope.device) >= HOPPER
    starts_early = from_hopper and q_rope.is_cuda
    dsa_prepare_queries[tokens, triton.cdiv(max(heads, index_heads), _BLOCK_HEADS)](
        *(positions, q_rope, angles, rotated, *q_rope.stride()[:2], *rotated.stride()[:2]),
        *(index_q, index_angles, weights, codes, scaled_weights, *index_strides),
        *(softmax_scale, head_scale),
        HEADS=heads,
        INDEX_HEADS=index_heads,
        INDEX_INTERLEAVED=index_interleaved,
        BLOCK_HEADS=_BLOCK_HEADS,
        NATIVE=from_hopper,
        STARTS_EARLY=starts_early,
        launch_pdl=starts_early,
        num_warps=_WARPS,
    )
    return None if codes is None else codes.view(torch.float8_e4m3fn), scaled_weights


@triton.jit
def _rotated(
    rows: tl.tensor, exists: tl.tensor, angles: tl.tensor, INTERLEAVED: tl.constexpr
) -> tl.tensor:
    """The rotary channels that start at `rows`, in FP32."""
    pairs = tl.arange(0, _PAIRS)[None, :]
    cos = tl.load(angles + pairs).to(tl.float32)
    sin = tl.load(angles + _PAIRS + pairs).to(tl.float32)
    if INTERLEAVED:
        values = tl.load(rows + tl.arange(0, _ROPE_DIM)[None, :], exists).to(tl.float32)
        first, second = tl.split(tl.reshape(values, (rows.shape[0], _PAIRS, 2)))
    else:
        first = tl.load(rows + pairs, exists).to(tl.float32)
        second = tl.load(rows + _PAIRS + pairs, exists).to(tl.float32)
    turned = tl.join(first * cos - second * sin, second * cos + first * sin)
    if not INTERLEAVED:
        turned = tl.permute(turned, (0, 2, 1))
    return tl.reshape(turned, (rows.shape[0], _ROPE_DIM))


# A draft step's positions may start anywhere in their buffer, and must not cause a compilation.
@triton.jit(do_not_specialize=["positions"])
def dsa_prepare_queries(
    positions: tl.tensor,
    q_rope: tl.tensor,
    angles: tl.tensor,
    rotated: tl.tensor,
    q_token_stride: tl.int64,
    q_head_stride: tl.int64,
    rotated_token_stride: tl.int64,
    rotated_head_stride: tl.int64,
    index_q: tl.tensor,
    index_angles: tl.tensor,
    weights: tl.tensor,
    codes: tl.tensor,
    scaled_weights: tl.tensor,
    index_token_stride: tl.int64,
    index_head_stride: tl.int64,
    weights_stride: tl.int64,
    softmax_scale: float,
    head_scale: float,
    HEADS: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    INDEX_INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    NATIVE: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
) -> None:
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    token, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS
    heads = first_head + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, _ROPE_DIM)[None, :]
    angles_at = tl.load(positions + token).to(tl.int64) * _ROPE_DIM

    if first_head < HEADS:
        rows = q_rope + token * q_token_stride + heads * q_head_stride
        turned = _rotated(rows, heads < HEADS, angles + angles_at, True)
        rows = rotated + token * rotated_token_stride + heads * rotated_head_stride
        tl.store(rows + channels, turned, heads < HEADS)

    if INDEX_HEADS > 0:  # noqa: SIM102 (Triton must drop the body, whose pointers may be None)
        if first_head < INDEX_HEADS:
            exists, at = heads < INDEX_HEADS, token * INDEX_HEADS + heads
            rows = index_q + token * index_token_stride + heads * index_head_stride
            front = _rotated(rows, exists, index_angles + angles_at, INDEX_INTERLEAVED)
            back = tl.load(rows + _ROPE_DIM + channels, exists).to(tl.float32)
            largest = tl.max(tl.maximum(tl.abs(front), tl.abs(back)), axis=1, keep_dims=True)
            scales = fp8.scale_for(largest, _MIN_SCALE)
            inverses = tl.div_rn(1.0, scales)  # exact, since these are powers of two
            target = codes + at * _INDEX_DIM + channels
            tl.store(target, fp8.to_e4m3(front * inverses, NATIVE), exists)
            tl.store(target + _ROPE_DIM, fp8.to_e4m3(back * inverses, NATIVE), exists)
            weight = tl.load(weights + token * weights_stride + heads, exists).to(tl.float32)
            tl.store(scaled_weights + at, weight * scales * softmax_scale * head_scale, exists)

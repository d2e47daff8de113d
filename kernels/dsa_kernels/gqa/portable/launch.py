"""Describe a call to the portable kernels and launch them. The tiles rest on arithmetic alone."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.gqa.bound import kv_grad_scales
from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.gqa.portable import dq_dkv, forward
from dsa_kernels.portable import gpu, split_kv
from dsa_kernels.runtime import fixed_point, workspace
from dsa_kernels.runtime.layout import (
    CHUNK_BYTES,
    ceil_div,
    chunked,
    contiguous,
    dense_rows,
    dot_size,
    is_chunked,
    strides,
)
from dsa_kernels.verdict import Unsupported, Verdict

_TILE_VALUES = 4096  # of a tile of heads or of rows: 32 for each thread
_MOST_TILE = 64
_BLOCKS_PER_MULTIPROCESSOR = 4
_LEAST_SPLIT_TILES = 2


def can_implement(call: GqaCall) -> Verdict:
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"the queries are {call.q.dtype}, not BF16 or FP16")
    if call.block_table is not None and not (is_chunked(call.k) and is_chunked(call.v)):
        return Unsupported("the pages' rows are not dense and aligned to 16 bytes")
    return True


def attend(call: GqaCall, out: Tensor, lse: Tensor) -> None:
    card, width = gpu.describe(out.device), out.shape[2]
    rows = min(2 * _TILE_VALUES // width, _MOST_TILE)
    blocks, sizes = _tiling(call)
    splits = min(
        _BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // blocks,
        call.slots // (_LEAST_SPLIT_TILES * rows),
        workspace.BYTES // (4 * (out.numel() + lse.numel())),
        1 if call.batch_invariant else split_kv.MOST_SPLITS,
    )
    results = out, lse
    if splits > 1:
        scratch = workspace.borrow(out.device).view(torch.float32)
        results = scratch, scratch[splits * out.numel() :]
    table = None if call.block_table is None else dense_rows(call.block_table)
    paging = (None, 0, 0, 0) if table is None else (table, *table.shape, table.stride(0))
    with torch.cuda.device_of(out):
        forward.dsa_gqa_attend[blocks, max(splits, 1)](
            *_inputs(call), *paging, contiguous(call.requests),
            *_strided(call.k_scale, 1), *_strided(call.v_scale, 1), *results,
            **sizes, ROWS=rows, PAGE=call.k.shape[1], HAS_FP8=card.has_fp8, num_stages=3,
        )  # fmt: skip
        if splits > 1:
            split_kv.combine(*results, splits, out, lse)


def backward(
    call: GqaCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, and the unrounded ones of `k` and `v` as [N, KV heads, D]."""
    fixed_scales, (count, _, kv_heads, width) = None, call.k.shape
    if torch.are_deterministic_algorithms_enabled():
        fixed_scales = kv_grad_scales(call, lse, out_grad, lse_grad)
    sum_type = torch.float32 if fixed_scales is None else torch.int64
    q_grad, sums = torch.empty_like(out), out.new_zeros(2, count, kv_heads, width, dtype=sum_type)
    blocks, sizes = _tiling(call)
    with torch.cuda.device_of(out):
        dq_dkv.dsa_gqa_backward[(blocks,)](
            *_inputs(call), out, lse, out_grad.contiguous(), lse_grad.contiguous(),
            q_grad, *sums, fixed_scales, **sizes, ROWS=_TILE_VALUES // width, num_stages=2,
        )  # fmt: skip
    if fixed_scales is not None:
        sums = fixed_point.to_float(sums, fixed_scales)
    return q_grad, sums[0], sums[1]


def _tiling(call: GqaCall) -> tuple[int, dict[str, int]]:
    """The number of blocks, and the sizes that are compiled in."""
    (tokens, _, width), group = call.q.shape, call.group_size
    heads = min(dot_size(group), _TILE_VALUES // width, 16 if call.batch_invariant else 32)
    sizes = {"KV_HEADS": call.kv_heads, "GROUP": group, "WIDTH": width, "BLOCK": call.block}
    return tokens * call.kv_heads * ceil_div(group, heads), sizes | {"HEADS": heads}


def _inputs(call: GqaCall) -> tuple[Any, ...]:
    """The leading arguments of both kernels. Heads that share a list read it at a stride of 0."""
    indices = dense_rows(call.indices).expand(-1, call.kv_heads, -1)
    lengths = None if call.lengths is None else call.lengths.expand(-1, call.kv_heads)
    return (
        *_rows(call.q), *_rows(call.k), *_rows(call.v), len(call.k),
        *_strided(indices, 2), indices.shape[2], *_strided(lengths, 2),
        contiguous(call.ends), call.scale,
    )  # fmt: skip


def _rows(tensor: Tensor) -> tuple[Any, ...]:
    tensor = chunked(tensor)
    units = (stride // CHUNK_BYTES for stride in strides(tensor, tensor.ndim - 1))
    return tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor, *units


def _strided(tensor: Tensor | None, axes: int) -> tuple[Any, ...]:
    return tensor, *((0,) * axes if tensor is None else tensor.stride()[:axes])

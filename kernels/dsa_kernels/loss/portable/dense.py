"""Launches the dense loss's tiled kernels. Their matrices hold anything outside the ranges."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.loss.portable import dense_backward, dense_forward
from dsa_kernels.loss.portable.support import ROW_MULTIPLE, splits_for, total
from dsa_kernels.portable import gpu
from dsa_kernels.portable.rows import heads_of
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div, chunked, contiguous


def attention_lse(teacher: Teacher, support: Support) -> Tensor:
    q, k = teacher.q, teacher.kv
    rows, heads, width = q.shape
    lse = q.new_empty(rows, heads, dtype=torch.float32)
    queries = 128 if _has_wgmma(q) and width < 256 else 64
    with torch.cuda.device_of(q):
        dense_forward.dsa_dense_lse[(ceil_div(rows, queries) * heads,)](
            *(*_operands(q, k, support), teacher.scale, lse, heads, k.shape[1], width),
            QUERIES=queries,
            KEYS=64 if width < 256 else 32,
            num_stages=3,
        )
    return lse


def attention_scores(teacher: Teacher, support: Support, lse: Tensor) -> Tensor:
    return _scores(teacher.q, teacher.kv, support, teacher.scale, lse, is_teacher=True)


def indexer_scores(student: Student, support: Support) -> Tensor:
    weights = student.weights.float()
    return _scores(student.q, student.keys[:, None], support, 1.0, weights, is_teacher=False)


def indexer_backward(
    student: Student, support: Support, score_grad: Tensor, q_grad: Tensor, keys_grad: Tensor
) -> Tensor:
    """`score_grad` is laid out as the result of `indexer_scores`."""
    q, k = student.q.nan_to_num(), student.keys.nan_to_num()[:, None]
    rows, heads, width = q.shape
    operands, weights = _operands(q, k, support), student.weights.float().contiguous()
    held, passing = (128, 64) if _has_wgmma(q) else (64, 32)
    options = {"HEADS": heads, "WIDTH": width, "STAGES": 3, "num_warps": held // 16}

    with torch.cuda.device_of(q):
        blocks = ceil_div(rows, held) * heads
        splits = splits_for(q, blocks, support.keys // (16 * passing))
        q_shares, weights_shares = _floats(q, splits, *q.shape), _floats(q, splits, rows, heads)
        dense_backward.dsa_dense_dq[blocks, splits](
            *operands, weights, score_grad, q_shares, weights_shares,
            QUERIES=held, KEYS=passing, **options,
        )  # fmt: skip
        blocks = ceil_div(support.keys, held)
        splits = splits_for(q, blocks, rows // (2 * passing))
        keys_shares = _floats(q, splits, support.keys, width)
        dense_backward.dsa_dense_dk[blocks, splits](
            *operands, weights.nan_to_num(), score_grad, (0 * weights).sum(1), keys_shares,
            QUERIES=passing, KEYS=held, **options,
        )  # fmt: skip
    q_grad.copy_(total(q_shares))
    keys_grad += total(keys_shares)
    return total(weights_shares)


def _scores(
    q: Tensor, k: Tensor, support: Support, scale: float, per_head: Tensor, *, is_teacher: bool
) -> Tensor:
    rows, heads, width = q.shape
    out = _floats(q, rows, ceil_div(support.keys, ROW_MULTIPLE.value) * ROW_MULTIPLE.value)
    queries, keys = 64, (128 if _has_wgmma(q) else 64) // (1 if width < 256 else 2)
    with torch.cuda.device_of(q):
        dense_forward.dsa_dense_scores[(ceil_div(rows, queries) * ceil_div(support.keys, keys),)](
            *(*_operands(q, k, support), scale, per_head.contiguous(), out),
            *(is_teacher, heads, k.shape[1], width),
            QUERIES=queries,
            KEYS=keys,
            STAGES=3 if width < 256 else 2,
        )
    return out


def _operands(q: Tensor, k: Tensor, support: Support) -> tuple[Any, ...]:
    heads = heads_of(chunked(q)), heads_of(chunked(k))
    return *heads, contiguous(support.starts), contiguous(support.ends), len(q), support.keys


def _floats(like: Tensor, *shape: int) -> Tensor:
    return workspace.allocate(shape, torch.float32, like.device)


def _has_wgmma(q: Tensor) -> bool:
    """Other cards hold the operands in registers, which leaves room for smaller tiles."""
    return gpu.describe(q.device).capability == 90

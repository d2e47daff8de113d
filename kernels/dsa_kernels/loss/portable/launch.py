"""The steps of `reference.py` on the Triton kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.loss.portable import backward, dense, kl, recompute
from dsa_kernels.loss.portable.support import splits_for, total
from dsa_kernels.portable.rows import heads_of
from dsa_kernels.runtime import fixed_point
from dsa_kernels.runtime.layout import ceil_div, chunked, contiguous, dense_rows, dot_size
from dsa_kernels.verdict import Unsupported, Verdict

CHUNK_GROWTH = 8  # two matrices of 256 MiB
MAX_INDEX_HEADS = 64
MAX_COLUMNS = 1 << 30

_LANES = 128  # heads of one query, or of several, in a tile of `recompute`
_LEAST_SPLIT_COLUMNS = 512


def can_implement(student: Student, teacher: Teacher | None) -> Verdict:
    if not (verdict := student.can_implement(MAX_INDEX_HEADS, MAX_COLUMNS)):
        return verdict
    if teacher is None:
        return True
    if teacher.kv.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"attention's queries and rows are {teacher.kv.dtype}, not BF16 or FP16")
    heads = teacher.q.shape[1] // (teacher.kv.shape[1] if teacher.is_grouped else 1)
    if heads > _LANES:
        return Unsupported(f"{heads} attention heads share their keys; at most {_LANES} fit")
    return True


def attention_lse(teacher: Teacher, support: Support) -> Tensor:
    if support.indices is None and teacher.is_grouped:
        return dense.attention_lse(teacher, support)
    groups = (_recompute("lse", group, support, None) for _, group in teacher.kv_heads())
    return torch.cat([x[0] if len(x) == 1 else x.logsumexp(0) for x in groups], 1)


def attention_scores(teacher: Teacher, support: Support, lse: Tensor) -> Tensor:
    if support.indices is None and teacher.is_grouped:
        return dense.attention_scores(teacher, support, lse)
    # A launch for each KV head keeps that head's keys in the L2 cache.
    groups = (
        _recompute("attention", group, support, lse[:, heads].contiguous())
        for heads, group in teacher.kv_heads()
    )
    return functools.reduce(Tensor.add_, groups)


def indexer_scores(student: Student, support: Support) -> Tensor:
    if support.indices is None:
        return dense.indexer_scores(student, support)
    operands = Teacher(student.q, None, student.keys, 1.0)
    return _recompute("indexer", operands, support, student.weights.contiguous())


def kl_divergence(
    support: Support,
    attention: Tensor,
    predicted: Tensor,
    *,
    is_softmax: bool,
    loss: Tensor | None,
    differentiate: bool,
) -> Tensor | None:
    predicted, score_grad = predicted.contiguous(), None
    if differentiate:
        score_grad = torch.empty_like(predicted) if is_softmax else predicted
    with torch.cuda.device_of(attention):
        kl.dsa_kl_divergence[(len(attention),)](
            *(contiguous(support.starts), contiguous(support.ends), support.columns),
            *(attention, attention.shape[1], predicted, predicted.shape[1], loss, score_grad),
            IS_SOFTMAX=is_softmax,
        )
    return score_grad


def indexer_backward(
    student: Student, support: Support, score_grad: Tensor, q_grad: Tensor, keys_grad: Tensor
) -> Tensor:
    rows, heads = student.weights.shape
    if support.indices is None:
        return dense.indexer_backward(student, support, score_grad, q_grad, keys_grad)
    q, keys, score_grad = chunked(student.q), chunked(student.keys), score_grad.contiguous()
    weights, indices = student.weights.float().contiguous(), dense_rows(support.indices)
    indexer = heads_of(q), keys, keys.stride(0), weights
    splits = splits_for(q, rows, support.columns // _LEAST_SPLIT_COLUMNS)
    q_shares, weights_shares = (keys_grad.new_empty(splits, *x.shape) for x in (q, weights))

    sums, scales = keys_grad, None
    if torch.are_deterministic_algorithms_enabled():
        sums = torch.zeros_like(keys_grad, dtype=torch.int64)
        scales = student.keys_grad_scales(support, score_grad)
    with torch.cuda.device_of(q):
        backward.dsa_sparse_backward[rows, splits](
            *(*indexer, indices, indices.stride(0), rows, support.columns, support.keys),
            *(score_grad, q_shares, weights_shares, sums, scales),
            HEADS=heads,
            PADDED_HEADS=dot_size(heads),
        )
    if scales is not None:
        keys_grad += fixed_point.to_float(sums, scales)
    q_grad.copy_(total(q_shares))
    return total(weights_shares)


def _recompute(result: str, operands: Teacher, support: Support, per_head: Tensor | None) -> Tensor:
    q, keys = chunked(operands.q), chunked(operands.kv)
    tail = None if operands.q_rope is None else heads_of(chunked(operands.q_rope))
    rows, heads, _ = q.shape
    padded = dot_size(heads)
    queries = _LANES // padded if support.indices is None else 1
    groups = ceil_div(rows, queries)
    splits = splits_for(q, groups, support.columns // _LEAST_SPLIT_COLUMNS)
    shape = (splits, rows, heads) if result == "lse" else (rows, support.columns)
    out = q.new_full(shape, 0 if result == "attention" else -math.inf, dtype=torch.float32)
    with torch.cuda.device_of(q):
        recompute.dsa_recompute[groups, splits](
            recompute.Operands(heads_of(q), tail, keys, keys.stride(0)),
            *(*_arguments(support, rows), operands.scale, per_head, out),
            RESULT=result,
            WIDTH=keys.shape[1],
            HEADS=heads,
            PADDED_HEADS=padded,
            QUERIES=queries,
            num_warps=8 if queries * padded == _LANES else 4,
        )
    return out


def _arguments(support: Support, rows: int) -> tuple[Any, ...]:
    parts = (support.indices, support.starts, support.ends)
    indices, starts, ends = (None if part is None else dense_rows(part) for part in parts)
    stride = 0 if indices is None else indices.stride(0)
    return indices, starts, ends, stride, rows, support.columns, support.keys

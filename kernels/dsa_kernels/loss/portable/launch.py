"""The steps of `reference.py` on the Triton kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.loss.portable import backward, recompute
from dsa_kernels.portable import gpu
from dsa_kernels.runtime import fixed_point
from dsa_kernels.runtime.layout import ceil_div, chunked, dense_rows, dot_size
from dsa_kernels.verdict import Unsupported, Verdict

MAX_INDEX_HEADS = 64
MAX_COLUMNS = 1 << 30

_LANES = 128  # heads of one query, or of several, in a tile of `recompute`
_BLOCKS_PER_MULTIPROCESSOR = 8  # four waves, so that the last, partial one costs little
_LEAST_SPLIT_COLUMNS = 512


def can_implement(student: Student, teacher: Teacher | None) -> Verdict:
    if not (verdict := student.can_implement(MAX_INDEX_HEADS, MAX_COLUMNS)):
        return verdict
    if teacher is None:
        return True
    if teacher.is_grouped:
        return Unsupported("the teacher is grouped-query attention")
    if teacher.kv.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"attention's queries and rows are {teacher.kv.dtype}, not BF16 or FP16")
    if teacher.q.shape[1] > _LANES:
        return Unsupported(f"{teacher.q.shape[1]} attention heads; at most {_LANES} fit")
    return True


def attention_lse(teacher: Teacher, support: Support) -> Tensor:
    shares = _recompute("lse", teacher, support, None)
    return shares[0] if len(shares) == 1 else shares.logsumexp(0)


def attention_scores(teacher: Teacher, support: Support, lse: Tensor) -> Tensor:
    return _recompute("attention", teacher, support, lse.contiguous())


def indexer_scores(student: Student, support: Support) -> Tensor:
    operands = Teacher(student.q, None, student.keys, 1.0)
    return _recompute("indexer", operands, support, student.weights.contiguous())


def indexer_backward(
    student: Student, support: Support, score_grad: Tensor, q_grad: Tensor, keys_grad: Tensor
) -> Tensor:
    rows, heads = student.weights.shape
    if support.is_empty:
        q_grad.zero_()
        return keys_grad.new_zeros(rows, heads)
    q, keys, score_grad = chunked(student.q), chunked(student.keys), score_grad.contiguous()
    weights = student.weights.float().contiguous()
    indexer = backward.Indexer(q, q.stride(0), q.stride(1), keys, keys.stride(0), weights)
    splits = _splits(q, rows, support.columns // _LEAST_SPLIT_COLUMNS)
    q_parts, weights_grad = (keys_grad.new_empty(splits, *x.shape) for x in (q, weights))

    sums, scale = None if support.indices is None else keys_grad, None
    if sums is not None and torch.are_deterministic_algorithms_enabled():
        sums = torch.zeros_like(keys_grad, dtype=torch.int64)
        scale = fixed_point.scale_for(student.bound_on_keys_grad(score_grad))
    with torch.cuda.device_of(q):
        backward.dsa_query_gradients[rows, splits](
            *(indexer, *_arguments(support, rows), score_grad, q_parts, weights_grad, sums, scale),
            HEADS=heads,
            PADDED_HEADS=dot_size(heads),
        )
        if sums is None:
            keys_grad += _dense_keys_grad(indexer, support, score_grad)
        elif scale is not None:
            keys_grad += fixed_point.to_float(sums, scale)
    q_grad.copy_(_total(q_parts))
    return _total(weights_grad)


def _dense_keys_grad(indexer: backward.Indexer, support: Support, score_grad: Tensor) -> Tensor:
    # Queries meet zeros at the keys that they do not see, and 0 * NaN would spread. A NaN that
    # counts is in `score_grad` already.
    q = indexer.q.nan_to_num()
    indexer = indexer._replace(q=q, q_row_stride=q.stride(0), q_head_stride=q.stride(1))
    rows, heads, depth = q.shape
    tiles = ceil_div(support.keys, backward.HELD_KEYS.value)
    splits = _splits(q, tiles, rows // 16)
    shares = score_grad.new_empty(splits, support.keys, depth)
    _, starts, ends, *_ = _arguments(support, rows)
    backward.dsa_key_gradients[tiles, splits](
        indexer, starts, ends, rows, support.keys, score_grad, shares, heads, dot_size(heads)
    )
    return _total(shares)


def _recompute(result: str, operands: Teacher, support: Support, terms: Tensor | None) -> Tensor:
    q, keys = chunked(operands.q), chunked(operands.kv)
    tail = None if operands.q_rope is None else chunked(operands.q_rope)
    rows, heads, _ = q.shape
    padded = dot_size(heads)
    queries = _LANES // padded if support.indices is None else 1
    groups = ceil_div(rows, queries)
    splits = _splits(q, groups, support.columns // _LEAST_SPLIT_COLUMNS)
    shape = (splits, rows, heads) if result == "lse" else (rows, support.columns)
    out = q.new_full(shape, 0 if result == "attention" else -math.inf, dtype=torch.float32)
    if support.is_empty:
        return out
    tail_strides = (0, 0) if tail is None else (tail.stride(0), tail.stride(1))
    sources = (q, q.stride(0), q.stride(1), tail, *tail_strides, keys, keys.stride(0))
    with torch.cuda.device_of(q):
        recompute.dsa_recompute[groups, splits](
            recompute.Operands(*sources),
            *(*_arguments(support, rows), operands.scale, terms, out),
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


def _splits(q: Tensor, blocks: int, most: int) -> int:
    wanted = _BLOCKS_PER_MULTIPROCESSOR * gpu.describe(q.device).multiprocessors
    return max(1, min(wanted // blocks, most))


def _total(shares: Tensor) -> Tensor:
    return shares[0] if len(shares) == 1 else shares.sum(0)

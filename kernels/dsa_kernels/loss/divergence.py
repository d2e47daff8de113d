"""Composes an implementation's steps into the loss and its gradients, a chunk of queries at a time.

The sparse loss keeps the gradient of its [T, K] scores for the backward pass. The dense one would
have to keep [T, N] values, so it keeps attention's LSE and computes both distributions again.
"""

import math
from collections.abc import Iterator
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.runtime import checks

_FLOOR = 1e-10
_CPU_CHUNK_SCORES = 1 << 20
_GPU_CHUNK_SCORES = 1 << 23


def outputs(index_q: Tensor, heads: int, indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """Allocate the loss, and what the backward pass needs from the forward pass."""
    queries = index_q.shape[0]
    loss = index_q.new_empty(queries, dtype=checks.statistics_dtype(index_q))
    return loss, loss.new_empty((queries, heads if indices is None else indices.shape[1]))


def forward(
    steps: ModuleType,
    student: Student,
    teacher: Teacher,
    support: Support,
    lse: Tensor | None,
    softmax: Tensor | None,
    group: "dist.ProcessGroup | None",
) -> tuple[Tensor, Tensor]:
    loss, kept = outputs(student.q, teacher.q.shape[1], support.indices)
    for rows in _chunks(student, support):
        part = support[rows]
        row_lse = steps.attention_lse(teacher[rows], part) if lse is None else lse[rows]
        target = target_of(steps.attention_scores(teacher[rows], part, row_lse), group)
        if softmax is None:
            log_predicted = _log_softmax(steps.indexer_scores(student[rows], part))
        else:
            log_predicted = softmax[rows].clamp(min=torch.finfo(softmax.dtype).tiny).log_()
        terms = target.clamp(min=_FLOOR).log_().sub_(log_predicted).mul_(target)
        loss[rows] = terms.masked_fill_(target == 0, 0).sum(1)
        kept[rows] = row_lse if support.indices is None else _score_grad(log_predicted, target)
    return loss, kept


def backward(
    steps: ModuleType,
    student: Student,
    teacher: Teacher | None,
    support: Support,
    kept: Tensor,
    loss_grad: Tensor,
    group: "dist.ProcessGroup | None",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the student's three tensors. Only the dense loss has a `teacher`."""
    q_grad = student.q.new_empty(student.q.shape)
    weights_grad = student.weights.new_empty(student.weights.shape)
    keys_grad = kept.new_zeros(student.keys.shape)
    for rows in _chunks(student, support):
        part = support[rows]
        if teacher is None:
            score_grad = kept[rows]
        else:
            target = target_of(steps.attention_scores(teacher[rows], part, kept[rows]), group)
            log_predicted = _log_softmax(steps.indexer_scores(student[rows], part))
            score_grad = _score_grad(log_predicted, target)
        # Scaling the weights is the same as scaling the scores' gradient, and they are far fewer.
        upstream = loss_grad[rows, None]
        scaled = Student(student.q[rows], student.keys, student.weights[rows] * upstream)
        unscaled = steps.indexer_backward(scaled, part, score_grad, q_grad[rows], keys_grad)
        weights_grad[rows] = unscaled * upstream
    return q_grad, keys_grad.to(student.keys.dtype), weights_grad


def _chunks(student: Student, support: Support) -> Iterator[slice]:
    """Chunks depend only on shapes that all ranks share, so their collectives pair up."""
    queries, heads, width = student.q.shape
    budget = _CPU_CHUNK_SCORES if student.q.is_cpu else _GPU_CHUNK_SCORES
    step = max(1, budget // max(support.columns, heads * width // 4))
    return (slice(first, first + step) for first in range(0, queries, step))


def target_of(scores: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    if group is not None:
        dist.all_reduce(scores, group=group)
    return scores.div_(scores.sum(1, keepdim=True).clamp_(min=_FLOOR))


def _log_softmax(scores: Tensor) -> Tensor:
    """As `log_softmax`, but an empty row stays -inf."""
    return scores.log_softmax(1).masked_fill_(scores == -math.inf, -math.inf)


def _score_grad(log_predicted: Tensor, target: Tensor) -> Tensor:
    return log_predicted.exp().mul_(target.sum(1, keepdim=True)).sub_(target)

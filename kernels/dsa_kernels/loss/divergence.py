"""Composes an implementation's steps into the loss and its gradients, a chunk of queries at a time.

The sparse loss keeps the gradient of its [T, K] scores for the backward pass. The dense one would
have to keep [T, N] values, so it keeps attention's LSE and computes both distributions again.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.dispatch import LAUNCHERS, Implementations
from dsa_kernels.runtime.precision import without_autocast

_CPU_CHUNK_SCORES = 1 << 20
_GPU_CHUNK_SCORES = 1 << 23

_STEPS = Implementations("indexer_loss", "loss", **LAUNCHERS)
# Triton's kernels are the fastest that Hopper has for a grouped-query teacher.
_IN_TRITON = dict.fromkeys(LAUNCHERS, "portable.launch")
_GROUPED_STEPS = Implementations("indexer_loss", "loss", **_IN_TRITON)


def choose_steps(
    student: Student, teacher: Teacher | None, support: Support, implementation: str | None
) -> ModuleType:
    if support.is_empty:  # the kernels need a key to address
        return _STEPS["reference"]
    steps = _GROUPED_STEPS if teacher is not None and teacher.is_grouped else _STEPS
    return steps.choose(student.q.device, implementation, student, teacher)


def outputs(index_q: Tensor, heads: int, indices: Tensor | None) -> tuple[Tensor, Tensor]:
    """Allocate the loss, and what the backward pass needs from the forward pass."""
    queries = index_q.shape[0]
    loss = index_q.new_empty(queries, dtype=checks.statistics_dtype(index_q))
    return loss, loss.new_empty((queries, heads if indices is None else indices.shape[1]))


def forward(
    student: Student,
    teacher: Teacher,
    support: Support,
    group: str | None,
    implementation: str | None,
    lse: Tensor | None,
    softmax: Tensor | None,
) -> tuple[Tensor, Tensor]:
    steps = choose_steps(student, teacher, support, implementation)
    loss, kept = outputs(student.q, teacher.q.shape[1], support.indices)
    is_dense = support.indices is None
    with without_autocast(student.q.device):
        if lse is None and len(loss):
            lse = steps.attention_lse(teacher, support)
        for rows in _chunks(steps, student, support):
            assert lse is not None
            part = support[rows]
            score_grad = steps.kl_divergence(
                part,
                _attention(steps, teacher[rows], part, lse[rows], group),
                steps.indexer_scores(student[rows], part) if softmax is None else softmax[rows],
                is_softmax=softmax is not None,
                loss=loss[rows],
                differentiate=not is_dense,
            )
            kept[rows] = lse[rows] if is_dense else score_grad
    return loss, kept


def backward(
    student: Student,
    teacher: Teacher | None,
    support: Support,
    group: str | None,
    implementation: str | None,
    kept: Tensor,
    loss_grad: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the student's three tensors. Only the dense loss has a `teacher`."""
    steps = choose_steps(student, teacher, support, implementation)
    q_grad = student.q.new_empty(student.q.shape)
    weights_grad = student.weights.new_empty(student.weights.shape)
    keys_grad = kept.new_zeros(student.keys.shape)
    with without_autocast(student.q.device):
        for rows in _chunks(steps, student, support):
            part = support[rows]
            if teacher is None:
                score_grad = kept[rows]
            else:
                score_grad = steps.kl_divergence(
                    part,
                    _attention(steps, teacher[rows], part, kept[rows], group),
                    steps.indexer_scores(student[rows], part),
                    is_softmax=False,
                    loss=None,
                    differentiate=True,
                )
            # Scaling the weights is as scaling the scores' gradient, and they are far fewer.
            upstream = loss_grad[rows, None]
            scaled = Student(student.q[rows], student.keys, student.weights[rows] * upstream)
            unscaled = steps.indexer_backward(scaled, part, score_grad, q_grad[rows], keys_grad)
            weights_grad[rows] = unscaled * upstream
            del score_grad  # before the next chunk's matrices are made
    return q_grad, keys_grad.to(student.keys.dtype), weights_grad


def _chunks(steps: ModuleType, student: Student, support: Support) -> Iterator[slice]:
    """Chunks depend only on shapes that all ranks share, so their collectives pair up."""
    queries, heads, width = student.q.shape
    budget = _CPU_CHUNK_SCORES if student.q.is_cpu else _GPU_CHUNK_SCORES
    step = max(1, budget // max(support.columns // steps.CHUNK_GROWTH, heads * width // 4))
    return (slice(first, first + step) for first in range(0, queries, step))


def _attention(
    steps: ModuleType, teacher: Teacher, support: Support, lse: Tensor, group: Any
) -> Tensor:
    """`group` is the name of a process group, or None."""
    scores: Tensor = steps.attention_scores(teacher, support, lse)
    if group is not None:
        dist.all_reduce(scores, group=torch._C._distributed_c10d._resolve_process_group(group))
    return scores

"""The public loss operator: check the arguments, then run an implementation."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsa_kernels.attention.ops import Queries, split_queries
from dsa_kernels.formats import INDEX_DIM
from dsa_kernels.gqa.call import WIDTHS
from dsa_kernels.loss import divergence
from dsa_kernels.loss.call import Student, Support, Teacher
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.library import Operator


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Queries,
    kv: Tensor,
    scale: float,
    *,
    indices: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    lse: Tensor | None = None,
    softmax: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    implementation: str | None = None,
) -> Tensor:
    """Return each query's KL(attention || indexer): FP32 [T], 0 for a query without keys.

    Both distributions cover the keys in `indices` (sparse), or those in `[starts, ends)` (dense).
    Attention's is the mean of its heads' softmaxes, and the indexer's is the softmax of its scores.
    The result is differentiable in `index_q`, `index_keys` and `weights` only.

    Args:
        index_q, index_keys, weights: [T, heads, 128], [N, 128] and [T, heads], as in
            `indexer_topk`, but not FP8.
        q, kv, scale: as in `sparse_attention`, but not FP8; or the `q` [T, H, D], `k` [N, G, D]
            and `scale` of `gqa_sparse_attention`.
        indices: int32 [T, K]. Entries outside `[0, N)` are skipped; duplicates count twice.
        starts, ends: int32 [T], clamped to `[0, N]`.
        lse: [T, H], attention's LSE over the same keys. It saves a pass over them.
        softmax: [T, K], the `Selection.softmax` that goes with `indices`. It saves scoring them.
        group: the ranks that share attention's heads. Each passes its own `q` and `lse`, and the
            same other arguments, and each gets the whole loss and the whole gradients.
        implementation: as in `sparse_attention`.
    """
    device = checks.leading("index_q", index_q, (None, None, INDEX_DIM), checks.FLOATS)
    queries, index_heads, _ = index_q.shape
    checks.at_least("the number of index heads", index_heads, 1)
    checks.tensor("index_keys", index_keys, (None, INDEX_DIM), (index_q.dtype,), device)
    checks.tensor("weights", weights, (queries, index_heads), checks.FLOATS, device)

    q, rope = _check_teacher(q, kv, queries, index_keys.shape[0], device)
    if lse is not None:
        checks.tensor("lse", lse, q.shape[:2], (checks.statistics_dtype(q),), device)
    support = Support(index_keys.shape[0], indices, starts, ends)
    _check_support(index_q, support, softmax)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, not {type(group).__name__}")

    student = Student(index_q, index_keys, weights)
    teacher = Teacher(q.detach(), _detached(rope), kv.detach(), checks.real("scale", scale))
    # An operator's schema cannot hold a process group, so it goes by name.
    options = (None if group is None else group.group_name, implementation)
    return _loss_op(student, teacher, support, *options, _detached(lse), _detached(softmax))[0]


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _check_teacher(
    q: Queries, kv: Tensor, queries: int, keys: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return the queries, with the RoPE part of latent ones apart."""
    is_grouped = isinstance(kv, Tensor) and kv.ndim == 3
    if isinstance(q, Tensor) and (is_grouped or (q.ndim == 3 and q.shape[2] in WIDTHS)):
        rope = None
        checks.tensor("q", q, (queries, None, None), checks.FLOATS, device)
        _, heads, width = q.shape
        if width not in WIDTHS:
            raise ValueError(f"q must be 64, 128 or 256 wide to go with kv [N, G, D], not {width}")
        checks.tensor("kv", kv, (keys, None, width), (q.dtype,), device)
        checks.at_least("the number of KV heads", kv.shape[1], 1)
        if heads % kv.shape[1]:
            raise ValueError(f"kv's {kv.shape[1]} heads must divide q's {heads}")
    else:
        q, rope = split_queries(q)
        checks.tensor("q", q, (queries, None, None), checks.FLOATS, device)
        width = q.shape[2] + (0 if rope is None else rope.shape[2])
        checks.tensor("kv", kv, (keys, width), (q.dtype,), device)
    checks.at_least("the number of attention heads", q.shape[1], 1)
    return q, rope


def _check_support(index_q: Tensor, support: Support, softmax: Tensor | None) -> None:
    indices, starts, ends = support.indices, support.starts, support.ends
    queries, device = index_q.shape[0], index_q.device
    if indices is not None and starts is None and ends is None:
        checks.tensor("indices", indices, (queries, None), checks.INT32, device)
        if softmax is not None:
            dtypes = (checks.statistics_dtype(index_q),)
            checks.tensor("softmax", softmax, indices.shape, dtypes, device)
    elif indices is None and starts is not None and ends is not None:
        checks.tensor("starts", starts, (queries,), checks.INT32, device)
        checks.tensor("ends", ends, (queries,), checks.INT32, device)
        if softmax is not None:
            raise ValueError("softmax goes with indices; the dense loss cannot use it")
    else:
        raise ValueError("give either indices (sparse loss) or both starts and ends (dense loss)")


def _fake_results(student: Student, teacher: Teacher, support: Support, *_: Any) -> Any:
    return divergence.outputs(student.q, teacher.q.shape[1], support.indices)


def _keep(ctx: Any, student: Student, teacher: Teacher, support: Support, *rest: Any) -> Any:
    group, implementation, *_, kept = rest
    ctx.mark_non_differentiable(kept)
    ctx.set_materialize_grads(False)
    dense_teacher = teacher if support.indices is None else None
    return student, dense_teacher, support, group, implementation, kept


_loss_op = Operator("dsa::indexer_loss", divergence.forward, fake=_fake_results)
_backward_op = Operator("dsa::indexer_loss_backward", divergence.backward)
_loss_op.register_autograd(_backward_op, keep=_keep)

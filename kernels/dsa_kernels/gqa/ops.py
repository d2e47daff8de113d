"""The public grouped-query operators: check the arguments, then run an implementation."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsa_kernels.gqa import reference
from dsa_kernels.gqa.call import WIDTHS, GqaCall
from dsa_kernels.gqa.sm90 import describe
from dsa_kernels.gqa.sm90 import launch as sm90
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.precision import without_autocast

_MOST_SLOTS = 1 << 30


def gqa_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    scale: float,
    *,
    lengths: Tensor | None = None,
    block: int = 1,
    ends: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to the rows of `k` and `v` that `indices` names; return out [T, H, D] and lse [T, H].

    A query without keys gives zeros and -inf. Both results are differentiable in `q`, `k` and `v`,
    unless the caller supplies their buffers.

    Args:
        q: [T, H, D], where D is 64, 128 or 256.
        k, v: [N, G, D] of the queries' type. G divides H, and head h reads KV head h // (H / G).
        indices: int32 [T, K], one list for all heads, or [T, G, K], one for each KV head. Rows
            outside `[0, N)` are skipped; duplicates count twice.
        scale: multiplies the logits.
        lengths: int32 [T], or [T, G] with such lists; only that many entries of a list count.
        block: index i names rows `[i * block, (i + 1) * block)`.
        ends: int32 [T]; rows at or past `ends[t]` do not count.
        out, lse: contiguous buffers for the results.
        batch_invariant, implementation: as in `sparse_attention`.
    """
    _check_queries(q)
    _check_rows(("k", "v"), k, v, (None,), (q.dtype,), q)
    indices, lengths = _checked_lists(q, k.shape[1], indices, scale, lengths, block, ends)
    inputs = (q, k[:, None], v[:, None], indices, float(scale), lengths, block, ends)
    if checks.needs_gradient(q, k, v):
        if out is not None or lse is not None:
            raise ValueError("out and lse cannot be given when an input requires a gradient")
        return _differentiable_op(*inputs, bool(batch_invariant), implementation)
    out, lse = _outputs(q, out, lse)
    run = _attend_op if dispatch.is_traced(q) else _attend
    run(*inputs, None, None, None, None, out, lse, bool(batch_invariant), implementation)
    return out, lse


def paged_gqa_sparse_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    indices: Tensor,
    scale: float,
    block_table: Tensor,
    requests: Tensor,
    *,
    lengths: Tensor | None = None,
    block: int = 1,
    ends: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`gqa_sparse_attention` over a paged cache, without gradients.

    Indices and `ends` count positions within the request. A request outside the table has no keys,
    and a table entry outside the pool hides that page's positions.

    Args:
        k_pages, v_pages: [P, page, G, D] with any strides, of the queries' type or E4M3.
        block_table: int32 [R, max_pages]. Cut it to the requests in use: kernels are chosen by
            how many queries a request has.
        requests: int32 [T], each query's row of `block_table`.
        k_scale, v_scale: FP32, one value or G, by which E4M3 pages are multiplied; 1 by default.
    """
    _check_queries(q)
    dtypes = (q.dtype, torch.float8_e4m3fn)
    _check_rows(("k_pages", "v_pages"), k_pages, v_pages, (None, None), dtypes, q)
    indices, lengths = _checked_lists(q, k_pages.shape[2], indices, scale, lengths, block, ends)
    checks.page_table(block_table, requests, q.shape[0], q.device)
    if (k_scale is None) != (v_scale is None):
        raise ValueError("give both k_scale and v_scale, or neither")
    if k_scale is not None and v_scale is not None:
        k_scale = _checked_scale("k_scale", k_scale, k_pages)
        v_scale = _checked_scale("v_scale", v_scale, v_pages)
    if checks.needs_gradient(q, k_pages, v_pages):
        raise ValueError("paged_gqa_sparse_attention has no gradient; use torch.no_grad()")
    out, lse = _outputs(q, out, lse)
    inputs = (q, k_pages, v_pages, indices, float(scale), lengths, block, ends)
    run = _attend_op if dispatch.is_traced(q) else _attend
    paging = (block_table, requests, k_scale, v_scale)
    run(*inputs, *paging, out, lse, bool(batch_invariant), implementation)
    return out, lse


def _check_queries(q: Tensor) -> None:
    checks.leading("q", q, (None, None, None), checks.FLOATS)
    if q.shape[2] not in WIDTHS:
        raise ValueError(f"q must be 64, 128 or 256 wide, not {q.shape[2]}")


def _check_rows(
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    axes: tuple[None, ...],
    dtypes: tuple[torch.dtype, ...],
    q: Tensor,
) -> None:
    checks.tensor(names[0], k, (*axes, None, q.shape[2]), dtypes, q.device)
    checks.tensor(names[1], v, k.shape, (k.dtype,), q.device)
    if k.shape[-2] == 0 or q.shape[1] % k.shape[-2]:
        raise ValueError(f"the {k.shape[-2]} heads of {names[0]} must divide q's {q.shape[1]}")


def _checked_lists(
    q: Tensor,
    kv_heads: int,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    block: int,
    ends: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the indices and lengths with an axis for a query's lists."""
    queries, device = q.shape[0], q.device
    if isinstance(indices, Tensor) and indices.ndim == 3:
        checks.tensor("indices", indices, (queries, kv_heads, None), checks.INT32, device)
    else:
        checks.tensor("indices", indices, (queries, None), checks.INT32, device)
        indices = indices.unsqueeze(1)
    checks.real("scale", scale)
    checks.at_least("block", block, 1)
    if indices.shape[2] * block > _MOST_SLOTS:
        raise ValueError(f"with block={block}, a list of indices names over {_MOST_SLOTS} rows")
    if ends is not None:
        checks.tensor("ends", ends, (queries,), checks.INT32, device)
    if isinstance(lengths, Tensor) and lengths.ndim == 2:
        checks.tensor("lengths", lengths, indices.shape[:2], checks.INT32, device)
    elif lengths is not None:
        checks.tensor("lengths", lengths, (queries,), checks.INT32, device)
        lengths = lengths.unsqueeze(1).expand(-1, indices.shape[1])
    return indices, lengths


def _checked_scale(name: str, scale: Tensor, pages: Tensor) -> Tensor:
    if pages.dtype != torch.float8_e4m3fn:
        raise ValueError(f"{name} goes with E4M3 pages, not {pages.dtype}")
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = scale.view(1).expand(pages.shape[2])
    checks.tensor(name, scale, pages.shape[2:3], (torch.float32,), pages.device)
    return scale


def _outputs(q: Tensor, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    return (
        checks.output("out", out, q.shape, q.dtype, q.device),
        checks.output("lse", lse, q.shape[:2], checks.statistics_dtype(q), q.device),
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    block: int,
    ends: Tensor | None,
    block_table: Tensor | None,
    requests: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    out: Tensor,
    lse: Tensor,
    batch_invariant: bool,
    implementation: str | None,
) -> None:
    rows = {"k": k, "v": v, "k_scale": k_scale, "v_scale": v_scale, "block_table": block_table}
    lists = {"indices": indices, "lengths": lengths, "ends": ends, "requests": requests}
    checks.disjoint({"out": out, "lse": lse}, q=q, **rows, **lists)
    if _any_empty(q, k, indices, block_table):
        out.zero_()
        lse.fill_(-math.inf)
        return
    paging = (block_table, requests, k_scale, v_scale)
    call = GqaCall(q, k, v, indices, scale, lengths, block, ends, *paging, batch_invariant)
    _choose(call, implementation).attend(call, out, lse)


def _any_empty(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.numel() == 0 for tensor in tensors)


def _choose(call: GqaCall, implementation: str | None) -> ModuleType:
    """An implementation that takes a contiguous call also has its backward pass."""
    chosen = dispatch.choose(
        "gqa_sparse_attention",
        call.q.device,
        implementation,
        sm90=lambda: describe.can_implement(call),
        portable=lambda: dispatch.portable("gqa").can_implement(call),
    )
    if chosen == "portable":
        return dispatch.portable("gqa")
    return sm90 if chosen == "sm90" else reference


_attend_op = torch.library.custom_op(
    "dsa::gqa_sparse_attention", _attend, mutates_args=["out", "lse"]
)


@torch.library.custom_op("dsa::differentiable_gqa_sparse_attention", mutates_args=())
def _differentiable_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    block: int,
    ends: Tensor | None,
    batch_invariant: bool,
    implementation: str | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _outputs(q, None, None)
    inputs = (q, k, v, indices, scale, lengths, block, ends)
    _attend(*inputs, None, None, None, None, out, lse, batch_invariant, implementation)
    return out, lse


@torch.library.custom_op("dsa::gqa_sparse_attention_backward", mutates_args=())
def backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    ends: Tensor | None,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    lse_grad: Tensor,
    scale: float,
    block: int,
    implementation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if _any_empty(q, k, indices):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    call = GqaCall(q, k, v, indices, scale, lengths, block, ends)
    with without_autocast(q.device):
        q_grad, k_grad, v_grad = _choose(call, implementation).backward(
            call, out, lse, out_grad, lse_grad
        )
    return q_grad, k_grad.to(k.dtype).view(k.shape), v_grad.to(v.dtype).view(v.shape)


@_differentiable_op.register_fake
def _fake_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _outputs(q, None, None)


@backward_op.register_fake
def _fake_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, indices, scale, lengths, block, ends, _, implementation = inputs
    ctx.options = scale, block, implementation
    ctx.save_for_backward(q, k, v, indices, lengths, ends, *output)


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = backward_op(*ctx.saved_tensors, out_grad, lse_grad, *ctx.options)
    return (*grads, *[None] * 7)


_differentiable_op.register_autograd(_backward, setup_context=_save_for_backward)

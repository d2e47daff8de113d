"""The public grouped-query operators: check the arguments, then run an implementation."""

from dataclasses import replace

import torch
from torch import Tensor

from dsa_kernels.gqa.call import WIDTHS, GqaCall
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.dispatch import LAUNCHERS, Implementations
from dsa_kernels.runtime.library import Attention, Operator, attend_to_nothing
from dsa_kernels.runtime.precision import without_autocast

_MOST_SLOTS = 1 << 30
# An implementation that takes a contiguous call also has its backward pass.
_KERNELS = Implementations("gqa_sparse_attention", "gqa", **LAUNCHERS)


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
    indices, lengths = _checked_lists(q, k.shape[1], indices, lengths, block, ends)
    inputs = (q, k[:, None], v[:, None], indices, checks.real("scale", scale), lengths, block, ends)
    call = GqaCall(*inputs, batch_invariant=bool(batch_invariant))
    return _attention(call, out, lse, implementation)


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
    indices, lengths = _checked_lists(q, k_pages.shape[2], indices, lengths, block, ends)
    checks.page_table(block_table, requests, q)
    if (k_scale is None) != (v_scale is None):
        raise ValueError("give both k_scale and v_scale, or neither")
    if k_scale is not None and v_scale is not None:
        k_scale = _checked_scale("k_scale", k_scale, k_pages)
        v_scale = _checked_scale("v_scale", v_scale, v_pages)
    checks.no_gradient("paged_gqa_sparse_attention", q, k_pages, v_pages)
    inputs = (q, k_pages, v_pages, indices, checks.real("scale", scale), lengths, block, ends)
    call = GqaCall(*inputs, block_table, requests, k_scale, v_scale, bool(batch_invariant))
    return _attention.infer(call, out, lse, implementation)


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


def attend(call: GqaCall, out: Tensor, lse: Tensor, implementation: str | None) -> None:
    rows = {"k": call.k, "v": call.v, "k_scale": call.k_scale, "v_scale": call.v_scale}
    lists = {"indices": call.indices, "lengths": call.lengths, "ends": call.ends}
    paging = {"block_table": call.block_table, "requests": call.requests}
    checks.disjoint({"out": out, "lse": lse}, q=call.q, **rows, **lists, **paging)
    if _is_empty(call):
        return attend_to_nothing(out, lse)
    _KERNELS.choose(out.device, implementation, call).attend(call, out, lse)


def gradients(
    call: GqaCall, implementation: str | None, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.q, call.k, call.v
    if _is_empty(call):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    if call.batch_invariant:  # a promise of the forward pass alone
        call = replace(call, batch_invariant=False)
    module = _KERNELS.choose(q.device, implementation, call)
    with without_autocast(q.device):
        dq, dk, dv = module.backward(call, out, lse, dout, dlse)
    return dq, dk.to(k.dtype).view(k.shape), dv.to(v.dtype).view(v.shape)


def _is_empty(call: GqaCall) -> bool:
    has_no_pages = call.block_table is not None and call.block_table.numel() == 0
    return has_no_pages or 0 in (call.q.numel(), call.k.numel(), call.indices.numel())


_backward_op = Operator("dsa::gqa_sparse_attention_backward", gradients)
_attention = Attention("gqa_sparse_attention", attend, _backward_op, ("q", "k", "v"))

"""The public attention operators: check the arguments, then run an implementation."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall, Window
from dsa_kernels.attention.sm90 import launch as sm90
from dsa_kernels.formats import FP8_LATENT_BYTES, LATENT_DIM, PLANAR_LATENT_BYTES, ROPE_DIM
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Operator
from dsa_kernels.runtime.precision import without_autocast

Queries = Tensor | tuple[Tensor, Tensor]

_module = functools.partial(dispatch.module, "attention")


def sparse_attention(
    q: Queries,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to the rows of `kv` that `indices` names; return out [T, H, 512] and lse [T, H].

    A row's first 512 channels are its value. The LSE is a natural logarithm and leaves out the
    sink. A query without keys gives zeros and -inf. Both results are differentiable in `q`, `kv`
    and `sink`, unless the caller supplies their buffers.

    Args:
        q: [T, H, 576 or 512], or a pair of [T, H, 512] and [T, H, 64].
        kv: [N, width of q] of the queries' type, or uint8 [N, 656] in the FP8 format.
        indices: int32 [T, K]. Entries outside `[0, N)` are skipped; duplicates count twice.
        scale: multiplies the logits.
        lengths: int32 [T]; only the first `lengths[t]` entries of a list count.
        sink: [H], an unscaled logit that joins each softmax and has no value.
        batch_invariant: make a head's bits depend only on its own query, list and rows.
        out, lse: contiguous buffers for the results.
        implementation: "sm90", "portable" or "reference"; by default DSA_IMPLEMENTATION or the
            device decides.
    """
    latent, rope = split_queries(q)
    _check_rows("kv", kv, (None,), latent, rope)
    _check_lists(latent, indices, scale, lengths, sink)
    inputs = (latent, rope, kv, indices, float(scale), lengths, sink)
    call = AttentionCall(*inputs, batch_invariant=bool(batch_invariant))
    if checks.needs_gradient(latent, rope, kv, sink):
        if out is not None or lse is not None:
            raise ValueError("out and lse cannot be given when an input requires a gradient")
        return _differentiable_op(call, implementation)
    out, lse = checks.out_and_lse(latent, out, lse)
    _attend_op(call, out, lse, implementation)
    return out, lse


def paged_sparse_attention(
    q: Queries,
    pages: Tensor,
    indices: Tensor,
    scale: float,
    block_table: Tensor,
    requests: Tensor,
    *,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    window: Window | None = None,
    tokens_per_request: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`sparse_attention` over a paged cache, without gradients.

    Indices are positions within the request. A request outside the table has no keys, and a table
    entry outside the pool hides that page's positions.

    Args:
        pages: [P, page, width of q] of the queries' type, uint8 [P, page, 656], or for
            512-wide queries planar uint8 [P, page, 584]. Pages may be any distance apart.
        block_table: int32 [R, max_pages]. Prefill is faster with a table cut to the requests and
            pages in use.
        requests: int32 [T], each query's row of `block_table`.
        window: rows of a second cache that join the softmax and the LSE, as in DeepSeek-V4.
        tokens_per_request: for decode, how many adjacent rows each request has. They then share
            the rows that they gather. A wrong value costs only time.
    """
    latent, rope = split_queries(q)
    lists = (indices, scale, lengths, sink)
    check_paged(latent, rope, pages, *lists, block_table, requests, tokens_per_request)
    if window is not None:
        _check_window(window, pages, latent, rope)
    if checks.needs_gradient(latent, rope, pages, sink, None if window is None else window.pages):
        raise ValueError("paged_sparse_attention has no gradient; call it under torch.no_grad()")
    out, lse = checks.out_and_lse(latent, out, lse)
    inputs = (latent, rope, pages, indices, float(scale), lengths, sink, block_table, requests)
    call = AttentionCall(*inputs, window, tokens_per_request, bool(batch_invariant))
    _attend_op(call, out, lse, implementation)
    return out, lse


def split_queries(q: Queries) -> tuple[Tensor, Tensor | None]:
    if isinstance(q, tuple | list):
        if len(q) != 2:
            raise ValueError(f"q must be a tensor or a pair (latent, rope), not {len(q)} items")
        latent, rope = q
        device = checks.leading("q[0]", latent, (None, None, LATENT_DIM), checks.FLOATS)
        queries, heads, _ = latent.shape
        checks.tensor("q[1]", rope, (queries, heads, ROPE_DIM), (latent.dtype,), device)
        return latent, rope
    checks.leading("q", q, (None, None, None), checks.FLOATS)
    if q.shape[2] == LATENT_DIM:
        return q, None
    if q.shape[2] != LATENT_DIM + ROPE_DIM:
        raise ValueError(f"q must be 576 or 512 wide, not {q.shape[2]}")
    latent, rope = q.split_with_sizes([LATENT_DIM, ROPE_DIM], 2)
    return latent, rope


def check_paged(
    latent: Tensor,
    rope: Tensor | None,
    pages: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    block_table: Tensor,
    requests: Tensor,
    tokens_per_request: int | None,
) -> None:
    _check_pages("pages", pages, latent, rope)
    _check_lists(latent, indices, scale, lengths, sink)
    checks.page_table(block_table, requests, latent.shape[0], latent.device)
    if tokens_per_request is not None:
        checks.at_least("tokens_per_request", tokens_per_request, 1)


def _check_rows(
    name: str, rows: Tensor, axes: tuple[None, ...], latent: Tensor, rope: Tensor | None
) -> None:
    width = LATENT_DIM if rope is None else LATENT_DIM + ROPE_DIM
    if isinstance(rows, Tensor) and rows.dtype == torch.uint8:
        width = FP8_LATENT_BYTES
    checks.tensor(name, rows, (*axes, width), (latent.dtype, torch.uint8), latent.device)


def _check_pages(name: str, pages: Tensor, latent: Tensor, rope: Tensor | None) -> None:
    if not (isinstance(pages, Tensor) and pages.shape[-1:] == (PLANAR_LATENT_BYTES,)):
        return _check_rows(name, pages, (None, None), latent, rope)
    checks.tensor(name, pages, (None, None, PLANAR_LATENT_BYTES), (torch.uint8,), latent.device)
    if rope is not None:
        raise ValueError(f"{name} are planar, so q must be 512 wide, with RoPE in its last 64")
    if not pages[:1].is_contiguous():
        raise ValueError(f"each planar page of {name} must be contiguous, not {pages.stride()}")


def _check_window(window: Window, pages: Tensor, latent: Tensor, rope: Tensor | None) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"window must be a Window, not {type(window).__name__}")
    device = latent.device
    checks.tensor("window.pages", window.pages, (None, None, pages.shape[2]), [pages.dtype], device)
    _check_pages("window.pages", window.pages, latent, rope)
    checks.tensor("window.block_table", window.block_table, (None, None), checks.INT32, device)
    checks.tensor("window.ends", window.ends, latent.shape[:1], checks.INT32, device)
    checks.at_least("window.size", window.size, 0)


def _check_lists(
    latent: Tensor, indices: Tensor, scale: float, lengths: Tensor | None, sink: Tensor | None
) -> None:
    (queries, heads, _), device = latent.shape, latent.device
    checks.tensor("indices", indices, (queries, None), checks.INT32, device)
    checks.real("scale", scale)
    if lengths is not None:
        checks.tensor("lengths", lengths, (queries,), checks.INT32, device)
    if sink is not None:
        checks.tensor("sink", sink, (heads,), checks.FLOATS, device)


def _attend(call: AttentionCall, out: Tensor, lse: Tensor, implementation: str | None) -> None:
    table, window = call.block_table, call.window
    queries = {"q": call.q_latent, "q[1]": call.q_rope, "sink": call.sink}
    rows = {"kv" if table is None else "pages": call.kv, "block_table": table}
    lists = {"indices": call.indices, "lengths": call.lengths, "requests": call.requests}
    if window is not None:
        rows |= {f"window.{name}": x for name, x in zip(Window._fields, window[:3], strict=False)}
    checks.disjoint({"out": out, "lse": lse}, **queries, **rows, **lists)
    if window is not None and 0 in (window.size, window.pages.numel(), window.block_table.numel()):
        call, window = replace(call, window=None), None
    no_keys = call.indices.numel() == 0 or call.kv.numel() == 0
    no_keys = no_keys or (table is not None and table.numel() == 0)
    if out.numel() == 0 or (no_keys and window is None):
        out.zero_()
        lse.fill_(-math.inf)
        return
    if no_keys and window is not None:  # so that implementations never see an empty cache
        no_list = call.indices[:, :0]
        call = replace(call, kv=window.pages, block_table=window.block_table, indices=no_list)
    _module(_choose(call, implementation)).attend(call, out, lse)


def _choose(call: AttentionCall, implementation: str | None) -> str:
    return dispatch.choose(
        "sparse_attention",
        call.q_latent.device,
        implementation,
        sm90=lambda: sm90.can_implement(call),
        portable=lambda: _module("portable").can_implement(call),
    )


def _choose_backward(call: AttentionCall, implementation: str | None) -> str:
    """The forward pass's implementation if it can, else the next: it is too late to refuse."""
    if (forward := _choose(call, implementation)) == "reference":
        return forward
    kernels = {"portable": lambda: _module("portable").can_implement_backward(call)}
    if forward == "sm90":
        kernels = {"sm90": lambda: sm90.can_implement_backward(call)} | kernels
    return dispatch.first_able("sparse_attention's backward", call.q_latent.device, **kernels)


def _attend_anew(call: AttentionCall, implementation: str | None) -> tuple[Tensor, Tensor]:
    out, lse = checks.out_and_lse(call.q_latent)
    _attend(call, out, lse, implementation)
    return out, lse


def _gradients(
    call: AttentionCall,
    implementation: str | None,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    call = replace(call, batch_invariant=False)  # a promise of the forward pass alone
    has_work = call.indices.numel() > 0 and call.kv.numel() > 0 and out.numel() > 0
    chosen = _choose_backward(call, implementation) if has_work else "reference"
    with without_autocast(out.device):
        dq, dkv, dsink = _module(chosen).backward(call, out, lse, dout, dlse)
    return dq, dkv.to(out.dtype), dsink


def _fake_gradients(call: AttentionCall, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    q, width = call.q_latent, LATENT_DIM if call.q_rope is None else LATENT_DIM + ROPE_DIM
    return (
        q.new_empty((*q.shape[:2], width)),
        q.new_empty((0,) if call.kv.dtype == torch.uint8 else call.kv.shape),
        q.new_empty(q.shape[1], dtype=checks.statistics_dtype(q)),
    )


def _assign(
    call: AttentionCall, dq: Tensor, dkv: Tensor, dsink: Tensor
) -> tuple[Tensor | None, ...]:
    return (
        dq[:, :, :LATENT_DIM],
        None if call.q_rope is None else dq[:, :, LATENT_DIM:],
        None if call.kv.dtype == torch.uint8 else dkv,
        *[None] * 3,  # indices, scale and lengths
        None if call.sink is None else dsink.to(call.sink.dtype),
    )


_attend_op = Operator("dsa::sparse_attention", _attend, mutates=("out", "lse"))
_backward_op = Operator("dsa::sparse_attention_backward", _gradients, fake=_fake_gradients)
_differentiable_op = Operator(
    "dsa::differentiable_sparse_attention",
    _attend_anew,
    fake=lambda call, _: checks.out_and_lse(call.q_latent),
)
_differentiable_op.register_autograd(_backward_op, _assign)

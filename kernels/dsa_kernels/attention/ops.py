"""The public attention operators: check the arguments, then run an implementation."""

from dataclasses import replace

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall, Window
from dsa_kernels.formats import FP8_LATENT_BYTES, LATENT_DIM, PLANAR_LATENT_BYTES, ROPE_DIM
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.dispatch import LAUNCHERS, Implementations
from dsa_kernels.runtime.library import Attention, Operator, attend_to_nothing
from dsa_kernels.runtime.precision import without_autocast

Queries = Tensor | tuple[Tensor, Tensor]

_KERNELS = Implementations("sparse_attention", "attention", **LAUNCHERS)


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
    inputs = (*split_queries(q), kv, indices, checks.real("scale", scale), lengths, sink)
    call = AttentionCall(*inputs, batch_invariant=bool(batch_invariant))
    _check_rows("kv", kv, (None,), call)
    _check_lists(call)
    return attention(call, out, lse, implementation)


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
    inputs = (*split_queries(q), pages, indices, checks.real("scale", scale), lengths, sink)
    paging = (block_table, requests, window, tokens_per_request)
    call = AttentionCall(*inputs, *paging, bool(batch_invariant))
    check_paged("paged_sparse_attention", call)
    return attention.infer(call, out, lse, implementation)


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


def check_paged(operator: str, call: AttentionCall) -> None:
    _check_pages("pages", call.kv, call)
    _check_lists(call)
    checks.page_table(call.block_table, call.requests, call.q_latent)
    if call.tokens_per_request is not None:
        checks.at_least("tokens_per_request", call.tokens_per_request, 1)
    if call.window is not None:
        _check_window(call.window, call)
    window_pages = None if call.window is None else call.window.pages
    checks.no_gradient(operator, call.q_latent, call.q_rope, call.kv, call.sink, window_pages)


def _check_rows(name: str, rows: Tensor, axes: tuple[None, ...], call: AttentionCall) -> None:
    is_fp8, q = isinstance(rows, Tensor) and rows.dtype == torch.uint8, call.q_latent
    width = FP8_LATENT_BYTES if is_fp8 else call.width
    checks.tensor(name, rows, (*axes, width), (q.dtype, torch.uint8), q.device)


def _check_pages(name: str, pages: Tensor, call: AttentionCall) -> None:
    if not (isinstance(pages, Tensor) and pages.shape[-1:] == (PLANAR_LATENT_BYTES,)):
        return _check_rows(name, pages, (None, None), call)
    checks.tensor(name, pages, (None, None, None), (torch.uint8,), call.q_latent.device)
    if call.q_rope is not None:
        raise ValueError(f"{name} are planar, so q must be 512 wide, with RoPE in its last 64")
    if not pages[:1].is_contiguous():
        raise ValueError(f"each planar page of {name} must be contiguous, not {pages.stride()}")


def _check_window(window: Window, call: AttentionCall) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"window must be a Window, not {type(window).__name__}")
    pages, device = call.kv, call.q_latent.device
    checks.tensor("window.pages", window.pages, (None, None, pages.shape[2]), [pages.dtype], device)
    _check_pages("window.pages", window.pages, call)
    checks.tensor("window.block_table", window.block_table, (None, None), checks.INT32, device)
    checks.tensor("window.ends", window.ends, call.q_latent.shape[:1], checks.INT32, device)
    checks.at_least("window.size", window.size, 0)


def _check_lists(call: AttentionCall) -> None:
    (queries, heads, _), device = call.q_latent.shape, call.q_latent.device
    checks.tensor("indices", call.indices, (queries, None), checks.INT32, device)
    if call.lengths is not None:
        checks.tensor("lengths", call.lengths, (queries,), checks.INT32, device)
    if call.sink is not None:
        checks.tensor("sink", call.sink, (heads,), checks.FLOATS, device)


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
        return attend_to_nothing(out, lse)
    if no_keys and window is not None:  # so that implementations never see an empty cache
        no_list = call.indices[:, :0]
        call = replace(call, kv=window.pages, block_table=window.block_table, indices=no_list)
    _KERNELS.choose(out.device, implementation, call).attend(call, out, lse)


def _choose_backward(call: AttentionCall, implementation: str | None) -> str:
    """The forward pass's implementation if it can, else the next: it is too late to refuse."""
    device = call.q_latent.device
    forward = dispatch.choose("sparse_attention", device, implementation, call, **_KERNELS.verdicts)
    if forward == "reference":
        return forward
    kernels = {"portable": lambda: _KERNELS["portable"].can_implement_backward(call)}
    if forward == "sm90":
        kernels = {"sm90": lambda: _KERNELS["sm90"].can_implement_backward(call)} | kernels
    return dispatch.first_able("sparse_attention's backward", device, **kernels)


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
        dq, dkv, dsink = _KERNELS[chosen].backward(call, out, lse, dout, dlse)
    return dq, dkv.to(out.dtype), dsink


def _fake_gradients(call: AttentionCall, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    q = call.q_latent
    return (
        q.new_empty((*q.shape[:2], call.width)),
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


_backward_op = Operator("dsa::sparse_attention_backward", _gradients, fake=_fake_gradients)
_TRAINABLE = ("q_latent", "q_rope", "kv", "sink")
attention = Attention("sparse_attention", _attend, _backward_op, _TRAINABLE, _assign)

"""The trainable dynamic mask operators: check the arguments, then run an implementation."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsa_kernels.dynamic_mask import reference
from dsa_kernels.dynamic_mask.call import (
    MaskCall,
    check_heads,
    outputs,
    scale_and_softcap,
)
from dsa_kernels.dynamic_mask.dropout import draw_seed
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.precision import without_autocast
from dsa_kernels.verdict import Verdict


def dynamic_mask_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    importance: Tensor,
    keep: int,
    cu_seqlens: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend to the `keep` most important keys that each query sees; return out and lse [T, H].

    A kept key's importance is added to its logit. Ties go to the earlier key, +0 equals -0, and
    NaN counts as -inf, which masks a key. Both results are differentiable in `q`, `k`, `v` and
    `importance`, unless the caller supplies their buffers.

    Args:
        q: [T, H, D].
        k, v: [T, Hk, D], of the queries' type. Head h reads key head `h // (H / Hk)`.
        importance: [T, Hk], of any floating-point type.
        cu_seqlens: [B + 1] running totals of tokens, from 0. Tokens past the last total are
            padding, and give zeros and -inf.
        causal: False lets each query see its whole sequence.
        scale: multiplies `q . k`; D ** -0.5 by default.
        softcap: if not 0, a logit becomes `softcap * tanh(logit / softcap)` before the bias.
        dropout: the share of probabilities to drop. It does not change the LSE.
        out, lse: contiguous buffers for the results.
        implementation: "reference" or "portable"; by default DSA_IMPLEMENTATION or the device
            decides.
    """
    device = checks.leading("q", q, (None, None, None), checks.FLOATS)
    checks.tensor("k", k, (q.shape[0], None, q.shape[2]), (q.dtype,), device)
    checks.tensor("v", v, k.shape, (q.dtype,), device)
    check_heads(q, k)
    checks.tensor("importance", importance, k.shape[:2], checks.FLOATS, device)
    checks.at_least("keep", keep, 1)
    checks.tensor("cu_seqlens", cu_seqlens, (None,), (torch.int32, torch.int64), device)
    checks.at_least("the length of cu_seqlens", cu_seqlens.shape[0], 1)
    options = (keep, bool(causal), *scale_and_softcap(q, scale, softcap), float(dropout))
    bias = importance.T.contiguous().to(checks.statistics_dtype(q))
    bias = bias.nan_to_num(-math.inf, math.inf, -math.inf)
    inputs = (q, k, v, bias, cu_seqlens, draw_seed(dropout, device), *options, implementation)
    if not dispatch.is_traced(q):  # the operator sees only its copy, the bias
        checks.disjoint({"out": out, "lse": lse}, importance=importance)
    return _run(inputs, out, lse)


def dense_dynamic_mask_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    zoh: Tensor,
    active_mask: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    implementation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Take FlashDynamicMaskAttention's arguments; return out [B, Sq, H, D] and lse [B, H, Sq].

    Both results are differentiable in `q`, `k`, `v` and `zoh`. A query without keys gives zeros
    and -inf. The other options are those of `dynamic_mask_attention`.

    Args:
        q: [B, Sq, H, D].
        k, v: [B, Sk, Hk, D].
        zoh: the bias, [B, Hk, Sq, Sk]. Any of its first three sizes may be 1 instead.
        active_mask: shaped likewise, boolean or floating-point. A key is kept where it is above 0.
        causal: also hides keys after `query + Sk - Sq`.
    """
    device = checks.leading("q", q, (None, None, None, None), checks.FLOATS)
    sequences, queries, _, width = q.shape
    checks.tensor("k", k, (sequences, None, None, width), (q.dtype,), device)
    checks.tensor("v", v, k.shape, (q.dtype,), device)
    check_heads(q, k)
    shape = (sequences, k.shape[2], queries, k.shape[1])
    _check_pairs("zoh", zoh, shape, checks.FLOATS, device)
    _check_pairs("active_mask", active_mask, shape, (torch.bool, *checks.FLOATS), device)
    options = (k.shape[1], False, *scale_and_softcap(q, scale, softcap), float(dropout))
    active = active_mask.expand(shape) > 0
    if causal:
        active = active.tril(k.shape[1] - queries)
    # With a row per key, the kernels read the bias of scattered keys in whole cache lines.
    bias = zoh.where(active, -math.inf).permute(1, 0, 3, 2).contiguous().flatten(1, 2)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    inputs = (*rows, bias, None, draw_seed(dropout, device), *options, implementation)
    out, lse = _run(inputs, None, None)
    return out.view(q.shape), lse.view(q.shape[:3]).mT.contiguous()


def choose(operator: str, q: Tensor, implementation: str | None) -> ModuleType:
    def can_implement() -> Verdict:
        return dispatch.portable("dynamic_mask").can_implement(q)

    chosen = dispatch.choose(operator, q.device, implementation, portable=can_implement)
    return dispatch.portable("dynamic_mask") if chosen == "portable" else reference


def _check_pairs(
    name: str,
    value: Tensor,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    checks.tensor(name, value, (None, None, None, shape[3]), dtypes, device)
    if any(size not in (1, wanted) for size, wanted in zip(value.shape, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {list(shape)}, but is {list(value.shape)}")


def _run(inputs: tuple[Any, ...], out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    if checks.needs_gradient(*inputs[:4]):
        if out is not None or lse is not None:
            raise ValueError("out and lse cannot be given when an input requires a gradient")
        return _differentiable_op(*inputs)
    out, lse = outputs(inputs[0], out, lse)
    (_attend_op if dispatch.is_traced(inputs[0]) else _attend)(out, lse, *inputs)
    return out, lse


def _make_call(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, cu_seqlens: Tensor | None, *options: Any
) -> MaskCall:
    bounds = None if cu_seqlens is None else _bounds(cu_seqlens, q.shape[0])
    return MaskCall(q, k, v, bias.contiguous(), bounds, *options)


def _bounds(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Checking a GPU's values would wait for it, so those are only made harmless."""
    bounds = cu_seqlens.long().clamp(0, tokens).cummax(0).values
    bounds[:1].zero_()
    if cu_seqlens.is_cpu and (bounds != cu_seqlens).any():
        raise ValueError(f"cu_seqlens must start at 0, never decrease, and end by {tokens}")
    return bounds


def _attend(out: Tensor, lse: Tensor, *inputs: Any) -> None:
    call = _make_call(*inputs[:-1])
    read = {"q": call.q, "k": call.k, "v": call.v, "cu_seqlens": inputs[4]}
    checks.disjoint({"out": out, "lse": lse}, **read)
    if call.bias.numel() == 0:
        out.zero_()
        lse.fill_(-math.inf)
        return
    with without_autocast(out.device):
        choose("dynamic_mask_attention", call.q, inputs[-1]).attend(call, out, lse)


def _attend_anew(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, lse = outputs(inputs[0], None, None)
    _attend(out, lse, *inputs)
    return out, lse


def _gradients(
    out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    call = _make_call(*inputs[:-1])
    if call.bias.numel() == 0:
        return tuple(x.zero_() for x in _empty_gradients(out, lse, out_grad, lse_grad, *inputs))
    with without_autocast(out.device):
        module = choose("dynamic_mask_attention", call.q, inputs[-1])
        return module.backward(call, out, lse, out_grad, lse_grad)


def _empty_gradients(
    out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in inputs[:3]), lse.new_empty(inputs[3].shape)


# The fields of `MaskCall`, then the implementation.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? cu_seqlens, Tensor? seed, SymInt keep, "
    "bool causal, float scale, float softcap, float dropout, str? implementation"
)
_attend_op = torch.library.custom_op(
    "dsa::dynamic_mask_attention",
    _attend,
    mutates_args=["out", "lse"],
    schema=f"(Tensor(a!) out, Tensor(b!) lse, {_INPUTS}) -> ()",
)
_differentiable_op = torch.library.custom_op(
    "dsa::differentiable_dynamic_mask_attention",
    _attend_anew,
    mutates_args=(),
    schema=f"({_INPUTS}) -> (Tensor, Tensor)",
)
_backward_op = torch.library.custom_op(
    "dsa::dynamic_mask_attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor out_grad, Tensor lse_grad, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    *grads, bias_grad = _backward_op(out, lse, out_grad, lse_grad, *tensors, *ctx.options)
    return *grads, bias_grad.to(tensors[3].dtype), None, None, *(None for _ in ctx.options)


_differentiable_op.register_fake(lambda q, *_: outputs(q, None, None))
_differentiable_op.register_autograd(_backward, setup_context=_save_for_backward)
_backward_op.register_fake(_empty_gradients)

"""The trainable dynamic mask operators: check the arguments, then run an implementation."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dsa_kernels.dynamic_mask.call import MaskCall, check_heads, scale_and_softcap
from dsa_kernels.dynamic_mask.dropout import draw_seed
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Attention, Operator, attend_to_nothing
from dsa_kernels.runtime.precision import without_autocast

_KERNELS = dispatch.Implementations(
    "dynamic_mask_attention", "dynamic_mask", portable="portable.launch"
)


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
    checks.totals("cu_seqlens", cu_seqlens, checks.INTEGERS, device)
    options = (keep, bool(causal), *scale_and_softcap(q, scale, softcap), float(dropout))
    bias = importance.T.contiguous().to(checks.statistics_dtype(q))
    bias = bias.nan_to_num(-math.inf, math.inf, -math.inf)
    call = MaskCall(q, k, v, bias, cu_seqlens, draw_seed(dropout, device), *options)
    if not dispatch.is_traced(q):  # the operator sees only its copy, the bias
        checks.disjoint({"out": out, "lse": lse}, importance=importance)
    return _attention(call, out, lse, implementation)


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
    seed = draw_seed(dropout, device)
    call = MaskCall(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), bias, None, seed, *options)
    out, lse = _attention(call, None, None, implementation)
    return out.view(q.shape), lse.view(q.shape[:3]).mT.contiguous()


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


def _prepared(call: MaskCall) -> MaskCall:
    """Until here, `bounds` is the caller's `cu_seqlens`, whose values a trace cannot read."""
    bounds = None if call.bounds is None else _bounds(call.bounds, call.q.shape[0])
    return replace(call, bias=call.bias.contiguous(), bounds=bounds)


def _bounds(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Checking a GPU's values would wait for it, so those are only made harmless."""
    bounds = cu_seqlens.long().clamp(0, tokens).cummax(0).values
    bounds[:1].zero_()
    if cu_seqlens.is_cpu and (bounds != cu_seqlens).any():
        raise ValueError(f"cu_seqlens must start at 0, never decrease, and end by {tokens}")
    return bounds


def _attend(call: MaskCall, out: Tensor, lse: Tensor, implementation: str | None) -> None:
    checks.disjoint({"out": out, "lse": lse}, q=call.q, k=call.k, v=call.v, cu_seqlens=call.bounds)
    call = _prepared(call)
    if call.bias.numel() == 0:
        return attend_to_nothing(out, lse)
    with without_autocast(out.device):
        _KERNELS.choose(out.device, implementation, call.q).attend(call, out, lse)


def _gradients(
    call: MaskCall, implementation: str | None, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if call.bias.numel() == 0:
        dq, dk, dv, dbias = (x.new_zeros(x.shape) for x in (call.q, call.k, call.v, call.bias))
    else:
        module = _KERNELS.choose(out.device, implementation, call.q)
        with without_autocast(out.device):
            dq, dk, dv, dbias = module.backward(_prepared(call), out, lse, dout, dlse)
    return dq, dk, dv, dbias.to(call.bias.dtype)


_backward_op = Operator("dsa::dynamic_mask_attention_backward", _gradients)
_attention = Attention("dynamic_mask_attention", _attend, _backward_op, ("q", "k", "v", "bias"))

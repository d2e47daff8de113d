"""The public KDA operators: check the arguments, then run an implementation."""

import dataclasses
from typing import Unpack

import torch
from torch import Tensor

from dsa_kernels.kda import reference
from dsa_kernels.kda.call import KdaCall, Recipe, RecipeOptions, make_recipe
from dsa_kernels.kda.sm90 import launch as sm90
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.dispatch import Implementations
from dsa_kernels.runtime.library import Operator

_SCAN = Implementations("kda", "kda", sm90="sm90.launch", portable="portable.chunked")
_DECODE = Implementations("kda_decode", "kda", portable="portable.step")


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    out: Tensor | None = None,
    implementation: str | None = None,
    **options: Unpack[RecipeOptions],
) -> tuple[Tensor, Tensor | None]:
    """Run Kimi Delta Attention over packed sequences; return out [T, H, dv] and the final states.

    Per head, `S = diag(alpha) S`, then `S += beta k (v - S^T k)^T`, then `out = scale S^T q`.
    H is the larger of the key and value head counts, and a multiple of the smaller. Both results
    are differentiable in every floating-point tensor.

    Args:
        q, k: [T, key heads, dk].
        v: [T, value heads, dv], of the queries' type.
        gate: [T, H, dk], the logarithm of alpha unless an option below says otherwise.
        beta: [T, H].
        cu_seqlens: [N + 1] running totals of tokens, from 0 to T.
        scale: dk ** -0.5 by default.
        initial_state: [N, H, dk, dv]; zeros by default. Final states are FP32, or FP64 with q.
        output_final_state: False returns None for them.
        gate_domain: "log" by default; "linear" takes `alpha = max(gate, 1e-10)`.
        safe_gate: takes `log alpha = gate_lower_bound * sigmoid(exp(a_log) * (gate + dt_bias))`.
        gate_lower_bound, a_log, dt_bias: a float, [H] and [H, dk]; -5, 0 and 0 by default.
        use_beta_sigmoid_in_kernel: takes `sigmoid(beta)`, doubled by `allow_neg_eigval`.
        use_qk_l2norm_in_kernel: takes `x / sqrt(sum(x ** 2) + 1e-6)` for q and k.
        cu_seqlens_cpu: the same values on the host, which saves waiting for the GPU to read them.
        out: a contiguous buffer for the result, if nothing needs a gradient.
        implementation: "reference", "portable" or "sm90"; by default DSA_IMPLEMENTATION or the
            device decides.
    """
    call = _checked_call(q, k, v, gate, beta, a_log, dt_bias, scale, make_recipe(**options))
    sequences = checks.totals("cu_seqlens", cu_seqlens, checks.INTEGERS, q.device)
    if initial_state is not None:
        shape = (None, *call.state_shape)
        checks.tensor("initial_state", initial_state, shape, checks.FLOATS, q.device)
        if initial_state.shape[0] != sequences:
            raise ValueError(
                f"initial_state has {initial_state.shape[0]} states for {sequences} sequences"
            )
    if cu_seqlens_cpu is not None:
        host = torch.device("cpu")
        checks.tensor("cu_seqlens_cpu", cu_seqlens_cpu, cu_seqlens.shape, checks.INTEGERS, host)
        call = dataclasses.replace(call, cu_seqlens_cpu=cu_seqlens_cpu)
    if out is not None:
        if checks.needs_gradient(*call.tensors, initial_state):
            raise ValueError("out cannot be given when an input requires a gradient")
        checks.output("out", out, call.out_shape, q.dtype, q.device)
    # The implementations loop or plan on the host, which a compiler must not unroll.
    run = torch.compiler.disable(_scan) if torch.compiler.is_compiling() else _scan
    return run(call, cu_seqlens, initial_state, output_final_state, out, implementation)


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    out: Tensor | None = None,
    implementation: str | None = None,
    **options: Unpack[RecipeOptions],
) -> Tensor:
    """Advance `states[slots[t]]` in place by token t, and return out [T, H, dv]. No gradients.

    The other arguments are those of `kda`. A row whose slot is outside the pool, such as -1, is
    padding: it changes nothing and gives zeros.

    Args:
        states: [S, H, dk, dv]. Each state is contiguous; they may be any distance apart.
        slots: int32 or int64 [T], no two alike inside the pool.
        out: a contiguous buffer for the result.
    """
    call = _checked_call(q, k, v, gate, beta, a_log, dt_bias, scale, make_recipe(**options))
    checks.tensor("states", states, (None, *call.state_shape), checks.FLOATS, q.device)
    checks.at_least("the number of states", states.shape[0], 1)
    if not states[0].is_contiguous():
        raise ValueError(f"each state must be contiguous, but states has strides {states.stride()}")
    checks.tensor("slots", slots, (q.shape[0],), checks.INTEGERS, q.device)
    checks.no_gradient("kda_decode", *call.tensors)
    out = checks.output("out", out, call.out_shape, q.dtype, q.device)
    _decode_op(call, states, slots, out, implementation)
    return out


def _checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float | None,
    recipe: Recipe,
) -> KdaCall:
    device = checks.leading("q", q, (None, None, None), checks.FLOATS)
    tokens, key_heads, key_width = q.shape
    checks.tensor("k", k, q.shape, (q.dtype,), device)
    checks.tensor("v", v, (tokens, None, None), (q.dtype,), device)
    checks.at_least("every head count and width", min(*q.shape[1:], *v.shape[1:]), 1)
    heads = max(key_heads, v.shape[1])
    if heads % min(key_heads, v.shape[1]):
        raise ValueError(
            f"one head count must divide the other, but q has {key_heads} and v has {v.shape[1]}"
        )
    checks.tensor("gate", gate, (tokens, heads, key_width), checks.FLOATS, device)
    checks.tensor("beta", beta, (tokens, heads), checks.FLOATS, device)
    for name, value, shape in ("a_log", a_log, (heads,)), ("dt_bias", dt_bias, (heads, key_width)):
        if value is not None:
            if recipe.lower_bound is None:
                raise ValueError(f"{name} needs safe_gate=True")
            checks.tensor(name, value, shape, checks.FLOATS, device)
    scale = key_width**-0.5 if scale is None else float(scale)
    return KdaCall(q, k, v, gate, beta, a_log, dt_bias, scale, recipe)


def _scan(
    call: KdaCall,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    out: Tensor | None,
    implementation: str | None,
) -> tuple[Tensor, Tensor | None]:
    if out is not None:
        _check_overlap(call, {"out": out}, initial_state=initial_state)
    module = _SCAN.choose(call.q.device, implementation, call, initial_state)
    if module is reference or call.q.shape[0] == 0:
        result, state = reference.scan(call, cu_seqlens, initial_state)
    elif module is sm90:
        return sm90.scan(call, cu_seqlens, initial_state, output_final_state, out)
    else:
        result, state = module.scan(call, cu_seqlens, initial_state, output_final_state)
    return result if out is None else out.copy_(result), state if output_final_state else None


def _decode(
    call: KdaCall, states: Tensor, slots: Tensor, out: Tensor, implementation: str | None
) -> None:
    _check_overlap(call, {"out": out, "states": states}, slots=slots)
    if out.numel():
        _DECODE.choose(out.device, implementation, call, states).decode(call, states, slots, out)


def _check_overlap(call: KdaCall, outputs: dict[str, Tensor | None], **more: Tensor | None) -> None:
    names = ("q", "k", "v", "gate", "beta", "a_log", "dt_bias")
    checks.disjoint(outputs, **dict(zip(names, call.tensors, strict=True)), **more)


_decode_op = Operator("dsa::kda_decode", _decode, mutates=("states", "out"))

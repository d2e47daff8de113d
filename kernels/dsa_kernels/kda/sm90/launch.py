"""Decide by shape where to cut long sequences, and launch KDA's Hopper kernels."""

import functools
import itertools
import math

import torch
from torch import Tensor

from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.kda.call import KdaCall, Recipe, read_boundaries
from dsa_kernels.kda.reference import log_decay_of
from dsa_kernels.kda.sm90 import backward
from dsa_kernels.kda.sm90.parameters import (
    CHUNK,
    COMBINE_COLUMNS,
    WIDTH,
    Combine,
    Cuts,
    Prefill,
    Rows,
)
from dsa_kernels.runtime import checks, workspace
from dsa_kernels.runtime.layout import ceil_div, chunked, strides
from dsa_kernels.verdict import Unsupported, Verdict

_COMBINE = Variant.of("kda.sm90.combine")
# As long as these many tokens take: one cut in `combine`, and two more launches.
_CUT_COST, _SPLIT_COST = 64, 128


def variants() -> list[Variant]:
    return [*itertools.starmap(_prefiller, itertools.product((False, True), repeat=2)), _COMBINE]


def variants_for(recipe: Recipe) -> list[Variant]:
    """Those of BF16 inputs with a safe gate."""
    return [_prefiller(recipe.is_invertible, not recipe.is_invertible), _COMBINE]


def can_implement(call: KdaCall, initial_state: Tensor | None) -> Verdict:
    if call.q.dtype != torch.bfloat16:
        return Unsupported(f"the Hopper kernel takes BF16, not {call.q.dtype}")
    if (widths := call.state_shape[1:]) != (WIDTH, WIDTH):
        return Unsupported(f"the Hopper kernel takes keys and values {WIDTH} wide, not {widths}")
    return not checks.needs_gradient(*call.tensors, initial_state) or backward.can_implement(call)


def scan(
    call: KdaCall,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    forward = functools.partial(_forward, call, cu_seqlens, initial_state, output_final_state, out)
    if checks.needs_gradient(*call.tensors, initial_state):
        return backward.tracked(forward, call, cu_seqlens, initial_state)
    return forward()


def _forward(
    call: KdaCall,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    (tokens, heads, _), device, recipe = call.out_shape, call.q.device, call.recipe
    boundaries = read_boundaries(call, cu_seqlens)
    sequences, longest = len(boundaries) - 1, max(b - a for a, b in itertools.pairwise(boundaries))
    span = _span(tokens, longest, driver.multiprocessors(device) // heads)
    cuts = _new_cuts((tokens - 1) // span, span, call)
    if out is None:
        out = workspace.allocate(call.out_shape, call.q.dtype, device)
    final_state = None
    if output_final_state:
        final_state = workspace.allocate((sequences, *call.state_shape), torch.float32, device)
    gate, beta = (x if x.dtype == torch.bfloat16 else x.float() for x in (call.gate, call.beta))
    if recipe.lower_bound is not None and not recipe.is_invertible:
        gate = log_decay_of(call)
    q, k, v, gate = map(chunked, (call.q, call.k, call.v, gate))
    p = Prefill(
        q=_rows(q, heads),
        k=_rows(k, heads),
        v=_rows(v, heads),
        gate=_rows(gate, heads),
        beta=_rows(beta, heads),
        beta_is_fp32=int(beta.dtype == torch.float32),
        beta_range=float(recipe.beta_range),
        a_log=_dense_floats(call.a_log),
        dt_bias=_dense_floats(call.dt_bias),
        bound_log2=(recipe.lower_bound or 0.0) / math.log(2),
        linear_gate=int(recipe.linear_gate),
        normalise=int(recipe.normalise),
        scale=call.scale,
        tokens=tokens,
        heads=heads,
        sequences=sequences,
        cu_seqlens=cu_seqlens,
        cu_seqlens_stride=strides(cu_seqlens, 1)[0],
        cuts=cuts,
        initial_states=_dense_floats(initial_state),
        final_states=final_state,
        out=out,
    )
    kernel = _prefiller(recipe.is_invertible, gate.dtype == torch.float32)
    if cuts.count:
        driver.run(kernel, device, (2 * cuts.count * heads, 1, 1), p._replace(out=None))
    if cuts.count > 1:
        driver.run(_COMBINE, device, (WIDTH // COMBINE_COLUMNS, heads, 1), Combine(cuts, heads))
    driver.run(kernel, device, ((cuts.count + sequences) * heads, 1, 1), p)
    return out, final_state


def _span(tokens: int, longest: int, blocks_per_head: int) -> int:
    """The distance between cuts, such that the first pass is one wave; all the tokens for none.

    That pass has a block for the first segment, none for the last and two for each other.
    """
    segments = (blocks_per_head + 3) // 2
    span = max(ceil_div(tokens, segments), math.isqrt(tokens * _CUT_COST // 2))
    span = ceil_div(span, CHUNK) * CHUNK
    return span if 2 * span + tokens // span * _CUT_COST + _SPLIT_COST < longest else tokens


def _new_cuts(count: int, span: int, call: KdaCall) -> Cuts:
    if count == 0:
        return Cuts(0, span, None, None, None)
    maps = workspace.allocate((2, count, *call.state_shape), torch.float32, call.q.device)
    return Cuts(
        count, span, maps[0], maps[1], workspace.allocate((count,), torch.int32, maps.device)
    )


def _rows(tensor: Tensor, heads: int) -> Rows:
    token_stride, head_stride = strides(tensor, 2)
    return Rows(tensor, token_stride, head_stride, heads // tensor.shape[1])


def _dense_floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


@functools.cache
def _prefiller(bounded: bool, fp32_gate: bool) -> Variant:
    return Variant.of("kda.sm90.prefill", bounded=bounded, fp32_gate=fp32_gate)

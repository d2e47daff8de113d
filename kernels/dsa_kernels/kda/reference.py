"""Kimi Delta Attention in plain PyTorch. `decode` is the recurrence as it is defined.

`scan` solves it a chunk at a time. Every decay is the exponential of a sum of gates, never of a
difference of running totals, so no decay is too strong and no gradient cancels. Autograd keeps one
state per chunk and recomputes the rest.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dsa_kernels.kda import slots as state_slots
from dsa_kernels.kda.call import LEAST_LINEAR_GATE, NORM_EPSILON, KdaCall, read_boundaries
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.precision import without_autocast

_CHUNK = 16


def scan(call: KdaCall, cu_seqlens: Tensor, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
    boundaries = read_boundaries(call, cu_seqlens)
    dtype = checks.statistics_dtype(call.q)
    if initial_state is None:
        initial_state = call.q.new_zeros((len(boundaries) - 1, *call.state_shape), dtype=dtype)
    states = list(initial_state.to(dtype))
    spans = [
        (sequence, min(_CHUNK, end - first))
        for sequence, (start, end) in enumerate(itertools.pairwise(boundaries))
        for first in range(start, end, _CHUNK)
    ]
    if not spans:
        return call.v.new_zeros(call.out_shape), initial_state.to(dtype, copy=True)

    outs = []
    with without_autocast(call.q.device):
        sizes = [size for _, size in spans]
        chunks = zip(*(x.transpose(0, 1).split(sizes, 1) for x in _prepared(call)), strict=True)
        for (sequence, _), chunk in zip(spans, chunks, strict=True):
            inputs = (*chunk, states[sequence])
            if any(x.requires_grad for x in inputs):
                out, states[sequence] = checkpoint(
                    _advance, *inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                out, states[sequence] = _advance(*inputs)
            outs.append(out.transpose(0, 1).to(call.v.dtype))
    return torch.cat(outs), torch.stack(states)


@torch.no_grad()
def decode(call: KdaCall, states: Tensor, slots: Tensor, out: Tensor) -> None:
    q, k, v, log_decay, beta = _prepared(call)
    state = state_slots.read(states, slots).to(q.dtype) * log_decay.exp()[..., None]
    update = beta * (v - (state * k[..., None]).sum(2))
    state += k[..., None] * update[:, :, None]
    state_slots.write(states, state, slots)
    found = state_slots.exists(states, slots)
    out.copy_((state * q[..., None]).sum(2).where(found[:, None, None], 0))


def log_of_linear_gate(gate: Tensor) -> Tensor:
    return gate.clamp(min=LEAST_LINEAR_GATE).log()


def log_decay_of(call: KdaCall) -> Tensor:
    recipe, gate = call.recipe, call.gate.to(checks.statistics_dtype(call.q))
    if recipe.linear_gate:
        gate = log_of_linear_gate(gate)
    if call.dt_bias is not None:
        gate = gate + call.dt_bias.to(gate.dtype)
    if call.a_log is not None:
        gate = gate * call.a_log.to(gate.dtype).exp()[:, None]
    return gate if recipe.lower_bound is None else recipe.lower_bound * gate.sigmoid()


def _prepared(call: KdaCall) -> tuple[Tensor, ...]:
    """Return scaled q, k, v, the log decay and beta, each [T, heads, width]."""
    recipe, dtype, heads = call.recipe, checks.statistics_dtype(call.q), call.gate.shape[1]
    q, k, v, beta = (x.to(dtype) for x in (call.q, call.k, call.v, call.beta))
    if recipe.normalise:
        q, k = (x * (x.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    if recipe.beta_range:
        beta = recipe.beta_range * beta.sigmoid()
    q, k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q * call.scale, k, v))
    return q, k, v, log_decay_of(call), beta[:, :, None]


def _advance(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Take [heads, chunk, width] inputs; return the chunk's outputs and the state after it."""
    order = torch.arange(q.shape[1], device=q.device)
    later = (order[:, None] > order)[:, :, None]
    # faded[h, i, j] is key j as it stands in the state after token i >= j.
    faded = log_decay[:, :, None].where(later, 0).cumsum(1).exp() * k[:, None]
    since_start = log_decay.cumsum(1).exp()
    overlaps = faded @ torch.stack([k, q], 3)
    updates = torch.linalg.solve_triangular(
        beta * overlaps[..., 0].tril(-1),
        beta * (v - (k * since_start) @ state),
        upper=False,
        unitriangular=True,
    )
    out = (q * since_start) @ state + overlaps[..., 1].tril() @ updates
    return out, since_start[:, -1, :, None] * state + faded[:, -1].mT @ updates

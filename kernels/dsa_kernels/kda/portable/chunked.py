"""Whole sequences through fla-core's `chunk_kda`, which also supplies the backward pass.

It lacks linear gates and more key heads than value heads, so PyTorch prepares those.
"""

import functools
import importlib.util

import torch
from torch import Tensor

from dsa_kernels.kda.call import KdaCall, read_boundaries
from dsa_kernels.kda.reference import log_of_linear_gate
from dsa_kernels.verdict import Unsupported, Verdict

_WIDEST_KEY = 256


def can_implement(call: KdaCall, initial_state: Tensor | None) -> Verdict:
    if not _has_fla():
        return Unsupported("fla-core is not installed; the extra dsa-backend[kda] has it")
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return Unsupported(f"the kernels take BF16 or FP16, not {call.q.dtype}")
    if call.q.shape[2] > _WIDEST_KEY:
        return Unsupported(f"the kernels take keys up to {_WIDEST_KEY} wide, not {call.q.shape[2]}")
    return True


def scan(
    call: KdaCall, cu_seqlens: Tensor, initial_state: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor | None]:
    from fla.ops.kda import chunk_kda

    heads, recipe, v = call.gate.shape[1], call.recipe, call.v
    read_boundaries(call, cu_seqlens)
    if v.shape[1] < heads:
        v = v.repeat_interleave(heads // v.shape[1], 1)
    gate = log_of_linear_gate(call.gate.float()) if recipe.linear_gate else call.gate
    out, state = chunk_kda(
        *(x[None] for x in (call.q, call.k, v, gate, call.beta)),
        scale=call.scale,
        initial_state=None if initial_state is None else initial_state.float(),
        output_final_state=output_final_state,
        cu_seqlens=None if cu_seqlens.shape[0] == 2 else cu_seqlens.contiguous(),
        use_qk_l2norm_in_kernel=recipe.normalise,
        use_beta_sigmoid_in_kernel=recipe.beta_range > 0,
        allow_neg_eigval=recipe.beta_range == 2,
        use_gate_in_kernel=recipe.lower_bound is not None,
        safe_gate=recipe.is_invertible,
        lower_bound=recipe.lower_bound,
        A_log=call.a_log,
        dt_bias=None if call.dt_bias is None else call.dt_bias.flatten(),
    )
    return out.squeeze(0), state


@functools.cache
def _has_fla() -> bool:
    return importlib.util.find_spec("fla") is not None

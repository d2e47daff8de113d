"""Gradients of the Hopper forward pass, from cuDNN's kernel, which is faster than fla-core's.

That kernel inverts decays, assumes beta below 1 and fuses no activation, so it serves only the
options that guarantee the first two, and fla-core's small kernels supply the third.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsa_kernels.kda.call import NORM_EPSILON, KdaCall
from dsa_kernels.verdict import Unsupported, Verdict

_RELEASE = "1.35."  # the backward operator is not part of cuDNN's stable interface
Results = tuple[Tensor, Tensor | None]


def can_implement(call: KdaCall) -> Verdict:
    if not call.recipe.is_invertible or call.recipe.beta_range != 1:
        return Unsupported(
            "cuDNN's backward pass needs a safe gate with a bound of at least -5, and the beta "
            "sigmoid without negative eigenvalues"
        )
    if call.q.shape != call.v.shape:
        return Unsupported("cuDNN's backward pass needs as many key heads as value heads")
    return _has_libraries()


@functools.cache
def _has_libraries() -> Verdict:
    try:
        import cudnn

        if not cudnn.__version__.startswith(_RELEASE):
            raise ImportError(f"its release is {cudnn.__version__}")
        importlib.import_module("cudnn.linear_attention.ops.kda")
        importlib.import_module("cudnn.linear_attention.cake.compiler").cuda_include_dirs()
        importlib.import_module("fla.ops.kda.gate")
    except Exception as error:  # also for a missing shared library or CUDA header
        return Unsupported(
            f"gradients need fla-core and nvidia-cudnn-frontend {_RELEASE}x: {error}"
        )
    return True


def tracked(
    forward: Callable[[], Results], call: KdaCall, cu_seqlens: Tensor, initial_state: Tensor | None
) -> Results:
    """Run `forward`, and keep only its inputs for the backward pass."""
    return _Scan.apply(forward, call.scale, call.recipe, cu_seqlens, initial_state, *call.tensors)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Results], *inputs: Any) -> Results:
        ctx.constants = inputs[:2]
        ctx.save_for_backward(*inputs[2:])
        return forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor, state_grad: Tensor | None) -> tuple[Any, ...]:
        cu_seqlens, initial_state, *tensors = ctx.saved_tensors
        leaves: Any = [None if x is None else x.detach().requires_grad_() for x in tensors]
        call = KdaCall(*leaves, *ctx.constants)
        with torch.enable_grad():
            activated = _activated(call)

        def transposed(states: Tensor | None) -> Tensor:
            """Given None, cuDNN would keep zeros for every shape of batch that it ever sees."""
            shape = len(cu_seqlens) - 1, *call.state_shape
            zeros = out_grad.new_zeros(shape, dtype=torch.float32)
            return zeros if states is None else zeros.copy_(states.mT)

        *grads, initial_grad, _, _ = torch.ops.cudnn.kimi_delta_attention_bwd(
            *(x.detach().contiguous() for x in (out_grad, *activated, cu_seqlens.int())),
            call.scale,
            initial_state=transposed(initial_state),
            d_final_state=transposed(state_grad),
            plan_name="kda_hopper_cuda",
        )
        torch.autograd.backward(activated, grads)
        found = (None if x is None else x.grad for x in leaves)
        return None, None, None, None, None if initial_state is None else initial_grad.mT, *found


def _activated(call: KdaCall) -> list[Tensor]:
    from fla.modules.norm.l2norm import l2norm
    from fla.ops.kda.gate import fused_kda_gate

    q, k = (l2norm(x, NORM_EPSILON) if call.recipe.normalise else x for x in (call.q, call.k))
    dt_bias = None if call.dt_bias is None else call.dt_bias.flatten()
    gate = fused_kda_gate(call.gate, call.a_log, dt_bias, call.recipe.lower_bound)
    return [q, k, call.v, gate, call.beta.float().sigmoid()]

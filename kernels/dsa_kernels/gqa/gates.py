"""Native Sparse Attention's sum of three results, each times its gate, rounded once."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.gqa.blocks import runs_in_triton
from dsa_kernels.runtime import checks, dispatch


@torch.library.custom_op("dsa::gated_sum", mutates_args=())
def gated_sum(a: Tensor, b: Tensor, c: Tensor, gates: Tensor, implementation: str | None) -> Tensor:
    """Of three [T, H, D], with `gates` [T, H, 3]."""
    out = a.new_empty(a.shape)
    if runs_in_triton(a, implementation):
        dispatch.portable("gqa").gated_sum(a, b, c, gates, out)
        return out
    x, y, z = gates.to(checks.statistics_dtype(a)).split(1, 2)
    return out.copy_((a * x).addcmul_(b, y).addcmul_(c, z))


@torch.library.custom_op("dsa::gated_sum_backward", mutates_args=())
def _backward_op(
    a: Tensor, b: Tensor, c: Tensor, gates: Tensor, out_grad: Tensor, implementation: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grads = _gradients(a, b, c, gates)
    if runs_in_triton(a, implementation):
        dispatch.portable("gqa").gated_sum_backward(a, b, c, gates, out_grad, grads)
        return grads
    out_grad = out_grad.to(checks.statistics_dtype(a))
    for n, branch in enumerate((a, b, c)):
        grads[n].copy_(out_grad * gates[:, :, n, None])
        grads[3][:, :, n] = (out_grad * branch).sum(2)
    return grads


@gated_sum.register_fake
def _fake_result(a: Tensor, *_: Any) -> Tensor:
    return a.new_empty(a.shape)


def _gradients(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, b, c, gates = (x.new_empty(x.shape) for x in inputs[:4])
    return a, b, c, gates


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.implementation = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward_op(*ctx.saved_tensors, out_grad, ctx.implementation), None)


_backward_op.register_fake(_gradients)
gated_sum.register_autograd(_backward, setup_context=_save_for_backward)

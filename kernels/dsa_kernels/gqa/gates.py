"""Native Sparse Attention's sum of three results, each times its gate, rounded once."""

from torch import Tensor

from dsa_kernels.gqa.blocks import runs_in_triton
from dsa_kernels.runtime import checks, dispatch
from dsa_kernels.runtime.library import Operator


def _sum(a: Tensor, b: Tensor, c: Tensor, gates: Tensor, implementation: str | None) -> Tensor:
    """Of three [T, H, D], with `gates` [T, H, 3]."""
    out = a.new_empty(a.shape)
    if runs_in_triton(a, implementation):
        dispatch.module("gqa", "portable.gates").gated_sum(a, b, c, gates, out)
        return out
    x, y, z = gates.to(checks.statistics_dtype(a)).split(1, 2)
    return out.copy_((a * x).addcmul_(b, y).addcmul_(c, z))


def _gradients(
    a: Tensor, b: Tensor, c: Tensor, gates: Tensor, implementation: str | None, out_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a_grad, b_grad, c_grad, gates_grad = (x.new_empty(x.shape) for x in (a, b, c, gates))
    grads = a_grad, b_grad, c_grad, gates_grad
    if runs_in_triton(a, implementation):
        dispatch.module("gqa", "portable.gates").gated_sum_backward(a, b, c, gates, out_grad, grads)
        return grads
    out_grad = out_grad.to(checks.statistics_dtype(a))
    for n, branch in enumerate((a, b, c)):
        grads[n].copy_(out_grad * gates[:, :, n, None])
        gates_grad[:, :, n] = (out_grad * branch).sum(2)
    return grads


gated_sum = Operator("dsa::gated_sum", _sum)
gated_sum.register_autograd(
    Operator("dsa::gated_sum_backward", _gradients), keep=lambda ctx, *everything: everything[:-1]
)

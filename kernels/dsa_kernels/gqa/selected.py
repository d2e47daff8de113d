"""Native Sparse Attention's selected branch, whose backward pass goes through the blocks."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.gqa.blocks import runs_in_triton
from dsa_kernels.gqa.ops import backward_op, gqa_sparse_attention
from dsa_kernels.runtime import checks, dispatch


@torch.library.custom_op("dsa::attend_to_blocks", mutates_args=())
def attend_to_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chosen: Tensor,
    ends: Tensor,
    scale: float,
    block: int,
    implementation: str | None,
) -> tuple[Tensor, Tensor]:
    """`gqa_sparse_attention` on whole blocks of rows. `chosen` is [T, G, K], and -1 pads it.

    The LSE has no gradient.
    """
    q, k, v = q.detach(), k.detach(), v.detach()
    return gqa_sparse_attention(
        q, k, v, chosen, scale, block=block, ends=ends, implementation=implementation
    )


@torch.library.custom_op("dsa::attend_to_blocks_backward", mutates_args=())
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chosen: Tensor,
    ends: Tensor,
    out: Tensor,
    lse: Tensor,
    out_grad: Tensor,
    scale: float,
    block: int,
    implementation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    results = out, lse, out_grad
    # Adding dQ atomically instead of dK and dV pays when a query has few heads for a block's keys.
    pays = q.shape[1] <= min(block, 32) * k.shape[1] and q.shape[2] <= 128
    in_any_order = not torch.are_deterministic_algorithms_enabled()
    if pays and in_any_order and runs_in_triton(q, implementation):
        run = dispatch.portable("gqa").backward_by_block
        return run(q, k, v, chosen, ends, *results, scale, block)
    inputs = q, k[:, None], v[:, None], chosen, None, ends
    grads = backward_op(*inputs, *results, torch.zeros_like(lse), scale, block, implementation)
    return grads[0], grads[1][:, 0], grads[2][:, 0]


@attend_to_blocks.register_fake
def _fake_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=checks.statistics_dtype(q))


@_backward_op.register_fake
def _fake_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:3])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:5], *output)


def _backward(ctx: Any, out_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward_op(*ctx.saved_tensors, out_grad, *ctx.options), *[None] * 5)


attend_to_blocks.register_autograd(_backward, setup_context=_save_for_backward)

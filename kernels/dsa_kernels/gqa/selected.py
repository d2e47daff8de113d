"""Native Sparse Attention's selected branch, whose backward pass goes through the blocks."""

import torch
from torch import Tensor

from dsa_kernels.gqa import ops
from dsa_kernels.gqa.blocks import runs_in_triton
from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.runtime import dispatch
from dsa_kernels.runtime.library import Attention, Operator


def attend_to_blocks(call: GqaCall, implementation: str | None) -> Tensor:
    """Attention to whole blocks of contiguous rows, with `ends` and a list for each KV head.

    -1 pads the lists. The LSE is left out, since this backward pass gives it no gradient.
    """
    return _attention(call, None, None, implementation)[0]


def _gradients(
    call: GqaCall, implementation: str | None, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    # Adding dQ atomically instead of dK and dV pays when a query has few heads for a block's keys.
    pays = call.group_size <= min(call.block, 32) and call.q.shape[2] <= 128
    in_any_order = not torch.are_deterministic_algorithms_enabled()
    if pays and in_any_order and runs_in_triton(call.q, implementation):
        return dispatch.module("gqa", "portable.by_block").backward(call, out, lse, dout)
    return ops.gradients(call, implementation, out, lse, dout, dlse)


_backward_op = Operator("dsa::attend_to_blocks_backward", _gradients)
_attention = Attention("attend_to_blocks", ops.attend, _backward_op, ("q", "k", "v"))

"""fla-core's Native Sparse Attention.

It leaves the window to FlashAttention-2, for which PyTorch's build stands in: the package
`flash-attn` has no wheels.
"""

from functools import partial

import torch
from torch import Tensor

from dsa_backend.bench.workload import Call, Peer
from dsa_backend.bench.workloads.nsa import NsaInputs


def peers(inputs: NsaInputs) -> list[Peer]:
    return [Peer("fla-core", partial(_prepare, inputs), inputs.shape.step == "forward")]


def _prepare(inputs: NsaInputs) -> Call:
    from fla.ops.nsa import parallel_nsa

    shape = inputs.shape

    def forward(*tokens: Tensor) -> Tensor:
        q, k, v, gates = (x[None] for x in tokens)
        compressed, selected, recent = gates.unbind(3)
        out = parallel_nsa(
            q, k, v, compressed, selected, block_counts=shape.blocks, block_size=shape.block
        )
        window = torch.ops.aten._flash_attention_forward(
            *(q, k, v, None, None, shape.tokens, shape.tokens),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            window_size_left=shape.window - 1,
            window_size_right=0,
        )[0]
        return out.addcmul(window, recent[..., None])[0]

    return inputs.call_of(forward)

"""The Triton kernels with which vLLM prefills MiniMax-M3 and Qwen4-Exp on Hopper."""

from functools import partial

import torch
from torch import Tensor

from dsa_backend.bench.workload import Call, Peer
from dsa_backend.bench.workloads.blocks import BlocksInputs


def peers(inputs: BlocksInputs) -> list[Peer]:
    return [Peer("vLLM", partial(_qwen if inputs.shape.is_gated else _minimax, inputs))]


def _minimax(x: BlocksInputs) -> Call:
    from vllm.models.minimax_m3.nvidia.ops.sparse_prefill import minimax_m3_sparse_attn

    shape, out = x.shape, torch.empty_like(x.q)
    starts, lengths, earlier = map(
        x.ends.new_tensor, ([0, shape.tokens], [shape.context], [shape.context - shape.tokens])
    )
    inputs = x.q, x.cache.transpose(1, 2), x.selected.transpose(0, 1), x.table

    def attend() -> Tensor:
        sizes = starts, lengths, earlier, shape.tokens, shape.kv_heads
        minimax_m3_sparse_attn(*inputs, *sizes, sm_scale=x.scale, output=out)
        return out

    return attend


def _qwen(x: BlocksInputs) -> Call:
    from vllm.models.qwen4_exp.nvidia.ops.qsa import qsa_sparse_paged_attention

    return partial(
        qsa_sparse_paged_attention,
        *(x.q, *x.cache.chunk(2, dim=3), x.selected, x.table, x.requests),
        use_prefill_config=True,
        out=torch.empty_like(x.q),
        output_gate=x.gate,
        positions=x.positions,
        compress_ratio=x.shape.block,
    )

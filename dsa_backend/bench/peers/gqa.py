"""What a user would run in place of grouped-query sparse attention, dense attention included."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsa_backend.bench import workload
from dsa_backend.bench.workload import Call, Peer
from dsa_backend.bench.workloads.gqa import SCALE, GqaInputs

DENSE_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "PyTorch flash": SDPBackend.FLASH_ATTENTION}


def peers(inputs: GqaInputs) -> list[Peer]:
    shape = inputs.shape
    positions = torch.arange(shape.context, device=inputs.q.device)
    if shape.step == "backward":
        # cuDNN aligns a causal mask with the first key. Without a mask, these are as many pairs.
        seen = positions[: shape.context - shape.tokens // 2]
        check = partial(inputs.check_queries, slots_of=lambda _: seen)
        prepare = partial(_dense_backward, inputs, len(seen))
        return [
            Peer(f"dense {name}", partial(prepare, backend), capturable=False, check=check)
            for name, backend in DENSE_BACKENDS.items()
        ]

    def causal_slots(query: int) -> Tensor:
        seen = positions[None, : shape.context - shape.tokens + query % shape.tokens + 1]
        return workload.slots_of(inputs.table, inputs.requests[query, None], seen)[0]

    check = partial(inputs.check_queries, slots_of=causal_slots)
    prepare = partial(_flash_attention_3, inputs)
    return [
        Peer("FlashAttention-3", partial(prepare, dense=False)),
        Peer("dense FlashAttention-3", partial(prepare, dense=True), check=check),
    ]


def _flash_attention_3(inputs: GqaInputs, *, dense: bool) -> Call:
    """Over the whole context, or else with each query as a request whose pages hold one token."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, k, v, shape = inputs.q, inputs.k, inputs.v, inputs.shape
    table, queries, length = inputs.table, shape.tokens, shape.context
    if not dense:
        k, v = (pages.flatten(0, 1)[:, None] for pages in (k, v))
        table, queries, length = inputs.slots(), 1, shape.k
    boundaries = torch.arange(0, len(q) + 1, queries, dtype=torch.int32, device=q.device)
    lengths = boundaries.new_full((len(table),), length)
    return lambda: flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        max_seqlen_q=queries,
        cu_seqlens_q=boundaries,
        max_seqlen_k=length,
        seqused_k=lengths,
        block_table=table,
        softmax_scale=SCALE,
        causal=True,
        fa_version=3,
    )


def _dense_backward(inputs: GqaInputs, keys: int, backend: SDPBackend) -> Call:
    q, k, v = inputs.leaves()
    leaves = q, *(x[:keys].detach().requires_grad_() for x in (k, v))
    q, k, v = (x[None].transpose(1, 2) for x in leaves)
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, scale=SCALE, enable_gqa=True
        )
    upstream = inputs.out_grad[None].transpose(1, 2)
    return lambda: torch.autograd.grad(out, leaves, upstream, retain_graph=True)

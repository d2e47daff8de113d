"""Other libraries' sparse attention on the benchmark's inputs.

Positions are translated to cache rows, and heads padded, before the clock starts.
"""

from functools import partial

import torch
from torch import Tensor

from dsa_backend.bench.workload import PAGE, Call, Peer
from dsa_backend.bench.workloads.attention import LATENT, SCALE, WIDTH, AttentionInputs

FLASHMLA_HEADS = 64
_CONVERTING_HEADS = 32  # from this many, vLLM's FP8 prefill converts the cache to BF16 first
_CUDNN_HEADS = (16, 32, 64, 96, 128)


def peers(inputs: AttentionInputs) -> list[Peer]:
    shape = inputs.shape
    if shape.cache == "fp8":
        if shape.decode or shape.heads < _CONVERTING_HEADS:
            return [Peer("FlashMLA FP8", partial(_flashmla_fp8, inputs))]
        return [Peer("FlashMLA after conversion", partial(_flashmla_converted, inputs))]
    found = [
        Peer("FlashMLA", partial(_flashmla, inputs, shape.heads)),
        Peer("FlashAttention-3", partial(_flash_attention_3, inputs)),
        Peer("FlashInfer", partial(_flashinfer, inputs)),
    ]
    if shape.decode and shape.heads < FLASHMLA_HEADS:
        found.append(Peer("FlashMLA padded", partial(_flashmla, inputs, FLASHMLA_HEADS)))
    # Without a graph, a decode step would measure cuDNN's Python.
    if not shape.decode and shape.heads in _CUDNN_HEADS:
        found.append(Peer("cuDNN", partial(_cudnn, inputs), capturable=False))
    return found


def _padded_queries(inputs: AttentionInputs, heads: int) -> Tensor:
    return torch.nn.functional.pad(inputs.q, (0, 0, 0, max(0, heads - inputs.shape.heads)))


def _flashmla(inputs: AttentionInputs, heads: int) -> Call:
    from vllm.v1.attention.ops import flashmla

    rows = inputs.pages.view(-1, 1, WIDTH)
    arguments = _padded_queries(inputs, heads), rows, inputs.slots()[:, None], SCALE
    lengths, real = inputs.lengths_if_short, inputs.shape.heads
    return lambda: flashmla.flash_mla_sparse_fwd(*arguments, topk_length=lengths)[0][:, :real]


def _flashmla_fp8(inputs: AttentionInputs) -> Call:
    from vllm.v1.attention.ops import flashmla

    # vLLM runs prefill through this decode kernel as one long request.
    batch = (len(inputs.table) if inputs.shape.decode else 1, -1)
    q = _padded_queries(inputs, FLASHMLA_HEADS).unflatten(0, batch)
    slots, plan = inputs.slots().unflatten(0, batch), flashmla.get_mla_metadata()[0]
    arguments = q, inputs.pages[:, :, None], None, None, LATENT, plan

    def call() -> Tensor:
        out, _ = flashmla.flash_mla_with_kvcache(
            *arguments, softmax_scale=SCALE, is_fp8_kvcache=True, indices=slots
        )
        return out.flatten(0, 1)[:, : inputs.shape.heads]

    return call


def _flashmla_converted(inputs: AttentionInputs) -> Call:
    from vllm import _custom_ops
    from vllm.v1.attention.ops import flashmla

    batch, per_request = len(inputs.table), inputs.table.shape[1] * PAGE
    rows = inputs.q.new_empty(batch * per_request, WIDTH)
    starts = torch.arange(batch, dtype=torch.int32, device=rows.device) * per_request
    lists = (inputs.indices + starts[inputs.requests, None]).where(inputs.indices >= 0, -1)

    def call() -> Tensor:
        _custom_ops.cp_gather_and_upconvert_fp8_kv_cache(
            inputs.pages, rows, inputs.table, starts, batch
        )
        arguments = inputs.q, rows[:, None], lists[:, None], SCALE
        return flashmla.flash_mla_sparse_fwd(*arguments, topk_length=inputs.lengths_if_short)[0]

    return call


def _flash_attention_3(inputs: AttentionInputs) -> Call:
    """Each query is a request whose pages hold one token."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, rows, slots = inputs.q, inputs.pages.view(-1, 1, 1, WIDTH), inputs.slots().clamp(min=0)
    boundaries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    return lambda: flash_attn_varlen_func(
        q=q[..., LATENT:],
        k=rows[..., LATENT:],
        v=rows[..., :LATENT],
        q_v=q[..., :LATENT],
        max_seqlen_q=1,
        cu_seqlens_q=boundaries,
        max_seqlen_k=inputs.shape.k,
        seqused_k=inputs.lengths,
        block_table=slots,
        softmax_scale=SCALE,
        causal=True,
        fa_version=3,
    )


def _flashinfer(inputs: AttentionInputs) -> Call:
    """As for FlashAttention-3, with the lists as a CSR page table."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    q, rows, shape = inputs.q, inputs.pages.view(-1, 1, WIDTH), inputs.shape
    boundaries = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    wrapper = BatchMLAPagedAttentionWrapper(
        q.new_zeros(256 << 20, dtype=torch.uint8), backend="fa3"
    )
    wrapper.plan(
        qo_indptr=boundaries,
        kv_indptr=torch.nn.functional.pad(inputs.lengths.cumsum(0), (1, 0)).int(),
        kv_indices=inputs.slots()[inputs.indices >= 0],
        kv_len_arr=inputs.lengths,
        num_heads=shape.heads,
        head_dim_ckv=LATENT,
        head_dim_kpe=WIDTH - LATENT,
        page_size=1,
        causal=False,
        sm_scale=SCALE,
        q_data_type=q.dtype,
        kv_data_type=rows.dtype,
    )
    arguments = *q.tensor_split([LATENT], 2), *rows.tensor_split([LATENT], 2)
    return lambda: wrapper.run(*arguments)


def _cudnn(inputs: AttentionInputs) -> Call:
    from cudnn import DSA

    arguments = inputs.q, inputs.pages.view(-1, WIDTH), inputs.slots()
    return lambda: DSA.sparse_attention_forward_wrapper(*arguments, softmax_scale=SCALE)["out"]

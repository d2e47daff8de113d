"""What vLLM runs for DeepSeek-V4's attention, with the lists made before the clock starts."""

from functools import partial

import torch
from torch import Tensor

from dsa_backend.bench.peers.attention import FLASHMLA_HEADS
from dsa_backend.bench.workload import PAGE, Call, Peer
from dsa_backend.bench.workloads.attention import LATENT, SCALE
from dsa_backend.bench.workloads.v4 import RATIO, V4Inputs


def peers(inputs: V4Inputs) -> list[Peer]:
    if inputs.shape.tokens == 1:
        decoders = {"FlashMLA FP8": _decode, "vLLM's unpadded kernel": _decode_unpadded}
        return [Peer(name, partial(prepare, inputs)) for name, prepare in decoders.items()]
    return [Peer("FlashMLA after conversion", partial(_prefill, inputs))]


def _padded(inputs: V4Inputs) -> tuple[Tensor, Tensor]:
    padding, pad = -inputs.shape.heads % FLASHMLA_HEADS, torch.nn.functional.pad
    return pad(inputs.q, (0, 0, 0, padding)), pad(inputs.sink, (0, padding))


def _decode(inputs: V4Inputs) -> Call:
    from vllm.v1.attention.ops import flashmla

    (q, sink), (selected, recent) = _padded(inputs), inputs.slots()
    plan = flashmla.get_mla_metadata()[0]
    return lambda: flashmla.flash_mla_with_kvcache(
        *(q[:, None], inputs.window.pages[:, :, None], None, None, LATENT, plan),
        softmax_scale=SCALE,
        is_fp8_kvcache=True,
        indices=recent[:, None],
        attn_sink=sink,
        extra_k_cache=inputs.pages[:, :, None],
        extra_indices_in_kvcache=selected[:, None],
    )[0][:, 0, : inputs.shape.heads]


def _decode_unpadded(inputs: V4Inputs) -> Call:
    """DeepSeek-V4.1's kernel, which vLLM has from 0.36 and can point at V4's records."""
    from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla import sparse_mla

    out, (selected, recent) = torch.empty_like(inputs.q), inputs.slots()
    caches = [
        argument
        for pages, slots in ((inputs.window.pages, recent), (inputs.pages, selected))
        for argument in (pages, slots.int(), torch.full_like(inputs.requests, slots.shape[1]))
    ]

    def call() -> Tensor:
        sparse_mla(inputs.q, *caches, inputs.sink, SCALE, None, None, out, v4_records=True)
        return out

    return call


def _prefill(inputs: V4Inputs) -> Call:
    from vllm.models.deepseek_v4.common.ops.cache_utils import dequantize_and_gather_k_cache
    from vllm.v1.attention.ops import flashmla

    shape, window, (q, sink) = inputs.shape, inputs.window, _padded(inputs)
    compressed, spanned = shape.context // RATIO, shape.tokens + shape.window - 1
    rows = q.new_empty(shape.batch, compressed + spanned, LATENT)
    recent = inputs.recent() - (shape.context - spanned) + compressed
    lists = torch.cat([inputs.indices, recent], 1) + inputs.requests[:, None] * rows.shape[1]
    contexts, counts, spans = (
        lists.new_full((shape.batch,), size) for size in (shape.context, compressed, spanned)
    )

    def call() -> Tensor:
        dequantize_and_gather_k_cache(rows, inputs.pages, counts, None, inputs.table, PAGE, 0)
        dequantize_and_gather_k_cache(
            rows, window.pages, contexts, spans, window.block_table, PAGE, compressed
        )
        arguments = q, rows.view(-1, 1, LATENT), lists[:, None], SCALE
        return flashmla.flash_mla_sparse_fwd(*arguments, attn_sink=sink)[0][:, : shape.heads]

    return call

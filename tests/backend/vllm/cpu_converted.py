"""What converted models need on a CPU, and a trace of what each query attended to."""

import contextlib
import os
import pickle
from unittest import mock

import torch
from torch.nn import functional
from vllm import ModelRegistry
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.models import qwen3_moe

from dsa_backend import serving
from dsa_backend.vllm.converted import attention, models
from dsa_backend.vllm.support import CONVERTED_MODELS


def _traced(segments, q, k_pages, v_pages, indices, *rest, stock=serving.attend_grouped, **options):
    """Note each row's position, first query head, selection, and its own cached key and value."""
    for segment in segments:
        positions = (segment.ends - 1).clamp(min=0).long()
        size = k_pages.shape[1]
        address = segment.block_table[segment.requests, positions // size], positions % size
        cached = [x.view(torch.uint8)[address].view(x.dtype) for x in (k_pages, v_pages)]
        is_listed = torch.arange(indices.shape[1]) < segment.lengths[:, None]
        selected = indices[segment.rows].where(is_listed, -1)
        fields = (positions, q[segment.rows, 0].float(), selected, *(x.float() for x in cached))
        with open(os.environ["DSA_TEST_TRACE"], "ab", buffering=0) as trace:
            trace.write(pickle.dumps([field.numpy() for field in fields]))
    return stock(segments, q, k_pages, v_pages, indices, *rest, **options)


def _mix_experts(block, x):
    routed = block.experts.routed_experts
    scores = (x @ block.gate.weight.T).softmax(1)
    best = scores.topk(2)
    shares = torch.zeros_like(scores).scatter(1, best.indices, best.values)
    gate, up = torch.einsum("th,eih->tei", x, routed.w13_weight).chunk(2, dim=2)
    hidden = functional.silu(gate) * up * shares[..., None]
    return tensor_model_parallel_all_reduce(torch.einsum("tei,ehi->th", hidden, routed.w2_weight))


def _pretends_to_capture(stock=attention._uses_side_stream):
    """With DSA_TEST_SIDE_STREAM, every step does its work in the order of a full graph."""
    if not os.environ.get("DSA_TEST_SIDE_STREAM") or get_forward_context().attn_metadata is None:
        return stock()
    print("ran a side stream")
    attention._side_stream = torch.cuda.current_stream = mock.Mock()
    torch.cuda.stream = contextlib.nullcontext
    return True


for name in CONVERTED_MODELS:
    ModelRegistry.register_model(name, getattr(models, name))

serving.attend_grouped = _traced
attention._uses_side_stream = _pretends_to_capture
qwen3_moe.Qwen3MoeSparseMoeBlock.forward = _mix_experts
experts.select_unquantized_moe_backend = lambda moe_config: (None, None)
experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda method, layer: None

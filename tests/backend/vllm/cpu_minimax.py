"""What vLLM's MiniMax-M3 needs on a CPU.

Its indexer's Triton kernels are slow to interpret, so they run only with DSA_TEST_STOCK_KERNELS.
"""

import itertools
import os

import torch
from torch.nn import functional
from vllm import ModelRegistry
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.models.minimax_m3.common import indexer
from vllm.models.minimax_m3.common.ops import index_topk
from vllm.models.minimax_m3.nvidia import model, mtp
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from dsa_backend.vllm.blocks import minimax
from tests.backend.vllm.cpu_math import (
    WithoutBf16,
    attend_to,
    check_close,
    gemma_norm,
    rotate,
    write_rows,
)

_WIDTH = _BLOCK = 128


def _norm(layer, x, residual=None, mxfp8=False):
    total = x if residual is None else x + residual
    out = gemma_norm(total, layer.weight, layer.variance_epsilon)
    return out if residual is None else (out, total)


def _prepare(
    qkv, q_weight, k_weight, angles, positions, heads, kv_heads, turned, epsilon, *sparse, **_
):
    def finish(x, weight):
        x[:] = gemma_norm(x, weight, epsilon)
        x[..., :turned] = rotate(x[..., :turned], angles[positions], interleaved=False)
        return x

    rows = qkv.view(len(qkv), -1, _WIDTH)
    q, k, v, index = rows.tensor_split([heads, heads + kv_heads, heads + 2 * kv_heads], dim=1)
    finish(q, q_weight)
    finish(k, k_weight)
    if sparse:
        *weights, _, slots, index_slots, cache, index_cache, _, q_out, index_q_out, _ = sparse
        index_q, index_k = map(finish, (index[:, :-1], index[:, -1:]), weights)
        q_out[:], index_q_out[:] = q.flatten(1), index_q.flatten(1)
        write_rows(cache, slots, k, v)
        write_rows(index_cache[:, None], index_slots, index_k, index_k[..., :0])


def _requests(starts, lengths):
    """Each request's number, its rows of the step, and which keys each of them sees."""
    for request, length in enumerate(lengths.tolist()):
        rows = slice(*starts[request : request + 2].tolist())
        ends = torch.arange(length - (rows.stop - rows.start), length) + 1
        yield request, rows, torch.arange(length) < ends[:, None]


def _select(layer, q, cache, table, starts, lengths, out):
    for request, rows, seen in _requests(starts, lengths):
        keys = cache[table[request]].flatten(0, 1)[: seen.shape[1]]
        scores = (q[rows] @ keys.T).masked_fill(~seen[:, None], -torch.inf)
        blocks = max(-(-len(keys) // _BLOCK), layer.topk_blocks)
        scores = functional.pad(scores, (0, blocks * _BLOCK - len(keys)), value=-torch.inf)
        scores = scores.unflatten(2, (blocks, _BLOCK)).amax(3)
        scores[range(len(seen)), :, (seen.sum(1) - 1) // _BLOCK] = torch.inf
        best = scores.topk(layer.topk_blocks)
        out[rows] = best.indices.where(best.values > -torch.inf, -1)


def _index(layer, q, stock=indexer.MiniMaxM3IndexerTritonImpl.forward):
    if os.environ.get("DSA_TEST_STOCK_KERNELS"):
        return stock(layer, q)
    step = indexer.get_forward_context().attn_metadata[layer.index_cache.prefix]
    q, out = q.unflatten(1, (-1, _WIDTH)), layer.topk_indices_buffer
    cache, first = layer.index_cache.kv_cache, step.num_decode_tokens
    if (part := step.decode) is not None:
        starts = torch.arange(step.num_decodes + 1) * part.decode_query_len
        _select(layer, q, cache, part.block_table, starts, part.seq_lens, out)
    if (part := step.prefill) is not None:
        _select(layer, q, cache, part.block_table, first + part.cu_seqlens_q, part.seq_lens, out)


def _checked(impl, layer, q, cache, out, stock=minimax.Implementation.forward):
    stock(impl, layer, q, cache, out)
    if not os.environ.get("DSA_TEST_CHECK_LAYERS"):
        return out
    batch = indexer.get_forward_context().attn_metadata[layer.layer_name].batch
    queries, outputs = (x.view(len(x), layer.num_kv_heads, -1, _WIDTH) for x in (q, out))
    for request, rows, seen in _requests(batch.query_start_loc, batch.seq_lens):
        table, tokens = batch.block_table_tensor[request], torch.arange(seen.shape[1])
        for row, head in itertools.product(range(rows.start, rows.stop), range(cache.shape[1])):
            is_listed = torch.isin(tokens // _BLOCK, layer.topk_indices_buffer[row, head])
            own = tokens[is_listed & seen[row - rows.start]]
            wanted = attend_to(queries[row, head], cache[:, head, None], table, own)
            check_close(outputs[row, head], wanted)
    print(f"checked {layer.layer_name}")
    return out


def _write_dense(impl, layer, k, v, cache, slots):
    write_rows(cache, slots, k, v)


def _attend_densely(impl, layer, q, k, v, cache, step, output, **_):
    if step is None:
        return output.zero_()
    if cache.dtype == torch.uint8:
        cache = cache.view(torch.float8_e4m3fn).float()
    for request, rows, seen in _requests(step.query_start_loc, step.seq_lens):
        pages = cache[step.block_table[request]].transpose(0, 1).flatten(1, 2)
        k, v = pages[:, : seen.shape[1]].chunk(2, dim=2)
        output[rows] = functional.scaled_dot_product_attention(
            q[rows].transpose(0, 1), k, v, seen, enable_gqa=True
        ).transpose(0, 1)
    return output


for name in ("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"):
    ModelRegistry.register_model(name, getattr(model, name))
ModelRegistry.register_model("MiniMaxM3MTP", mtp.MiniMaxM3MTP)
minimax.Implementation.forward = _checked
indexer.torch = WithoutBf16(torch)
indexer.MiniMaxM3IndexerTritonImpl.forward = _index
for kernel in (index_topk._topk_index_kernel, index_topk._topk_index_partial_kernel):
    del kernel.fn.configs[:-1]  # there is no GPU to tune on
model.MiniMAXGemmaRMSNorm.forward = _norm
model.ops.fused_minimax_m3_qknorm_rope_kv_insert = _prepare
# Only the draft layer has experts here, and nothing compares its drafts.
model.MiniMaxM3MoE.forward = lambda block, x: block.shared_experts(x)
experts.select_unquantized_moe_backend = lambda moe_config: (None, None)
experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda method, layer: None
TritonAttentionImpl.do_kv_cache_update = _write_dense
TritonAttentionImpl.forward = _attend_densely

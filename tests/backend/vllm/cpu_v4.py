"""PyTorch stand-ins for the GPU-only operators of vLLM's DeepSeek-V4.

They cover hyper-connections, experts, the output projection, and the preparation of queries and
window keys. vLLM's own Triton compressors write the compressed pages.
"""

import torch
from torch.nn import functional
from vllm import ModelRegistry
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.nvidia import flashmla, model, mtp

from dsa_kv_cache import write_latent
from tests.backend.vllm.cpu_math import (
    normalise,
    normalise_both,
    quantise_queries,
    read_streams,
    rotate,
    write_streams,
)


def _rotate_tail(x, cos_sin):
    return torch.cat((x[..., :-64], rotate(x[..., -64:], cos_sin, interleaved=True)), dim=-1)


def _write_window(q, kv, pages, slots, positions, angles, heads, epsilon, page_size):
    assert heads == q.shape[1], "the heads are padded"
    rows = _rotate_tail(kv[:, None], angles[positions])[: len(slots), 0]
    write_latent(pages.unflatten(1, (page_size, 584)), rows.bfloat16(), None, slots)
    return _rotate_tail(normalise(q, epsilon), angles[positions])


def _prepare_index_queries(positions, q, angles, weights, softmax_scale, head_scale, use_fp4):
    return quantise_queries(
        _rotate_tail(q, angles[positions]), weights * softmax_scale * head_scale
    )


def _project_output(layer, out, positions):
    cos, sin = layer.rotary_emb.cos_sin_cache[positions].chunk(2, dim=-1)
    groups = _rotate_tail(out, torch.cat((cos, -sin), dim=-1)).view(
        len(out), layer.n_local_groups, -1
    )
    weight = layer.wo_a.weight.unflatten(0, (layer.n_local_groups, -1))
    return layer.wo_b(torch.einsum("tgi,goi->tgo", groups, weight).flatten(1))


def _open_streams(x, mixer, *arguments, **options):
    streams = x[:, None].expand(-1, mixer.shape[1] // x.shape[1], -1)
    return streams, *read_streams(streams, mixer, *arguments, **options)


def _write_and_read_streams(x, streams, write, carry, *arguments, **options):
    streams = write_streams(x, streams, write, carry)
    return streams, *read_streams(streams, *arguments, **options)


def _close_streams(streams, mixer, scale, base, rms_eps, eps):
    read = (normalise(streams.flatten(1), rms_eps) @ mixer.T * scale + base).sigmoid() + eps
    return torch.einsum("ts,tsh->th", read, streams)


def _mix_experts(block, x, token_ids, _=None):
    gate, routed = block.gate, block.experts.routed_experts
    scores = functional.softplus(x @ gate.weight.T).sqrt()
    if gate.tid2eid is None:
        chosen = (scores + gate.e_score_correction_bias).topk(block.n_activated_experts).indices
    else:
        chosen = gate.tid2eid[token_ids].long()
    shares = functional.normalize(scores.gather(1, chosen), p=1) * block.routed_scaling_factor
    shares = torch.zeros_like(scores).scatter_add_(1, chosen, shares)
    hidden = block.shared_experts.act_fn(torch.einsum("th,eih->tei", x, routed.w13_weight))
    mixed = torch.einsum("tei,ehi->th", hidden * shares[..., None], routed.w2_weight)
    return tensor_model_parallel_all_reduce(mixed + block.shared_experts(x))


ModelRegistry.register_model("DeepseekV4ForCausalLM", model.DeepseekV4ForCausalLM)
ModelRegistry.register_model("DeepSeekV4MTPModel", mtp.DeepSeekV4MTP)

torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = _write_window
attention.fused_q_kv_rmsnorm = normalise_both
attention.fused_indexer_q_rope_quant = _prepare_index_queries
flashmla.compute_fp8_einsum_recipe = lambda: (None, None)
flashmla.DeepseekV4FlashMLAAttention._o_proj = _project_output

model.mhc_pre_tilelang = read_streams
model.mhc_pre_broadcast_tilelang = _open_streams
model.mhc_fused_post_pre_tilelang = _write_and_read_streams
model.mhc_fused_post_pre_tilelang_reuse_residual = _write_and_read_streams
model.mhc_post_tilelang = mtp.mhc_post_tilelang = write_streams
model.hc_head_fused_kernel_tilelang = mtp.hc_head_fused_kernel_tilelang = _close_streams

model.DeepseekV4MoE.forward = _mix_experts
experts.select_unquantized_moe_backend = lambda moe_config: (None, None)
experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda method, layer: None

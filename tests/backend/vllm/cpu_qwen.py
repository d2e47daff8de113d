"""What vLLM's Qwen4-Exp needs on a CPU, in FP32.

The kernel that writes its caches and pools its index keys runs in the interpreter.
"""

import itertools
import os

import torch
import triton.language as tl
from torch.nn import functional
from transformers.models.qwen4_exp.modeling_qwen4_exp import torch_recurrent_gated_delta_rule
from vllm import ModelRegistry
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.models.qwen4_exp.nvidia import hyperconnection, model, mtp, qsa, qsa_indexer
from vllm.models.qwen4_exp.nvidia.ops import qsa_prepare

from dsa_backend.vllm.blocks import qwen
from tests.backend.vllm.cpu_math import WithoutBf16, attend_to, check_close, gemma_norm


def _norm_streams(x, weight, epsilon, streams):
    rows = x.unflatten(1, (streams, -1))
    return gemma_norm(rows, weight.view(streams, -1), epsilon).flatten(1)


def _combine(x, update, logits, streams):
    shares = 1 if logits is None else 2 * (logits / streams).sigmoid()[..., None]
    return (x.unflatten(1, (streams, -1)) + shares * update[:, None]).flatten(1)


def _combine_and_norm(x, update, logits, weight, epsilon, streams):
    x = _combine(x, update, logits, streams)
    return x, _norm_streams(x, weight, epsilon, streams)


def _mix_streams(x, logits, streams):
    return (x * logits.sigmoid()).unflatten(1, (streams, -1)).mean(1)


def _mix_experts(block, x):
    routed = block.experts.routed_experts
    best = (x @ block.gate.weight.T).topk(2)
    shares = x.new_zeros(len(x), len(block.gate.weight))
    shares.scatter_(1, best.indices, best.values.softmax(1))
    gate, up = torch.einsum("th,eih->tei", x, routed.w13_weight).chunk(2, dim=2)
    hidden = functional.silu(gate) * up * shares[..., None]
    out = torch.einsum("tei,ehi->th", hidden, routed.w2_weight) + block.shared_expert(x)
    return tensor_model_parallel_all_reduce(out)


def _delta_rule(layer, x):
    """With its states in vLLM's cache, where they lie over pages that attention does not own."""
    step = get_forward_context().attn_metadata
    if step is None or layer.num_spec:  # no run that speculates is compared with transformers
        return torch.zeros_like(x)
    step, heads = step[layer.prefix], len(layer.A_log)
    qkvz, (b, a) = layer.in_proj_qkvz(x)[0], layer.in_proj_ba(x)[0].chunk(2, dim=1)
    qkv, z = qkvz.tensor_split([len(layer.conv1d.weight)], dim=1)
    decay = -layer.A_log.exp() * functional.softplus(a + layer.dt_bias)
    out, z = z.new_zeros(len(x), heads, layer.head_v_dim), z.unflatten(1, (heads, -1))
    for request, bounds in enumerate(itertools.pairwise(step.non_spec_query_start_loc.tolist())):
        rows, slot = slice(*bounds), int(step.non_spec_state_indices_tensor[request])
        recent, state = (cache[slot] for cache in layer.kv_cache)
        if step.has_initial_state is not None and not step.has_initial_state[request]:
            recent.zero_()
            state.zero_()
        inputs = torch.cat((recent, qkv[rows]))
        recent[:] = inputs[-len(recent) :]
        mixed = functional.conv1d(inputs.T, layer.conv1d.weight, groups=inputs.shape[1]).T
        mixed = functional.silu(mixed).unflatten(1, (-1, layer.head_k_dim))[None]
        q, k, v = *mixed[:, :, :-heads].chunk(2, dim=2), mixed[:, :, -heads:]
        out[rows], state[:] = torch_recurrent_gated_delta_rule(
            *(q, k, v, decay[None, rows], b[None, rows].sigmoid(), state[None]),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    return layer.out_proj(layer.norm.forward_native(out, z).flatten(1))[0]


def _build_attention(layer, *, stock=qsa.Qwen4ExpQSAAttention.__init__, **options):
    stock(layer, **options)
    layer.use_fused_qsa_prepare = True  # as on a GPU


def _checked(impl, layer, q, cache, step, out, *, stock=qwen.Implementation.forward, **inputs):
    stock(impl, layer, q, cache, step, out, **inputs)
    if not os.environ.get("DSA_TEST_CHECK_LAYERS"):
        return
    size, tables = layer.indexer.compress_ratio, step.batch.block_table_tensor
    for row, end in enumerate((inputs["positions"] + 1).tolist()):
        blocks = inputs["block_indices"][row, : end // size]
        tokens = (blocks[:, None] * size + torch.arange(size)).flatten()
        tokens = torch.cat((tokens, torch.arange(end - end % size, end)))
        wanted = attend_to(q[row], cache, tables[inputs["token_to_req"][row]], tokens)
        check_close(out[row], wanted * inputs["output_gate"][row].view_as(wanted).sigmoid())
    print(f"checked {layer.layer_name}{' again' * layer.indexer.skip_topk}")


for name in ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"):
    ModelRegistry.register_model(name, getattr(model, name))
ModelRegistry.register_model("Qwen4ExpMTP", mtp.Qwen4ExpMTP)
model.torch = mtp.torch = qsa.torch = qsa_indexer.torch = WithoutBf16(torch)
model.request_hc_down_silu_warmup = lambda *sizes: None
qsa_prepare.language, qsa_prepare.tl = tl, WithoutBf16(tl)  # the interpreter looks for the former
qsa.Qwen4ExpQSAAttention.__init__ = _build_attention
qwen.Implementation.forward = _checked
hyperconnection.grouped_gemma_rmsnorm = _norm_streams
hyperconnection.hc_combine = _combine
hyperconnection.hc_combine_norm = _combine_and_norm
hyperconnection.hc_gate_mix = _mix_streams
hyperconnection.hc_silu = lambda x, streams: functional.silu(x / streams)
model.QwenGatedDeltaNetAttention.forward = lambda layer, hidden_states: _delta_rule(
    layer, hidden_states
)
model.Qwen4ExpSparseMoeBlock.forward = _mix_experts
model.Qwen4ExpSparseMoeBlock._run_shared_expert_outside_moe = lambda block, config: False
experts.select_unquantized_moe_backend = lambda moe_config: (None, None)
experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda method, layer: None

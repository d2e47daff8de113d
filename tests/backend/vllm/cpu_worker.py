"""The worker of `cpu_platform`, and the few changes that the GPU model needs on a CPU."""

# ruff: noqa: I001 (the CPU worker patches PyTorch, so it comes first)
from vllm.v1.worker.cpu_worker import CPUWorker

import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP
from vllm.v1.worker.gpu_worker import Worker

# Given a class, vLLM starts no process to inspect it.
ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)
ModelRegistry.register_model("DeepseekV32ForCausalLM", DeepseekV32ForCausalLM)
ModelRegistry.register_model("GlmMoeDsaForCausalLM", DeepseekV32ForCausalLM)
ModelRegistry.register_model("DeepseekV32MTPModel", DeepseekV32MTP)


class InterpretedWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        Worker.__init__(self, *arguments, **options)  # CPUWorker's own calls native code
        self.parallel_config.disable_custom_all_reduce = True
        torch.cuda.is_current_stream_capturing = lambda: False
        attention.fused_q = _prepare_queries
        attention.shard_q = _announced("token-sharded step", attention.shard_q)
        impl = SparseMLACommonImpl
        impl.forward_mha = _announced("dense prefill", impl.forward_mha)


def _announced(name, function):
    """Show in the log which paths a run took."""

    def announced(*arguments, **options):
        print(f"ran a {name}")
        return function(*arguments, **options)

    return announced


def _prepare_queries(
    positions,
    q_rope,
    angles,
    index_q,
    index_angles,
    q_latent,
    q_scale,
    weights,
    softmax_scale,
    head_scale,
    *,
    has_indexer,
    index_rope_interleave,
    quantize_mqa,
):
    """vLLM's `fused_q` in PyTorch: with a program per head, it is too slow to interpret."""
    assert not quantize_mqa
    q_rope = _rotate(q_rope, angles[positions], interleaved=True).to(q_rope.dtype)
    if not has_indexer:
        return None, None, q_rope
    rotated = _rotate(index_q[..., :64], index_angles[positions], index_rope_interleave)
    index_q = torch.cat((rotated, index_q[..., 64:].float()), dim=-1)
    scale = (index_q.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
    quantised = (index_q / scale[..., None]).to(torch.float8_e4m3fn)
    return quantised, weights.float() * scale * softmax_scale * head_scale, q_rope


def _rotate(x, cos_sin, interleaved):
    cos, sin = cos_sin.float()[:, None].chunk(2, dim=-1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)

"""What vLLM's GLM without RoPE needs on a CPU, and in FP32.

Its convolution, its recurrent kernel and its copies of states run in the interpreter.
"""

import dataclasses

import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import mla
from vllm.models.glm5next.common import attention, kda, model, mtp
from vllm.models.glm5next.nvidia.ops.third_party.kda import fused_recurrent
from vllm.models.glm5next.nvidia.specialized_decode.runtime.decode import is_decode

from tests.backend.vllm import cpu_hybrid, cpu_math


def _build_indexer(self, *arguments, stock=attention.Indexer.__init__, **options):
    stock(self, *arguments, **options)
    self.index_kpool_compress_gate.data = self.index_kpool_compress_gate.data.float()


def _describe_rings(self, config, stock=attention.Glm5NextTailCache.get_kv_cache_config):
    layer = stock(self, config)
    return dataclasses.replace(layer, spec=dataclasses.replace(layer.spec, dtype=torch.float32))


def _prepare_queries(q, stock=attention.fwht128_quant_fp8):
    """vLLM's kernel takes only BF16. The first head shows that both turn a query alike."""
    turned, (codes, scales) = cpu_math.hadamard(q), stock(q[:1].bfloat16())
    assert (codes.float() * scales - turned[:1]).norm() <= 0.05 * turned[:1].norm()
    codes, scales = cpu_math.quantise_queries(turned, torch.ones(len(q)))
    return codes, scales[:, None]


def _forward(self, input_ids, positions, *rest, stock=model.Glm5NextModel.forward, **options):
    """Ask what decides, on a GPU, whether vLLM fuses the other layers' decode."""
    if step := get_forward_context().attn_metadata:
        for each in (1, 4):
            if all(is_decode(metadata, each, len(positions)) for metadata in step.values()):
                print(f"ran a step that vLLM would fuse, with {each} tokens a request")
    return stock(self, input_ids, positions, *rest, **options)


def _read_streams(layer, streams, mixer, scale, base, **norm):
    constants = (layer.rms_norm_eps, layer.hc_eps, None, layer.mhc_post_mult_value)
    rounds = layer.mhc_sinkhorn_iterations
    return cpu_math.read_streams(streams, mixer, scale, base, *constants, rounds, **norm)


def _write_and_read_streams(layer, x, streams, write, carry, *arguments, **options):
    streams = cpu_math.write_streams(x, streams, write, carry)
    return streams, *_read_streams(layer, streams, *arguments, **options)


for name in ("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"):
    ModelRegistry.register_model(name, getattr(model, name))
ModelRegistry.register_model("Glm5NextMTPModel", mtp.Glm5NextMTP)

cpu_hybrid.interpret(kda, fused_recurrent)
attention.Indexer.__init__ = _build_indexer
attention.Glm5NextTailCache.get_kv_cache_config = _describe_rings
attention.fwht128_quant_fp8 = _prepare_queries
mla.fused_q_kv_rmsnorm = cpu_math.normalise_both
model.Glm5NextModel.forward = _forward
model.Glm5NextDecoderLayer.hc_pre = _read_streams
model.Glm5NextDecoderLayer.hc_post = staticmethod(cpu_math.write_streams)
model.Glm5NextDecoderLayer.hc_fused_post_pre = _write_and_read_streams

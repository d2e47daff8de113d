"""The worker of `cpu_platform`, and the few changes that the GPU model needs on a CPU."""

# ruff: noqa: I001 (the CPU worker patches PyTorch, so it comes first)
from vllm.v1.worker.cpu_worker import CPUWorker

import ctypes
import dataclasses
import functools
import importlib
import itertools
import os
import sys

import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.sparse_mla_attention import SparseMLACommonImpl
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.utils import KVBlockZeroer

from dsa_backend import serving
from dsa_backend.vllm.support import CONVERTED_MODELS
from tests.backend.vllm import cpu_fp8, cpu_trace  # noqa: F401 (it registers itself)

# Given a class, vLLM starts no process to inspect it.
ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)
ModelRegistry.register_model("DeepseekV32ForCausalLM", DeepseekV32ForCausalLM)
ModelRegistry.register_model("GlmMoeDsaForCausalLM", DeepseekV32ForCausalLM)
ModelRegistry.register_model("DeepseekV32MTPModel", DeepseekV32MTP)
ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)

_STAND_INS = dict.fromkeys(CONVERTED_MODELS, "cpu_converted") | {
    "DeepseekV4ForCausalLM": "cpu_v4",
    "Glm5NextForCausalLM": "cpu_pooled",
    "Glm5NextForConditionalGeneration": "cpu_pooled",
    "HYV4ForCausalLM": "cpu_hunyuan",
    "HYV4VLForConditionalGeneration": "cpu_hunyuan_vision",
    "PixtralForConditionalGeneration": "cpu_mistral",
    "KimiK31ForConditionalGeneration": "cpu_kimi",
    "MiniMaxM3SparseForCausalLM": "cpu_minimax",
    "MiniMaxM3SparseForConditionalGeneration": "cpu_minimax",
    "MistralLarge4ForCausalLM": "cpu_mistral",
    "Qwen4ExpForCausalLM": "cpu_qwen",
    "Qwen4ExpForConditionalGeneration": "cpu_qwen",
}


def load_stand_ins(architecture):
    """The other models are slow to import, so only their own runs do."""
    if architecture in _STAND_INS:
        importlib.import_module(f"{__package__}.{_STAND_INS[architecture]}")


class InterpretedWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        Worker.__init__(self, *arguments, **options)  # CPUWorker's own calls native code
        load_stand_ins(self.model_config.architecture)
        self.parallel_config.disable_custom_all_reduce = True
        # These two kernels have nothing to do with attention, and are slow to interpret.
        KVBlockZeroer.zero_block_ids = _zero_blocks
        logprob.compute_token_logprobs = _log_probabilities
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.get_device_capability = lambda device: (9, 0)  # a dense draft's writer asks
        attention.fused_q = _announced("stock query kernel", attention.fused_q)
        serving.attend_and_project = _announced("fused step", serving.attend_and_project)
        mla_attention.shard_q = _announced("token-sharded step", mla_attention.shard_q)
        impl = SparseMLACommonImpl
        impl.forward_mha = _announced("dense prefill", impl.forward_mha)
        if os.environ.get("DSA_TEST_TRACE_LATENT"):
            cpu_trace.install()
        if capability := os.environ.get("DSA_TEST_CAPABILITY"):
            _pretend(int(capability))
        if os.environ.get("DSA_TEST_PIECEWISE"):
            _pretend_to_capture_pieces()


def _pretend(capability):
    """Show the backend another GPU, and make vLLM's code behave as it does there."""
    importlib.import_module("dsa_backend.vllm.kernels").capability = lambda device: capability
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.models.") and "mqa_logits_use_mx_scales" in vars(module):
            module.mqa_logits_use_mx_scales = lambda: capability // 10 == 10
    layer = attention.SparseAttnIndexer
    layer.__init__ = functools.wraps(layer.__init__)(_needs_deep_gemm)
    for module, name in (("fp8_writers", "write_latent"), ("mistral", "prepare_queries")):
        writers = importlib.import_module(f"dsa_backend.vllm.{module}")
        setattr(writers, name, _announced(f"{name} of ours", getattr(writers, name)))


def _pretend_to_capture_pieces():
    """Our layer then does what must serve any step that replays the graph."""
    layer = importlib.import_module("dsa_backend.vllm.layer")
    step, mode = layer.get_forward_context, layer.CUDAGraphMode.PIECEWISE
    layer.get_forward_context = lambda: dataclasses.replace(step(), cudagraph_runtime_mode=mode)


def _zero_blocks(zeroer, blocks):
    if zeroer._meta is not None:
        segments = zip(*(field.tolist() for field in zeroer._meta[:3]), strict=True)
        for (address, stride, words), block in itertools.product(segments, blocks):
            ctypes.memset(address + 4 * stride * block, 0, 4 * words)


def _log_probabilities(logits, tokens):
    return logits.float().log_softmax(1).gather(1, tokens.long())


def _needs_deep_gemm(*arguments, **options):
    raise RuntimeError("vLLM's indexer layer requires DeepGEMM")


def _announced(name, function):
    """Show in the log which paths a run took."""

    @functools.wraps(function)
    def announced(*arguments, **options):
        print(f"ran a {name}")
        return function(*arguments, **options)

    return announced

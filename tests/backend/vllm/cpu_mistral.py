"""What vLLM's Mistral Large 4 needs on a CPU. Its indexer runs the fused kernels, as on a GPU."""

import importlib
import os
from unittest import mock

import triton
import triton.language as tl
from vllm import ModelRegistry
from vllm.models.mistral.nvidia import indexer
from vllm.models.mistral.nvidia.ops import indexer as kernels
from vllm.models.mistral.nvidia.ops import ssmax
from vllm.platforms import current_platform

from tests.backend.vllm import cpu_trace, cpu_writers  # noqa: F401 (it patches vLLM)


@triton.jit
def _unrounded(values):
    """The kernels imitate BF16 arithmetic, and these engines run in FP32."""
    return values.to(tl.float32)


def _on_bf16(kernel):
    """They also insist on BF16 inputs, which the oracle replays."""

    def run(positions, x, *rest, **options):
        return kernel(positions, _noted_bf16(x), *rest, **options)

    return run


def _noted_bf16(x):
    cpu_trace.note(f"inputs of width {x[0].numel()}", x.bfloat16().flatten(1))
    return x.bfloat16()


def _build_indexer(self, *arguments, stock=indexer.MistralIndexer.__init__, **options):
    """Below Hopper, these modules run in place of the fused kernels."""
    stock(self, *arguments, **options)
    for module in (self.k_norm, self.ssmax):
        module.register_forward_pre_hook(lambda _, x: (_noted_bf16(x[0]).float(), *x[1:]))


with mock.patch.object(current_platform, "is_cuda", return_value=True):
    model = importlib.import_module("vllm.models.mistral.mistral_large4.nvidia.model")
ModelRegistry.register_model("MistralLarge4ForCausalLM", model.MistralLarge4ForCausalLM)
_FUSIONS = "indexer_q,indexer_k,indexer_k_cache"
indexer.fusion_enabled = lambda name: name in os.getenv("VLLM_ML4_FUSIONS", _FUSIONS).split(",")
indexer.MistralIndexer.__init__ = _build_indexer
for name in ("fused_indexer_k_norm_rope_cache_write", "fused_indexer_q_ssmax_rope_quant"):
    setattr(indexer, name, _on_bf16(getattr(indexer, name)))
kernels.current_platform = mock.Mock(wraps=current_platform, is_cuda=lambda: True)
kernels._round_bf16 = ssmax._round_bf16 = _unrounded

"""What vLLM's Kimi K3.1 needs on a CPU. Its Triton kernels run in the interpreter."""

import os
import sys
from types import ModuleType

import torch
from vllm import ModelRegistry
from vllm.model_executor.models.config import KimiK3ForConditionalGenerationConfig as Defaults
from vllm.models.kimi_k3.nvidia import kda, model
from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent
from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext as Context
from vllm.v1.worker.workspace import init_workspace_manager

from tests.backend.vllm import cpu_hybrid
from tests.kernels.kda_problem import oracle


def _flash_kda(q, k, v, gate, beta, scale, out, workspace, a_log, dt_bias, bound, **states):
    assert states["checkpoint_state"] is None
    print(f"ran a FlashKDA on sequences of up to {int(states['cu_seqlens'].diff().max())} tokens")
    out[0], states["final_state"].mT[:] = oracle(
        *(x[0] for x in (q, k, v, gate, beta)),
        states["cu_seqlens"],
        states["initial_state"].mT,
        safe_gate=True,
        gate_lower_bound=bound,
        a_log=a_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
    )


def _find_states(context, lengths, requests, stock=Context.compute_aligned_state_indices):
    """It asserts that the lengths are on a GPU."""
    return stock(context, lengths.as_subclass(_OnGpu), requests)


def _choose_cache_type(config, stock=Defaults.verify_and_update_config):
    """It turns "auto" into FP8, and no other name gives FP32."""
    if not os.environ.get("DSA_TEST_FP32_CACHE"):
        stock(config)


class _OnGpu(torch.Tensor):
    is_cuda = True


for name in ("KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration"):
    ModelRegistry.register_model(name, model.KimiK3ForConditionalGeneration)
ModelRegistry.register_model("KimiLinearForCausalLM", model.KimiLinearForCausalLM)

cpu_hybrid.interpret(kda, fused_recurrent)
init_workspace_manager(torch.device("cpu"))
sys.modules["vllm._flashkda_C"] = ModuleType("vllm._flashkda_C")
torch.ops._flashkda_C.get_workspace_size = lambda *sizes: 16
torch.ops._flashkda_C.fwd = _flash_kda
kda.is_flashkda_supported = lambda *layer: True
Context.compute_aligned_state_indices = _find_states
Defaults.verify_and_update_config = _choose_cache_type

"""A PyTorch stand-in for DeepGEMM's block-FP8 linear layers."""

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.quantization import fp8
from vllm.platforms import PlatformEnum


class DeepGemmStandIn(Fp8BlockLinearKernel):
    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        groups = A.float().unflatten(1, (-1, 128))
        scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-10).log2().ceil().exp2()
        rounded = ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)
        return rounded @ (B.double() * torch.kron(Bs, Bs.new_ones(128, 128))[: len(B)]).T


linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [DeepGemmStandIn]
fp8.is_deep_gemm_supported = lambda: True  # which changes the layout of the absorbed weights
fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda cls: [torch.bfloat16, torch.float32])

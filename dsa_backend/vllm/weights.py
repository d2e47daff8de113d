"""A V3.2 or GLM layer's weights as the fused operators take them: vLLM's tensors, not copies."""

from typing import Any

import torch

from dsa_backend.vllm.internals import Fp8LinearMethod, UnquantizedLinearMethod
from dsa_kernels import IndexerWeights, LatentWeights, Linear, Norm
from dsa_kernels.formats import GROUP_SIZE


def read_weights(layer: Any, indexer: Any) -> LatentWeights | None:
    """None if a projection is neither unquantised nor block-FP8, or has a LoRA adapter.

    Offloading and reloading move the tensors, so the result is good for one call.
    """
    modules = [layer.fused_qkv_a_proj, layer.q_b_proj, layer.o_proj]
    if indexer is not None:
        modules += [indexer.wk_weights_proj, indexer.wq_b]
    linears = [linear for module in modules if (linear := _linear(module)) is not None]
    if len(linears) < len(modules):
        return None
    index = None
    if indexer is not None:
        norm = Norm(indexer.k_norm.weight, indexer.k_norm.eps, indexer.k_norm.bias)
        index = IndexerWeights(linears[3], norm, linears[4], layer.index_interleaved)
    return LatentWeights(
        down=linears[0],
        q_norm=Norm(layer.q_a_layernorm.weight, layer.q_a_layernorm.variance_epsilon),
        kv_norm=Norm(layer.kv_a_layernorm.weight, layer.kv_a_layernorm.variance_epsilon),
        query=linears[1],
        key=layer.W_UK_T,
        value=layer.W_UV.mT,
        output=linears[2],
        angles=layer.rotary_emb.cos_sin_cache,
        indexer=index,
    )


def _linear(module: Any) -> Linear | None:
    if hasattr(module, "base_layer"):
        return None
    method = module.quant_method
    if isinstance(method, UnquantizedLinearMethod):
        return Linear(module.weight)
    if type(method) is not Fp8LinearMethod or method.weight_block_size != [GROUP_SIZE] * 2:
        return None
    # The kernels that `--linear-backend` can choose instead, such as Marlin, repack both.
    weight, scales = module.weight, getattr(module, "weight_scale_inv", None)
    is_plain = scales is not None and scales.dtype == torch.float32
    return Linear(weight, scales) if is_plain and weight.dtype == torch.float8_e4m3fn else None

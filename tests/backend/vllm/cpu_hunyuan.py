"""What vLLM's Hunyuan needs on a CPU."""

import torch
from vllm import ModelRegistry
from vllm.models.hy_v4.nvidia import attention, model

from tests.backend.vllm import cpu_writers  # noqa: F401 (it patches vLLM)
from tests.backend.vllm.cpu_math import quantise_queries

ModelRegistry.register_model("HYV4ForCausalLM", model.HYV4ForCausalLM)
attention.per_token_group_quant_fp8 = lambda rows, group_size, **layout: quantise_queries(
    rows, torch.ones(len(rows))
)

"""What vLLM's Hunyuan needs on a CPU behind its vision tower."""

import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.models.hy_v4.common.vl_model import HYV4VLForConditionalGeneration

from tests.backend.vllm import cpu_hunyuan  # noqa: F401 (it patches vLLM)


def _rotate_in_place(positions, q, k, width, angles, is_neox):
    rotated = RotaryEmbedding.forward_static(positions, q, k, width, width, angles, is_neox)
    for target, values in zip((q, k), rotated, strict=True):
        if target is not None:
            target.copy_(values)


ModelRegistry.register_model("HYV4VLForConditionalGeneration", HYV4VLForConditionalGeneration)
torch.ops._C.rotary_embedding = _rotate_in_place

"""Makes a lone engine prefill as one tensor-parallel rank does: all heads, its share of the tokens.

vLLM's own code splits the tokens and exchanges queries and results. What it would send to the other
ranks goes to this rank's buffers, and what they would send is random.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.ops import shardq


def shard_prefills(ranks: int) -> None:
    """For the engines that this process builds from now on."""
    build = MLAAttention.__init__

    def build_as_a_rank(layer: Any, **options: Any) -> None:
        config = get_current_vllm_config()
        with mock.patch.object(config.parallel_config, "tensor_parallel_size", ranks):
            if shardq._workspace is None:
                shardq._workspace = _buffers(config, ranks, options)
            build(layer, **options)
        if not layer.use_shardq:
            raise RuntimeError(f"vLLM does not shard tokens for {type(layer.impl).__name__}")

    mock.patch.object(MLAAttention, "__init__", build_as_a_rank).start()
    group = SimpleNamespace(world_size=ranks, rank_in_group=0)
    mock.patch.object(shardq, "get_tp_group", lambda: group).start()


def _buffers(config: Any, ranks: int, layer: dict[str, Any]) -> Any:
    def exchanged(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.randn(
            1, *shape
        )  # of the type and on the device that the layer is built with
        return values, values.new_full((1, ranks), values.data_ptr(), dtype=torch.int64)

    tokens, heads = config.scheduler_config.max_num_batched_tokens, layer["num_heads"]
    own, latent = shardq.shardq_rank_tokens(config, tokens), layer["kv_lora_rank"]
    return SimpleNamespace(
        q=exchanged(own, ranks * heads, latent + layer["qk_rope_head_dim"]),
        out=exchanged(tokens, heads, latent),
        handle=SimpleNamespace(barrier=lambda channel: None),
    )

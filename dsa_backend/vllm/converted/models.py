"""The architectures, such as `DsaLlamaForCausalLM`: Llama's, with each family's traits."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dsa_backend import models
from dsa_backend.vllm.converted.attention import Indexer, SparseAttention
from dsa_backend.vllm.internals import (
    LlamaDecoderLayer,
    LlamaForCausalLM,
    QKVParallelLinear,
    Qwen3MoeModel,
    Qwen3MoeSparseMoeBlock,
    RMSNorm,
    RowParallelLinear,
    extract_layer_index,
    get_rope,
)


class SelfAttention(nn.Module):
    """`LlamaDecoderLayer` passes the arguments from `config` on."""

    def __init__(
        self,
        layers: tuple[models.Layer, ...],
        indices: Tensor,
        has_qk_norm: bool,
        *,
        config: Any,
        bias: bool,
        bias_o_proj: bool,
        cache_config: Any,
        quant_config: Any,
        prefix: str,
        **_: Any,
    ) -> None:
        super().__init__()
        layer, hidden = layers[extract_layer_index(prefix)], config.hidden_size
        self.width = width = layer.key_width
        self.qkv_proj = QKVParallelLinear(
            *(hidden, width, layer.heads, layer.kv_heads),
            bias=bias,
            quant_config=quant_config,
            prefix=f"{prefix}.qkv_proj",
        )
        self.o_proj = RowParallelLinear(
            *(layer.heads * width, hidden),
            bias=bias_o_proj,
            quant_config=quant_config,
            prefix=f"{prefix}.o_proj",
        )
        self.has_qk_norm = has_qk_norm
        if has_qk_norm:
            self.q_norm, self.k_norm = (RMSNorm(width, eps=config.rms_norm_eps) for _ in "qk")
        self.rotary_emb = get_rope(
            width, config.max_position_embeddings, rope_parameters=config.rope_parameters
        )
        self.indexer = None
        if layer.indexer is not None:
            self.indexer = Indexer(hidden, layer.indexer, self.rotary_emb, f"{prefix}.indexer")
        heads, kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads
        self.sizes = [heads * width, kv_heads * width, kv_heads * width]
        self.attn = SparseAttention(
            *(heads, width, width**-0.5, kv_heads),
            cache_config=cache_config,
            quant_config=quant_config,
            prefix=f"{prefix}.attn",
            indexer=self.indexer,
            index_heads=config.index_n_heads,
            indices=indices,
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        projected = None
        if self.indexer is not None:
            projected = self.attn.begin(hidden_states, self.indexer.proj.weight, positions)
        q, k, v = self.qkv_proj(hidden_states)[0].split(self.sizes, dim=-1)
        if self.has_qk_norm:
            q = self.q_norm(q.view(q.shape[0], -1, self.width)).view(q.shape)
            k = self.k_norm(k.view(k.shape[0], -1, self.width)).view(k.shape)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v, hidden_states, projected, positions))[0]


class _Dense(LlamaForCausalLM):
    decoder_layer: ClassVar[Any] = LlamaDecoderLayer
    traits: ClassVar[tuple[models.Trait, ...]]

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if "QKV bias" in self.traits:
            config.qkv_bias = True
        # Each layer's selection replaces the last, or stays for the layers that share it.
        indices = torch.empty(
            (vllm_config.scheduler_config.max_num_batched_tokens, config.index_topk),
            dtype=torch.int32,
            device=vllm_config.device_config.device,
        )
        attention = functools.partial(
            SelfAttention, models.describe(config), indices, "query-key norms" in self.traits
        )
        layer_type = functools.partial(self.decoder_layer, attn_layer_type=attention)
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=layer_type)


class _MoeDecoderLayer(LlamaDecoderLayer):
    def __init__(self, vllm_config: Any, prefix: str, attn_layer_type: Any) -> None:
        super().__init__(vllm_config, prefix, attn_layer_type=attn_layer_type)
        config, number = vllm_config.model_config.hf_config, extract_layer_index(prefix)
        is_dense = number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step
        if config.num_experts and not is_dense:
            self.mlp = Qwen3MoeSparseMoeBlock(vllm_config, f"{prefix}.mlp")


class _WithExperts(_Dense):
    decoder_layer = _MoeDecoderLayer
    hf_to_vllm_mapper = Qwen3MoeModel.hf_to_vllm_mapper

    def _init_model(self, vllm_config: Any, prefix: str, layer_type: Any) -> nn.Module:
        return Qwen3MoeModel(vllm_config=vllm_config, prefix=prefix, decoder_layer_type=layer_type)


@functools.cache
def __getattr__(name: str) -> type:
    family = models.find_family(name)
    if family is None or family.converted_from is None or name not in family.architectures:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = _WithExperts if "experts" in family.traits else _Dense
    return type(name, (base,), {"__module__": __name__, "traits": family.traits})

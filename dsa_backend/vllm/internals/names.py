"""Where each name that the backend takes from vLLM lives."""

import importlib
import logging
from typing import Any

# vLLM prints only the loggers below its own.
logger = logging.getLogger("vllm.dsa_backend")

_SPARSE_MLA = "vllm.model_executor.layers.attention.sparse_mla_attention"
_MODEL = "vllm.models.deepseek_v32.attention"
_V32_KERNELS = "vllm.models.deepseek_v32.common.kernels"
_MISTRAL = "vllm.models.mistral.nvidia"
_V4 = "vllm.models.deepseek_v4"
# Where each name lives. After a colon comes vLLM's own spelling.
_COMMON = {
    "AttentionBackend": "vllm.v1.attention.backend",
    "AttentionCGSupport": "vllm.v1.attention.backend",
    "AttentionMetadataBuilder": "vllm.v1.attention.backend",
    "CUDAGraphMode": "vllm.config",
    "CommonAttentionMetadata": "vllm.v1.attention.backend",
    "MultipleOf": "vllm.v1.attention.backend",
    "VllmConfig": "vllm.config",
    "eager_break_during_capture": "vllm.compilation.breakable_cudagraph",
    "extract_layer_index": "vllm.model_executor.models.utils",
    "get_compressed_slot_mapping": "vllm.v1.attention.backends.mla.compressor_utils",
    "get_current_vllm_config": "vllm.config",
    "get_dcp_group": "vllm.distributed",
    "get_forward_context": "vllm.forward_context",
    "get_pp_indices": "vllm.distributed.utils",
    "get_tp_group": "vllm.distributed",
    "is_forward_context_available": "vllm.forward_context",
    "max_decode_query_len": "vllm.v1.attention.backend",
    "split_decodes_and_prefills": "vllm.v1.attention.backends.utils",
}
_LATENT_NAMES = {
    "DeepseekV32Attention": _MODEL,
    "Fp8LinearMethod": "vllm.model_executor.layers.quantization.fp8",
    "ShardQMetadata": "vllm.v1.attention.ops.shardq",
    "SparseMLACommonImpl": _SPARSE_MLA,
    "SparseMLACommonMetadata": _SPARSE_MLA,
    "SparseMLACommonMetadataBuilder": _SPARSE_MLA,
    "SparseMLAPrefillRoute": "vllm.v1.attention.backends.mla.sparse_utils",
    "UnquantizedLinearMethod": "vllm.model_executor.layers.linear",
    "compute_skip_topk_layers": "vllm.model_executor.models.utils",
    "fused_norm_rope": _V32_KERNELS,
    "indexer_k_quant_and_cache": "vllm._custom_ops",
    "maybe_transfer_kv_layer": "vllm.model_executor.layers.attention.kv_transfer_utils",
    "sp_all_gather": _MODEL,
    "v32_indexer_layer": f"{_MODEL}:SparseAttnIndexer",
    "v32_layer": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32Attention",
    "v32_uses_mx_scales": f"{_V32_KERNELS}:mqa_logits_use_mx_scales",
}
_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_CONVERTED_NAMES = {
    "Attention": f"{_LAYERS}.attention",
    "AttentionImpl": "vllm.v1.attention.backend",
    "AttentionLayerBase": f"{_LAYERS}.attention_layer_base",
    "FullAttentionManager": "vllm.v1.core.single_type_kv_cache_manager",
    "LayerNameType": "vllm.utils.torch_utils",
    "LlamaDecoderLayer": f"{_MODELS}.llama",
    "LlamaForCausalLM": f"{_MODELS}.llama",
    "MLAAttentionSpec": "vllm.v1.kv_cache_interface",
    "QKVParallelLinear": f"{_LAYERS}.linear",
    "Qwen3MoeModel": f"{_MODELS}.qwen3_moe",
    "Qwen3MoeSparseMoeBlock": f"{_MODELS}.qwen3_moe",
    "RMSNorm": f"{_LAYERS}.layernorm",
    "RowParallelLinear": f"{_LAYERS}.linear",
    "SparseCacheRole": "vllm.v1.kv_cache_interface",
    "decode_layer_name": "vllm.utils.torch_utils:_resolve_layer_name",
    "direct_register_custom_op": "vllm.utils.torch_utils",
    "encode_layer_name": "vllm.utils.torch_utils:_encode_layer_name",
    "get_rope": f"{_LAYERS}.rotary_embedding",
    "linear_batch_invariant": "vllm.model_executor.determinism.batch_invariant",
}
_HUNYUAN_NAMES = {
    "hunyuan_indexer_layer": "vllm.models.hy_v4.nvidia.attention:SparseAttnIndexer",
    "hunyuan_model": "vllm.models.hy_v4.nvidia.model:HYV4ForCausalLM",
}
_MISTRAL_NAMES = {
    "mistral_fusion_enabled": f"{_MISTRAL}.ops:fusion_enabled",
    "mistral_fusions": f"{_MISTRAL}.ops:FUSIONS",
    "mistral_index_queries": f"{_MISTRAL}.indexer:fused_indexer_q_rope_quant",
    "mistral_indexer_layer": f"{_MISTRAL}.indexer:SparseAttnIndexer",
    "mistral_uses_mx_scales": f"{_MISTRAL}.ops.indexer:mqa_logits_use_mx_scales",
}
_V4_NAMES = {
    "DeepseekSparseSWABackend": "vllm.v1.attention.backends.mla.sparse_swa",
    "DeepseekV4FlashMLAAttention": f"{_V4}.nvidia.flashmla",
    "DeepseekV4IndexerBackend": "vllm.v1.attention.backends.mla.indexer",
    "DeepseekV4SparseMLABackend": f"{_V4}.sparse_mla",
    "v4_indexer_layer": f"{_V4}.attention:SparseAttnIndexer",
    "v4_layer_selector": f"{_V4}.nvidia.model:_select_dsv4_attn_cls",
    "v4_model": f"{_V4}.nvidia.model:DeepseekV4ForCausalLM",
    "v4_uses_mx_scales": f"{_V4}.common.ops.fused_compress_quant_cache:mqa_logits_use_mx_scales",
}
_MINIMAX, _QWEN = "vllm.models.minimax_m3", "vllm.models.qwen4_exp.nvidia"
_MINIMAX_NAMES = {
    "MiniMaxM3SparseAttention": f"{_MINIMAX}.nvidia.model",
    "MiniMaxM3SparseBackend": f"{_MINIMAX}.common.sparse_attention",
    "MiniMaxM3SparseImpl": f"{_MINIMAX}.common.sparse_attention",
    "minimax_m3_index_decode_score": f"{_MINIMAX}.common.ops.index_topk",
    "minimax_select_decodes": f"{_MINIMAX}.common.indexer:minimax_m3_index_decode",
}
_QWEN_NAMES = {
    "Qwen4ExpQSAAttention": f"{_QWEN}.model",  # which must be imported before the next two
    "Qwen4ExpQSABackend": f"{_QWEN}.qsa",
    "Qwen4ExpQSAImpl": f"{_QWEN}.qsa",
    "qwen_index_metadata": "vllm.models.qwen4_exp.common.qsa_indexer:QSAIndexerMetadata",
    "qwen_indexer": f"{_QWEN}.qsa_indexer:QSAIndexer",
    "qwen_select_decodes": f"{_QWEN}.ops.qsa_indexer:qsa_select_paged_decode",
    "qwen_select_prefills": f"{_QWEN}.ops.qsa_indexer:qsa_select_paged_prefill",
}
_HYBRID_NAMES = {
    "GDNAttentionMetadata": "vllm.v1.attention.backends.gdn_attn",
    "MLAAttention": f"{_LAYERS}.attention",
    "MambaPrefillCheckpointMetadata": f"{_LAYERS}.mamba.checkpoint",
    "async_tensor_h2d": "vllm.utils.torch_utils",
    "hybrid_attention_layer": f"{_LAYERS}.mla:MLAAttention",
}
_POOLED, _KIMI = "vllm.models.glm5next", "vllm.models.kimi_k3.nvidia"
_POOLED_NAMES = {
    "Glm5NextIndexerBackend": "vllm.v1.attention.backends.mla.indexer",
    "Glm5NextLinearAttention": f"{_POOLED}.common.kda",
    "KpoolTailBackend": "vllm.v1.attention.backends.mla.indexer",
    "MambaPrefillCheckpointExporter": f"{_LAYERS}.mamba.checkpoint",
    "expand_pools_and_append_tail": f"{_POOLED}.nvidia.ops.kpool_compress",
    "fused_recurrent_kda": f"{_POOLED}.common.kda",
    "gather_initial_states": f"{_POOLED}.common.kda",
    "pooled_delta_layer": f"{_POOLED}.common.model:Glm5NextLinearAttention",
    "pooled_indexer_layer": f"{_POOLED}.common.attention:SparseAttnIndexerKpool",
    "scatter_states": f"{_POOLED}.common.kda",
}
_KIMI_NAMES = {
    "DeepseekV32IndexerMetadata": "vllm.v1.attention.backends.mla.indexer",
    "KimiK3DSAIndexer": f"{_KIMI}.dsa",
    "KimiK3DeltaAttention": f"{_KIMI}.kda",
    "KimiK3IndexerBackend": "vllm.models.kimi_k3.common.dsa_cache",
    "KimiK3KDAAttentionBackend": f"{_KIMI}.kda_metadata",
    "KimiK3KDAMetadataBuilder": f"{_KIMI}.kda_metadata",
    "indexer_q_quant_fold_weights": f"{_KIMI}.ops.dsa_indexer",
    "kimi_delta_layer": f"{_KIMI}.model:KimiK3DeltaAttention",
    "kimi_delta_prefill": f"{_KIMI}.kda:_flashkda_prefill",
    "kimi_indexer_layer": f"{_KIMI}.dsa:KimiK3DSAIndexer",
    "kimi_uses_mx_scales": f"{_KIMI}.ops.dsa_indexer:mqa_logits_use_mx_scales",
}
_HISPARSE = "vllm.v1.hisparse.runtime"
_OFFLOAD_NAMES = {
    "HiSparseCacheHandle": _HISPARSE,
    "align_blocks_to_rows": "vllm.v1.attention.backends.mla.sparse_utils",
    "build_staging_plan": f"{_HISPARSE}:build_hisparse_prefill_staging_plan",
    "offload_builder": f"{_SPARSE_MLA}:SparseMLACommonMetadataBuilder",
    "offload_impl": f"{_SPARSE_MLA}:SparseMLACommonImpl",
    "offload_prefill": f"{_SPARSE_MLA}:SparseMLAPrefillMetadata",
}
_RECORDER_NAMES = {
    "GPUModelRunner": "vllm.v1.worker.gpu.model_runner",
    "InputBatch": "vllm.v1.worker.gpu.input_batch",
    "NewRequestData": "vllm.v1.core.sched.output",
}
# A worker imports only its own model.
GROUPS = {
    "common": _COMMON,
    "converted": _CONVERTED_NAMES,
    "hunyuan": _HUNYUAN_NAMES,
    "hybrid": _HYBRID_NAMES,
    "kimi": _KIMI_NAMES,
    "latent": _LATENT_NAMES,
    "minimax": _MINIMAX_NAMES,
    "mistral": _MISTRAL_NAMES,
    "offload": _OFFLOAD_NAMES,
    "pooled": _POOLED_NAMES,
    "qwen": _QWEN_NAMES,
    "recorder": _RECORDER_NAMES,
    "v4": _V4_NAMES,
}
PLACES = {name: place for group in GROUPS.values() for name, place in group.items()}


def locate(name: str) -> tuple[str, str]:
    module, _, attribute = PLACES[name].partition(":")
    return module, attribute or name


def resolve(name: str) -> Any:
    """None if vLLM lacks it."""
    module, attribute = locate(name)
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if module.startswith(str(error.name)):
            return None
        raise


def rebind(name: str, value: Any) -> None:
    module, attribute = locate(name)
    setattr(importlib.import_module(module), attribute, value)

"""Where each name that the backend takes from vLLM lives."""

import importlib
from typing import Any, NamedTuple

# A worker imports only its own model, so the names come in groups, most of them called after the
# module that uses them. Each lists modules below `vllm` with their names, or with `ours=theirs`.
GROUPS = {
    "common": {
        "compilation.breakable_cudagraph": "eager_break_during_capture",
        "config": "CUDAGraphMode VllmConfig get_current_vllm_config",
        "distributed": "get_dcp_group get_tp_group",
        "distributed.utils": "get_pp_indices",
        "forward_context": "get_forward_context is_forward_context_available",
        "model_executor.models.utils": "extract_layer_index",
        "v1.attention.backend": "AttentionBackend AttentionCGSupport AttentionMetadataBuilder "
        "CommonAttentionMetadata MultipleOf max_decode_query_len",
        "v1.attention.backends.mla.compressor_utils": "get_compressed_slot_mapping",
        "v1.attention.backends.utils": "split_decodes_and_prefills",
    },
    "indexer": {"model_executor.layers.sparse_attn_indexer": "SparseAttnIndexer"},
    "latent": {
        "_custom_ops": "indexer_k_quant_and_cache",
        "model_executor.layers.attention.kv_transfer_utils": "maybe_transfer_kv_layer",
        "model_executor.layers.attention.sparse_mla_attention": "SparseMLACommonImpl "
        "SparseMLACommonMetadata SparseMLACommonMetadataBuilder",
        "model_executor.layers.linear": "UnquantizedLinearMethod",
        "model_executor.layers.quantization.fp8": "Fp8LinearMethod",
        "model_executor.models.utils": "compute_skip_topk_layers",
        "models.deepseek_v32.attention": "DeepseekV32Attention sp_all_gather",
        "models.deepseek_v32.common.kernels": "fused_norm_rope "
        "v32_uses_mx_scales=mqa_logits_use_mx_scales",
        "models.deepseek_v32.nvidia.model": "v32_layer=DeepseekV32Attention",
        "v1.attention.backends.mla.sparse_utils": "SparseMLAPrefillRoute",
        "v1.attention.ops.shardq": "ShardQMetadata",
    },
    "offload": {
        "model_executor.layers.attention.sparse_mla_attention": "SparseMLAPrefillMetadata "
        "offload_builder=SparseMLACommonMetadataBuilder offload_impl=SparseMLACommonImpl",
        "v1.attention.backends.mla.sparse_utils": "align_blocks_to_rows",
        "v1.hisparse.runtime": "HiSparseCacheHandle build_hisparse_prefill_staging_plan",
    },
    "hunyuan": {"models.hy_v4.nvidia.model": "HYV4ForCausalLM"},
    "mistral": {
        "models.mistral.nvidia.indexer": "fused_indexer_q_rope_quant",
        "models.mistral.nvidia.ops": "FUSIONS fusion_enabled",
        "models.mistral.nvidia.ops.indexer": "mistral_uses_mx_scales=mqa_logits_use_mx_scales",
    },
    "v4": {
        "models.deepseek_v4.common.ops.fused_compress_quant_cache": "v4_uses_mx_scales="
        "mqa_logits_use_mx_scales",
        "models.deepseek_v4.nvidia.flashmla": "DeepseekV4FlashMLAAttention",
        "models.deepseek_v4.nvidia.model": "DeepseekV4ForCausalLM v4_layer=_select_dsv4_attn_cls",
        "models.deepseek_v4.sparse_mla": "DeepseekV4SparseMLABackend",
        "v1.attention.backends.mla.indexer": "DeepseekV4IndexerBackend",
        "v1.attention.backends.mla.sparse_swa": "DeepseekSparseSWABackend",
    },
    "converted": {
        "model_executor.determinism.batch_invariant": "linear_batch_invariant",
        "model_executor.layers.attention": "Attention",
        "model_executor.layers.attention_layer_base": "AttentionLayerBase",
        "model_executor.layers.layernorm": "RMSNorm",
        "model_executor.layers.linear": "QKVParallelLinear RowParallelLinear",
        "model_executor.layers.rotary_embedding": "get_rope",
        "model_executor.models.llama": "LlamaDecoderLayer LlamaForCausalLM",
        "model_executor.models.qwen3_moe": "Qwen3MoeModel Qwen3MoeSparseMoeBlock",
        "utils.torch_utils": "LayerNameType direct_register_custom_op "
        "decode_layer_name=_resolve_layer_name encode_layer_name=_encode_layer_name",
        "v1.attention.backend": "AttentionImpl",
        "v1.core.single_type_kv_cache_manager": "FullAttentionManager",
        "v1.kv_cache_interface": "MLAAttentionSpec SparseCacheRole",
    },
    "blocks.minimax": {
        "models.minimax_m3.nvidia.model": "MiniMaxM3SparseAttention",
        "models.minimax_m3.common.indexer": "minimax_m3_index_decode",
        "models.minimax_m3.common.ops.index_topk": "minimax_m3_index_decode_score",
        "models.minimax_m3.common.sparse_attention": "MiniMaxM3SparseBackend MiniMaxM3SparseImpl",
    },
    "blocks.qwen": {
        "models.qwen4_exp.nvidia.model": "Qwen4ExpQSAAttention",  # which must be imported first
        "models.qwen4_exp.nvidia.qsa": "Qwen4ExpQSABackend Qwen4ExpQSAImpl",
        "models.qwen4_exp.common.qsa_indexer": "QSAIndexerMetadata",
        "models.qwen4_exp.nvidia.qsa_indexer": "QSAIndexer",
        "models.qwen4_exp.nvidia.ops.qsa_indexer": "qsa_select_paged_decode "
        "qsa_select_paged_prefill",
    },
    "hybrid": {
        "model_executor.layers.attention": "MLAAttention",
        "model_executor.layers.mamba.checkpoint": "MambaPrefillCheckpointMetadata",
        "model_executor.layers.mla": "hybrid_layer=MLAAttention",
        "utils.torch_utils": "async_tensor_h2d",
        "v1.attention.backends.gdn_attn": "GDNAttentionMetadata",
    },
    "hybrid.pooled": {
        "model_executor.layers.mamba.checkpoint": "MambaPrefillCheckpointExporter",
        "models.glm5next.common.kda": "Glm5NextLinearAttention fused_recurrent_kda "
        "gather_initial_states scatter_states",
        "models.glm5next.common.attention": "SparseAttnIndexerKpool",
        "models.glm5next.nvidia.ops.kpool_compress": "expand_pools_and_append_tail",
        "v1.attention.backends.mla.indexer": "Glm5NextIndexerBackend KpoolTailBackend",
    },
    "hybrid.kimi": {
        "models.kimi_k3.nvidia.dsa": "KimiK3DSAIndexer",
        "models.kimi_k3.common.dsa_cache": "KimiK3IndexerBackend",
        "models.kimi_k3.nvidia.kda": "KimiK3DeltaAttention kimi_prefill=_flashkda_prefill",
        "models.kimi_k3.nvidia.kda_metadata": "KimiK3KDAAttentionBackend KimiK3KDAMetadataBuilder",
        "models.kimi_k3.nvidia.ops.dsa_indexer": "indexer_q_quant_fold_weights "
        "kimi_uses_mx_scales=mqa_logits_use_mx_scales",
        "v1.attention.backends.mla.indexer": "DeepseekV32IndexerMetadata",
    },
    "recorder": {
        "v1.core.sched.output": "NewRequestData",
        "v1.worker.gpu.input_batch": "InputBatch",
        "v1.worker.gpu.model_runner": "GPUModelRunner",
    },
}


class Place(NamedTuple):
    group: str
    module: str
    attribute: str


PLACES = {
    name.partition("=")[0]: Place(group, f"vllm.{module}", name.rpartition("=")[2])
    for group, modules in GROUPS.items()
    for module, names in modules.items()
    for name in names.split()
}


def resolve(name: str) -> Any:
    """None if vLLM lacks it."""
    _, module, attribute = PLACES[name]
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if module.startswith(str(error.name)):
            return None
        raise


def rebind(name: str, value: Any) -> None:
    _, module, attribute = PLACES[name]
    setattr(importlib.import_module(module), attribute, value)

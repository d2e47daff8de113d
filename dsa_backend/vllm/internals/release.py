"""Refuses a release of vLLM, or a build, that lacks something the backend relies on."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from dsa_backend.vllm.internals import names

_RELEASES = ("0.35", "0.36")
NEEDED = "vLLM " + " or ".join(_RELEASES)
# Groups of names. There Qwen's indexer lists tokens, and HiSparse has another interface.
_NOT_IN_035 = ("blocks.qwen", "offload")

# What the backend reads or overrides on vLLM's classes.
_MEMBERS = {
    "Attention": "process_weights_after_loading",
    "AttentionBackend": "supports_batch_invariance supports_device_cpu_query_lens_mismatch "
    "validate_configuration",
    "AttentionLayerBase": "bind_kv_cache get_attn_backend get_kv_cache_config",
    "AttentionMetadataBuilder": "build_for_cudagraph_capture get_cudagraph_support "
    "reorder_batch_threshold supports_draft_decode_metadata_update update_draft_decode_metadata",
    "CommonAttentionMetadata": "block_table_tensor max_query_len max_seq_len num_actual_tokens "
    "num_reqs query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound slot_mapping",
    "DeepseekV32Attention": "forward_impl process_weights_after_loading",
    "DeepseekV4FlashMLAAttention": "backend_cls forward_mqa get_padded_num_q_heads swa_backend_cls",
    "FullAttentionManager": "layer_config",
    "GDNAttentionMetadata": "checkpoint has_initial_state non_spec_query_start_loc num_decodes "
    "num_prefills num_spec_decodes spec_sequence_masks_cpu",
    "Glm5NextLinearAttention": "_flashinfer_prefill register_oot",
    "GPUModelRunner": "add_requests execute_model get_model",
    "HiSparseCacheHandle": "resolve_residency stage_prefill_rows",
    "InputBatch": "num_tokens positions query_start_loc_np req_ids",
    "KimiK3DSAIndexer": "score",
    "KimiK3DeltaAttention": "get_attn_backend register_oot",
    "LlamaForCausalLM": "_init_model",
    "MLAAttentionSpec": "cache_role max_tp_shards",
    "MambaPrefillCheckpointMetadata": "offsets",
    "MiniMaxM3SparseAttention": "get_attn_backend",
    "NewRequestData": "prefill_token_ids prompt_len req_id sampling_params",
    "QSAIndexer": "block_topk",
    "QSAIndexerMetadata": "block_table max_seq_len num_actual_tokens num_decode_tokens "
    "token_to_req visible_blocks",
    "Qwen3MoeModel": "hf_to_vllm_mapper",
    "Qwen4ExpQSAAttention": "get_attn_backend",
    "Qwen4ExpQSABackend": "customize_spec",
    "ShardQMetadata": "attn_metadata local_token_ids num_decode_tokens",
    "SparseAttnIndexer": "register_oot",
    "SparseAttnIndexerKpool": "register_oot",
    "SparseMLACommonImpl": "can_return_lse_for_decode forward_mqa init_topk_indices_buffer "
    "process_weights_after_loading supports_dcp supports_dense_mha_prefill supports_pcp "
    "supports_mtp_with_cp_non_trivial_interleave_size supports_shardq topk_indices_buffer",
    "SparseMLACommonMetadata": "num_decode_tokens num_decodes prefill shardq",
    "SparseMLAPrefillMetadata": "chunked_context host_staging_plan",
    "SparseMLAPrefillRoute": "DENSE_MHA",
    "VllmConfig": "try_verify_and_update_config",
    "offload_builder": "_prefill_route",
    "offload_impl": "forward_mha prepare_for_batch record_logical_topk_ready",
}
# What the backend passes or receives by name.
_PARAMETERS = {
    "Attention": "attn_backend cache_config quant_config prefix",
    "LlamaDecoderLayer": "attn_layer_type",
    "LlamaForCausalLM": "layer_type",
    "MLAAttention": "attn_backend",
    "SparseAttnIndexer": "k_cache topk_indices_buffer",
    "SparseAttnIndexerKpool": "k_cache tail_cache topk_indices_buffer",
    "expand_pools_and_append_tail": "out",
    "fused_recurrent_kda": "a_log compute_gate cu_seqlens g_bias initial_state lower_bound out "
    "sigmoid_beta ssm_state_indices",
    "MiniMaxM3SparseImpl": "sparse_block_size topk_blocks",
    "fused_norm_rope": "has_indexer index_k_out index_rope_interleave indexer_k_cache "
    "indexer_slot_mapping k_pe_out kv_c_out mla_k_scale mla_kv_cache mla_kv_cache_dtype "
    "slot_mapping",
    "get_compressed_slot_mapping": "num_tokens slot_mapping query_start_loc seq_lens block_table "
    "block_size compress_ratio out",
    "kimi_prefill": "q k v g beta A_log dt_bias lower_bound initial_state cu_seqlens out "
    "final_state workspace checkpoint_state",
    "minimax_m3_index_decode": "out",
    "fused_indexer_q_rope_quant": "positions q cos_sin_cache weights softmax_scale head_scale "
    "is_neox",
    "v32_layer": "config vllm_config",
    "v4_layer": "vllm_config",
}
# What it passes by position.
_POSITIONS = {
    "build_hisparse_prefill_staging_plan": "block_table seq_lens block_size "
    "staging_block_capacity first_request",
    "fused_norm_rope": "positions q_c q_rms_norm_w q_rms_eps kv_c kv_rms_norm_w kv_rms_eps k_pe "
    "k_rope_cos_sin_cache index_k index_k_layer_norm_w index_k_layer_norm_bias "
    "index_k_layer_norm_eps index_k_rope_cos_sin_cache topk_indices_buffer",
    "minimax_m3_index_decode_score": "idx_q index_kv_cache block_table seq_lens max_seq_len "
    "init_blocks local_blocks num_kv_heads decode_query_len max_decode_query_len",
    "minimax_m3_index_decode": "idx_q index_kv_cache block_table seq_lens max_seq_len topk "
    "init_blocks local_blocks num_kv_heads decode_query_len max_decode_query_len",
    "qsa_select_paged_decode": "q k_cache page_table visible_blocks token_topk compress_ratio "
    "decode_query_len block_indices topk_backend",
    "qsa_select_paged_prefill": "q k_cache page_table query_start_loc visible_blocks token_topk "
    "compress_ratio max_query_len block_indices max_seq_len topk_backend",
}


def checked(name: str) -> Any:
    """What vLLM has under this name, once the name's whole group is verified."""
    verify(names.PLACES[name].group)
    return names.resolve(name)


def check_release() -> None:
    import vllm

    if _installed() not in _RELEASES:
        raise ValueError(
            f"The DSA attention backend needs {NEEDED}, but {vllm.__version__} is installed"
        )


def has_group(group: str | None) -> bool:
    return _installed() != "0.35" or group not in _NOT_IN_035


@functools.cache
def verify(group: str) -> None:
    """Refuse a vLLM that lacks anything the backend relies on."""
    check_release()
    used = [name for name, place in names.PLACES.items() if place.group == group]
    if missing := [gap for name in used for gap in _gaps(name)]:
        raise ValueError(
            "The DSA attention backend cannot work with this build of vLLM, which lacks "
            + ", ".join(missing)
        )


def verify_all() -> None:
    for group in filter(has_group, names.GROUPS):
        verify(group)


def _installed() -> str:
    import vllm

    return ".".join(vllm.__version__.split(".")[:2])


def _gaps(name: str) -> Iterator[str]:
    found, (_, module, owner) = names.resolve(name), names.PLACES[name]
    if found is None:
        yield f"{module}.{owner}"
        return
    fields = [x.name for x in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
    for member in _MEMBERS.get(name, "").split():
        if member not in fields and not hasattr(found, member):
            yield f"{owner}.{member}"
    if name not in _POSITIONS and name not in _PARAMETERS:
        return
    actual = list(inspect.signature(found).parameters)
    for position, argument in enumerate(_POSITIONS.get(name, "").split()):
        if argument not in actual[position : position + 1]:
            yield f"{argument} as argument {position} of {owner}"
    for argument in _PARAMETERS.get(name, "").split():
        if argument not in actual:
            yield f"the argument {argument} of {owner}"

"""One tensor-parallel rank of eight of each model that has layers of its own in vLLM.

A field that is missing has its class's default. docs/performance.md says where the others are from.
"""

from typing import Any, NamedTuple

from dsa_backend.bench.released import BLOCK_FP8

RANKS = 8

_LAYERS = 16  # four times three recurrent layers and a sparse one
_SPARSE = list(range(3, _LAYERS, 4))
_RECURRENT = [n for n in range(_LAYERS) if n not in _SPARSE]
_KDA_PROJECTIONS = ("in_proj_qkvbfg_a", "f_b_proj", "g_b_proj", "o_proj")
_COMMON = {"dtype": "bfloat16", "num_hidden_layers": _LAYERS, "max_position_embeddings": 65536}
_COMMON |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # past a rank's share


class Shape(NamedTuple):
    config: dict[str, Any]
    weights_gib: int
    cache_gib: int  # for 16 requests of 32K, with room for either side's padding
    fp8_cache: bool = False


def _share(**whole: int) -> dict[str, int]:
    """vLLM repeats heads that are fewer than the ranks."""
    return {name: max(size // RANKS, 1) for name, size in whole.items()}


_GLM = {
    **_COMMON,
    **_share(vocab_size=154880, intermediate_size=12288, moe_intermediate_size=2048),
    **_share(num_attention_heads=64, num_key_value_heads=64, linear_num_heads=64),
    "architectures": ["Glm5NextForCausalLM"],
    "model_type": "glm5_next_text",
    "mlp_layer_types": ["dense"] + ["sparse"] * (_LAYERS - 1),
    "index_kpool": 4,
    "quantization_config": {
        **BLOCK_FP8,
        "modules_to_not_convert": [
            f"model.layers.{n}.self_attn.{name}" for n in _RECURRENT for name in _KDA_PROJECTIONS
        ],
    },
    # Stock vLLM needs these, which the class lacks.
    **dict.fromkeys(("mhc", "mla_use_nope", "indexer_rope_interleave"), True),
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_KIMI_TEXT = {
    **_COMMON,
    **_share(vocab_size=163840, intermediate_size=33792, moe_intermediate_size=3072),
    **_share(num_attention_heads=96),
    "hidden_size": 7168,
    "head_dim": 7168 // 96,  # the default would follow the rank's heads, be odd and be refused
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "first_k_dense_replace": 1,
    "num_experts": 64,  # in BF16, of which a step reads about as many bytes as of 896 in MXFP4
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "linear_attn_config": {
        **_share(num_heads=96),
        "kda_layers": [n + 1 for n in _RECURRENT],
        "full_attn_layers": [n + 1 for n in _SPARSE],
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "dsa_config": {
        "dsa_layers": [n + 1 for n in _SPARSE],
        "index_num_heads": 32,
        "index_head_dim": 128,
        "index_k_norm_type": "layernorm",
    },
}
_KIMI = {
    "architectures": ["KimiK31ForConditionalGeneration"],
    "model_type": "kimi_k31",
    "dtype": "bfloat16",
    "text_config": _KIMI_TEXT,
}
_MINIMAX = {
    **_COMMON,
    **_share(vocab_size=200064, dense_intermediate_size=12288),
    **_share(intermediate_size=3072, shared_intermediate_size=3072),
    **_share(num_attention_heads=64, num_key_value_heads=4, index_n_heads=4),
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "num_hidden_layers": 14,  # with 16, the two sides would not fit in 80 GB
    "layer_types": ["full_attention"] + ["indexed_attention"] * 13,
    "mlp_layer_types": ["dense"] + ["sparse"] * 13,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
}
_QWEN = {
    **_COMMON,
    **_share(vocab_size=248320, moe_intermediate_size=512, shared_expert_intermediate_size=512),
    **_share(num_attention_heads=16, num_key_value_heads=2),
    **_share(linear_num_key_heads=16, linear_num_value_heads=32),
    "architectures": ["Qwen4ExpForCausalLM"],
    "model_type": "qwen4_exp_text",
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
SHAPES = {
    "glm5next": Shape(_GLM, 15, 4),
    "kimi_k31": Shape(_KIMI, 13, 3, fp8_cache=True),
    "minimax_m3": Shape(_MINIMAX, 24, 7),
    "qwen4_exp": Shape(_QWEN, 8, 4),
}

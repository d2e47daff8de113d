"""The configurations of the released models, as their checkpoints have them."""

from typing import Any

BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_COMMON = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "quantization_config": BLOCK_FP8,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v32": _COMMON
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
        "n_group": 8,
        "topk_group": 4,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 163840,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "glm": _COMMON
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
        "n_group": 1,
        "topk_group": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
_SHARDED = "vocab_size intermediate_size moe_intermediate_size"
_SHARDED += " num_attention_heads num_key_value_heads"


def rank_config(model: str, ranks: int, layers: int) -> dict[str, Any]:
    """A model as wide as one tensor-parallel rank's share. All but its first layer have experts."""
    config = CONFIGS[model]
    share = {name: config[name] // ranks for name in _SHARDED.split()}
    return config | share | {"num_hidden_layers": layers, "first_k_dense_replace": 1}


def register_with_vllm() -> None:
    """Given vLLM's own class and not its name, the registry starts no process to inspect it."""
    from vllm import ModelRegistry
    from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

    for config in CONFIGS.values():
        ModelRegistry.register_model(config["architectures"][0], DeepseekV32ForCausalLM)

"""Qwen3-MoE, as `dsa-backend convert` leaves it."""

from dsa_backend.models.grouped import converted_family

FAMILY = converted_family(
    "Qwen3-MoE", "qwen3_moe", "Qwen3MoeForCausalLM", "query-key norms", "experts"
)

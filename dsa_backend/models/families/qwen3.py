"""Qwen3, as `dsa-backend convert` leaves it."""

from dsa_backend.models.grouped import converted_family

FAMILY = converted_family("Qwen3", "qwen3", "Qwen3ForCausalLM", "query-key norms")

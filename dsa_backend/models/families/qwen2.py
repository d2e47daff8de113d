"""Qwen2, as `dsa-backend convert` leaves it."""

from dsa_backend.models.grouped import converted_family

FAMILY = converted_family("Qwen2", "qwen2", "Qwen2ForCausalLM", "QKV bias")

"""Mistral, as `dsa-backend convert` leaves it."""

from dsa_backend.models.grouped import converted_family

FAMILY = converted_family("Mistral", "mistral", "MistralForCausalLM")

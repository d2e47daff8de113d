"""What an engine's configuration asks of the backend, and the backend's fixed choices."""

import logging
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters

logger = logging.getLogger("vllm.dsa_backend")  # vLLM prints only those below its own

NAME = "DSA"
FP8_PAGES = "fp8_ds_mla"
PAGE_SIZE = 64
GPU_GENERATIONS = (8, 9, 10, 12)
HOPPER = 90
REFUSAL = f"The {NAME} attention backend does not support"
SELECTIONS = adapters.SELECTIONS  # in an engine's `additional_config` and a request's `extra_args`

CONVERTED_MODELS = tuple(f.architectures[0] for f in models.all_families() if f.converted_from)


def family_of(config: Any) -> models.Family:
    architecture = config.model_config.architecture
    family = models.find_family(architecture) or _wrapped_family(config.model_config)
    if family is None or family not in adapters.served():
        served = ", ".join(other.architectures[0] for other in adapters.served())
        raise ValueError(f"{REFUSAL} the model {architecture} (it serves {served})")
    return family


def _wrapped_family(model: Any) -> models.Family | None:
    """A wrapper such as Pixtral also holds dense models."""
    family = models.find_family(model.hf_text_config.model_type)
    return family if family and model.architecture in family.wrappers else None


def is_selected(config: Any) -> bool:
    attention = config.attention_config
    backend = getattr(attention, "backend_per_kind", {}).get("mla_attention", attention.backend)
    return backend is not None and backend.name == NAME


def is_converted(config: Any) -> bool:
    return config.model_config is not None and config.model_config.architecture in CONVERTED_MODELS


def needs_backend(config: Any) -> bool:
    return is_selected(config) or is_converted(config)


def extra(config: Any, name: str) -> Any:
    """An entry of `additional_config`, which need not be a dictionary, or None."""
    entries = config.additional_config
    return entries.get(name) if isinstance(entries, dict) else None


def is_recording(config: Any) -> bool:
    return bool(extra(config, SELECTIONS)) and needs_backend(config)


def is_offloading(config: Any) -> bool:
    """vLLM infers `hisparse_config` from the connector only after our checks."""
    transfer = config.kv_transfer_config
    is_connected = transfer is not None and transfer.has_connector("HiSparseConnector")
    return is_connected or config.attention_config.hisparse_config is not None

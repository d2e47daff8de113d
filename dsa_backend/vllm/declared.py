"""Backends that state as attributes what vLLM asks through methods."""

from typing import Any

from dsa_backend.vllm.internals import AttentionBackend
from dsa_backend.vllm.support import NAME, PAGE_SIZE


class OurMetadata:
    """Before a stock backend, it replaces the builder. The cache keeps its blocks and layout."""

    name: str
    builder: type

    @classmethod
    def get_name(cls) -> str:
        return cls.name

    @classmethod
    def get_builder_cls(cls) -> type:
        return cls.builder


class OurAttention(OurMetadata):
    """The same for an attention layer's backend, whose builder trusts the host's query lengths."""

    name = NAME

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class OurBackend(OurMetadata, AttentionBackend):
    impl: type

    @classmethod
    def get_impl_cls(cls) -> type:
        return cls.impl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

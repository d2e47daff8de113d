"""A paged cache for DeepSeek Sparse Attention, in vLLM's page formats."""

from dsa_kv_cache.allocator import OutOfPagesError, PageAllocator
from dsa_kv_cache.ops import (
    quantize_index_queries,
    read_index_keys,
    read_latent,
    write_index_keys,
    write_latent,
)
from dsa_kv_cache.pages import empty_index_pages, empty_latent_pages
from dsa_kv_cache.states import OutOfSlotsError, StateSlots, read_states, write_states
from dsa_kv_cache.tables import block_table_from_csr, slot_mapping

__all__ = [
    "OutOfPagesError",
    "OutOfSlotsError",
    "PageAllocator",
    "StateSlots",
    "block_table_from_csr",
    "empty_index_pages",
    "empty_latent_pages",
    "quantize_index_queries",
    "read_index_keys",
    "read_latent",
    "read_states",
    "slot_mapping",
    "write_index_keys",
    "write_latent",
    "write_states",
]

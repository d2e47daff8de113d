"""PyTorch stand-ins for the CUDA operators with which Hunyuan and Mistral fill their caches."""

from vllm import _custom_ops

from dsa_kv_cache import write_index_keys, write_latent


def _write_latent(latent, rope, pages, slots, kv_cache_dtype, scale, *unused, **also_unused):
    write_latent(pages, latent[: len(slots)], rope[: len(slots)] if rope.numel() else None, slots)


def _write_index_keys(keys, pages, slots, group_size, scale_format):
    assert (group_size, scale_format) == (128, "ue8m0")
    write_index_keys(pages, keys, slots)


_custom_ops.concat_and_cache_mla = _write_latent
_custom_ops.indexer_k_quant_and_cache = _write_index_keys

"""Every name that the backend takes from inside vLLM, and every patch that it applies there.

vLLM has no stable interface for replacing a sparse-attention indexer. The other modules import
these names from here, and `verify` checks them all before a model is built. They resolve on first
use, because vLLM loads the plugin into processes that never run a model.
"""

import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

_RELEASE = "0.35"

_SPARSE_MLA = "vllm.model_executor.layers.attention.sparse_mla_attention"
_MODEL = "vllm.models.deepseek_v32.attention"
_MODULES = {
    "AttentionBackend": "vllm.v1.attention.backend",
    "AttentionCGSupport": "vllm.v1.attention.backend",
    "AttentionMetadataBuilder": "vllm.v1.attention.backend",
    "CommonAttentionMetadata": "vllm.v1.attention.backend",
    "DeepseekV32Indexer": _MODEL,
    "ShardQMetadata": "vllm.v1.attention.ops.shardq",
    "SparseMLACommonImpl": _SPARSE_MLA,
    "SparseMLACommonMetadata": _SPARSE_MLA,
    "SparseMLACommonMetadataBuilder": _SPARSE_MLA,
    "SparseMLAPrefillRoute": "vllm.v1.attention.backends.mla.sparse_utils",
    "VllmConfig": "vllm.config",
    "extract_layer_index": "vllm.model_executor.models.utils",
    "get_current_vllm_config": "vllm.config",
    "get_dcp_group": "vllm.distributed",
    "get_forward_context": "vllm.forward_context",
    "sparse_attn_indexer": _MODEL,
    "split_decodes_and_prefills": "vllm.v1.attention.backends.utils",
}
# What the backend reads or overrides on those classes.
_MEMBERS = {
    "AttentionBackend": "supports_device_cpu_query_lens_mismatch validate_configuration",
    "AttentionMetadataBuilder": "build_for_cudagraph_capture get_cudagraph_support "
    "reorder_batch_threshold supports_draft_decode_metadata_update update_draft_decode_metadata",
    "CommonAttentionMetadata": "block_table_tensor max_query_len max_seq_len num_actual_tokens "
    "num_reqs query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound slot_mapping",
    "ShardQMetadata": "attn_metadata local_token_ids num_decode_tokens",
    "SparseMLACommonImpl": "can_return_lse_for_decode forward_mqa init_topk_indices_buffer "
    "process_weights_after_loading supports_dcp supports_dense_mha_prefill supports_pcp "
    "supports_mtp_with_cp_non_trivial_interleave_size supports_shardq topk_indices_buffer",
    "SparseMLACommonMetadata": "num_decode_tokens num_decodes prefill shardq topk_start",
    "SparseMLAPrefillRoute": "DENSE_MHA",
    "VllmConfig": "try_verify_and_update_config",
}
# The model passes these to `sparse_attn_indexer` by position.
_INDEXER_ARGUMENTS = {
    1: "k_cache_prefix",
    2: "kv_cache",
    3: "q_quant",
    6: "weights",
    13: "topk_indices_buffer",
}

# vLLM prints only the loggers below its own.
logger = logging.getLogger("vllm.dsa_backend")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    verify()
    return _resolve(name)


def check_release() -> None:
    import vllm

    if vllm.__version__.split(".")[:2] != _RELEASE.split("."):
        raise ValueError(
            f"The DSA attention backend needs vLLM {_RELEASE}, but {vllm.__version__} is installed"
        )


@functools.cache
def verify() -> None:
    """Refuse a vLLM that lacks anything the backend relies on."""
    check_release()
    missing = [f"{module}.{name}" for name, module in _MODULES.items() if _resolve(name) is None]
    if not missing:
        missing = _missing_members() + _moved_indexer_arguments()
    if missing:
        raise ValueError(
            "The DSA attention backend cannot work with this build of vLLM, which lacks "
            + ", ".join(missing)
        )


def register_backend(name: str, class_path: str, check_config: Callable[[Any], None]) -> None:
    """Add the backend's name, and have `check_config` see every engine configuration.

    Some models never ask for their attention backend, so only the configuration shows that the
    user selected one.
    """
    try:
        from vllm.config import VllmConfig
        from vllm.v1.attention.backends import registry

        if name in registry.AttentionBackendEnum.__members__:
            return
        verify_config = VllmConfig.try_verify_and_update_config
        member = registry.AttentionBackendEnum.register(name, class_path)
    except (ImportError, AttributeError) as error:
        # Raising here would stop engines that select another backend too.
        logger.warning("The %s attention backend needs vLLM %s: %s", name, _RELEASE, error)
        return

    @functools.wraps(verify_config)
    def verify_with_backend(config: Any) -> None:
        check_config(config)
        verify_config(config)

    VllmConfig.try_verify_and_update_config = verify_with_backend
    # A spawned process unpickles its configuration before it loads any plugin.
    member.__reduce_ex__ = lambda protocol: (_unpickle_backend, (name, class_path, check_config))


def replace_indexer(indexer: Any, select: Callable[..., None], cache_backend: type) -> None:
    """Make one layer call `select(pages, q, weights, indices)` in place of vLLM's indexer."""
    _install_indexer_dispatch()
    indexer.k_cache.get_attn_backend = lambda: cache_backend
    indexer.k_cache.dsa_select = select


@functools.cache
def _install_indexer_dispatch() -> None:
    # The model builds a pluggable indexer layer, but then calls this function instead.
    model: Any = importlib.import_module(_MODEL)
    stock_indexer = model.sparse_attn_indexer
    get_forward_context = _resolve("get_forward_context")

    @functools.wraps(stock_indexer)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        cache_name, *tensors = (arguments[position] for position in _INDEXER_ARGUMENTS)
        cache = get_forward_context().no_compile_layers[cache_name]
        if select := getattr(cache, "dsa_select", None):
            return select(*tensors)
        return stock_indexer(*arguments, **options)

    model.sparse_attn_indexer = dispatch


def _unpickle_backend(name: str, class_path: str, check_config: Callable[[Any], None]) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register_backend(name, class_path, check_config)
    return AttentionBackendEnum[name]


def _resolve(name: str) -> Any:
    try:
        return getattr(importlib.import_module(_MODULES[name]), name, None)
    except ModuleNotFoundError as error:
        if _MODULES[name].startswith(str(error.name)):
            return None
        raise


def _missing_members() -> list[str]:
    missing = []
    for name, members in _MEMBERS.items():
        owner = _resolve(name)
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        present = {field.name for field in fields}
        missing += [
            f"{name}.{member}"
            for member in members.split()
            if member not in present and not hasattr(owner, member)
        ]
    return missing


def _moved_indexer_arguments() -> list[str]:
    actual = dict(enumerate(inspect.signature(_resolve("sparse_attn_indexer")).parameters))
    return [
        f"{name} as argument {position} of sparse_attn_indexer"
        for position, name in _INDEXER_ARGUMENTS.items()
        if actual.get(position) != name
    ]

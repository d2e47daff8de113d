"""Every name that the backend takes from inside vLLM, and every patch that it applies there.

vLLM has no stable interface for replacing a sparse-attention indexer. The other modules import
these names from here, and `verify` checks a model's before it is built. They resolve on first
use, because vLLM loads the plugin into processes that never run a model.
"""

import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

_RELEASES = ("0.35", "0.36")
_NEEDED = "vLLM " + " or ".join(_RELEASES)

_SPARSE_MLA = "vllm.model_executor.layers.attention.sparse_mla_attention"
_MODEL = "vllm.models.deepseek_v32.attention"
_V32_KERNELS = "vllm.models.deepseek_v32.common.kernels"
_MISTRAL_KERNELS = "vllm.models.mistral.nvidia.ops.indexer"
_V4 = "vllm.models.deepseek_v4"
# Where each name lives. After a colon comes vLLM's own spelling.
_COMMON = {
    "AttentionBackend": "vllm.v1.attention.backend",
    "AttentionCGSupport": "vllm.v1.attention.backend",
    "AttentionMetadataBuilder": "vllm.v1.attention.backend",
    "CommonAttentionMetadata": "vllm.v1.attention.backend",
    "VllmConfig": "vllm.config",
    "eager_break_during_capture": "vllm.compilation.breakable_cudagraph",
    "extract_layer_index": "vllm.model_executor.models.utils",
    "get_current_vllm_config": "vllm.config",
    "get_dcp_group": "vllm.distributed",
    "get_forward_context": "vllm.forward_context",
    "get_pp_indices": "vllm.distributed.utils",
    "get_tp_group": "vllm.distributed",
    "is_forward_context_available": "vllm.forward_context",
    "max_decode_query_len": "vllm.v1.attention.backend",
    "split_decodes_and_prefills": "vllm.v1.attention.backends.utils",
}
_LATENT_NAMES = {
    "DeepseekV32Indexer": _MODEL,
    "ShardQMetadata": "vllm.v1.attention.ops.shardq",
    "SparseMLACommonImpl": _SPARSE_MLA,
    "SparseMLACommonMetadata": _SPARSE_MLA,
    "SparseMLACommonMetadataBuilder": _SPARSE_MLA,
    "SparseMLAPrefillRoute": "vllm.v1.attention.backends.mla.sparse_utils",
    "compute_skip_topk_layers": "vllm.model_executor.models.utils",
    "fused_q": _MODEL,
    "has_deep_gemm": "vllm.utils.import_utils",
    "indexer_k_quant_and_cache": "vllm._custom_ops",
    "sparse_attn_indexer": _MODEL,
    "v32_indexer_layer": f"{_MODEL}:SparseAttnIndexer",
    "v32_uses_mx_scales": f"{_V32_KERNELS}:mqa_logits_use_mx_scales",
}
_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_CONVERTED_NAMES = {
    "Attention": f"{_LAYERS}.attention",
    "AttentionImpl": "vllm.v1.attention.backend",
    "AttentionLayerBase": f"{_LAYERS}.attention_layer_base",
    "CUDAGraphMode": "vllm.config",
    "FullAttentionManager": "vllm.v1.core.single_type_kv_cache_manager",
    "LayerNameType": "vllm.utils.torch_utils",
    "LlamaDecoderLayer": f"{_MODELS}.llama",
    "LlamaForCausalLM": f"{_MODELS}.llama",
    "MLAAttentionSpec": "vllm.v1.kv_cache_interface",
    "QKVParallelLinear": f"{_LAYERS}.linear",
    "Qwen3MoeModel": f"{_MODELS}.qwen3_moe",
    "Qwen3MoeSparseMoeBlock": f"{_MODELS}.qwen3_moe",
    "RMSNorm": f"{_LAYERS}.layernorm",
    "RowParallelLinear": f"{_LAYERS}.linear",
    "SparseCacheRole": "vllm.v1.kv_cache_interface",
    "decode_layer_name": "vllm.utils.torch_utils:_resolve_layer_name",
    "direct_register_custom_op": "vllm.utils.torch_utils",
    "encode_layer_name": "vllm.utils.torch_utils:_encode_layer_name",
    "get_rope": f"{_LAYERS}.rotary_embedding",
}
_V32_FP8_KERNELS = {"_fused_norm_rope_kernel": _V32_KERNELS}
_HUNYUAN_NAMES = {
    "HYV4ForCausalLM": "vllm.models.hy_v4.nvidia.model",
    "hunyuan_indexer_layer": "vllm.models.hy_v4.nvidia.attention:SparseAttnIndexer",
}
_MISTRAL_NAMES = {
    "mistral_indexer_layer": "vllm.models.mistral.nvidia.indexer:SparseAttnIndexer",
    "mistral_uses_mx_scales": f"{_MISTRAL_KERNELS}:mqa_logits_use_mx_scales",
}
_MISTRAL_FP8_KERNELS = {
    "_fused_indexer_q_rope_quant_kernel": "vllm.model_executor.layers.sparse_attn_indexer",
    "_indexer_k_kernel": _MISTRAL_KERNELS,
    "_indexer_q_kernel": _MISTRAL_KERNELS,
}
_V4_NAMES = {
    "DeepseekSparseSWABackend": "vllm.v1.attention.backends.mla.sparse_swa",
    "DeepseekV4FlashMLAAttention": f"{_V4}.nvidia.flashmla",
    "DeepseekV4ForCausalLM": f"{_V4}.nvidia.model",
    "DeepseekV4IndexerBackend": "vllm.v1.attention.backends.mla.indexer",
    "DeepseekV4SparseMLABackend": f"{_V4}.sparse_mla",
    "get_compressed_slot_mapping": "vllm.v1.attention.backends.mla.compressor_utils",
    "v4_indexer_layer": f"{_V4}.attention:SparseAttnIndexer",
    "v4_layer_selector": f"{_V4}.nvidia.model:_select_dsv4_attn_cls",
    "v4_uses_mx_scales": f"{_V4}.common.ops.fused_compress_quant_cache:mqa_logits_use_mx_scales",
}
# A worker imports only its own model.
_GROUPS = {
    "common": _COMMON,
    "converted": _CONVERTED_NAMES,
    "hunyuan": _HUNYUAN_NAMES,
    "latent": _LATENT_NAMES,
    "mistral": _MISTRAL_NAMES,
    "mistral_fp8_kernels": _MISTRAL_FP8_KERNELS,
    "v32_fp8_kernels": _V32_FP8_KERNELS,
    "v4": _V4_NAMES,
}
_PLACES = {name: place for group in _GROUPS.values() for name, place in group.items()}
# What the backend reads or overrides on those classes.
_MEMBERS = {
    "Attention": "process_weights_after_loading",
    "AttentionBackend": "supports_device_cpu_query_lens_mismatch validate_configuration",
    "AttentionLayerBase": "bind_kv_cache get_attn_backend get_kv_cache_config",
    "AttentionMetadataBuilder": "build_for_cudagraph_capture get_cudagraph_support "
    "reorder_batch_threshold supports_draft_decode_metadata_update update_draft_decode_metadata",
    "CommonAttentionMetadata": "block_table_tensor max_query_len max_seq_len num_actual_tokens "
    "num_reqs query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound slot_mapping",
    "DeepseekV4FlashMLAAttention": "backend_cls forward_mqa get_padded_num_q_heads swa_backend_cls",
    "FullAttentionManager": "layer_config",
    "LlamaForCausalLM": "_init_model",
    "MLAAttentionSpec": "cache_role max_tp_shards",
    "Qwen3MoeModel": "hf_to_vllm_mapper",
    "ShardQMetadata": "attn_metadata local_token_ids num_decode_tokens",
    "SparseMLACommonImpl": "can_return_lse_for_decode forward_mqa init_topk_indices_buffer "
    "process_weights_after_loading supports_dcp supports_dense_mha_prefill supports_pcp "
    "supports_mtp_with_cp_non_trivial_interleave_size supports_shardq topk_indices_buffer",
    "SparseMLACommonMetadata": "num_decode_tokens num_decodes prefill shardq",
    "SparseMLAPrefillRoute": "DENSE_MHA",
    "VllmConfig": "try_verify_and_update_config",
}
# What the backend passes or receives by name.
_PARAMETERS = {
    "Attention": "attn_backend cache_config quant_config prefix",
    "LlamaDecoderLayer": "attn_layer_type",
    "LlamaForCausalLM": "layer_type",
    "fused_q": "index_rope_interleave quantize_mqa",
    "get_compressed_slot_mapping": "num_tokens slot_mapping query_start_loc seq_lens block_table "
    "block_size compress_ratio out",
    "hunyuan_indexer_layer": "k_cache topk_indices_buffer",
    "mistral_indexer_layer": "k_cache topk_indices_buffer",
    "v32_indexer_layer": "k_cache topk_indices_buffer",
    "v4_indexer_layer": "k_cache topk_indices_buffer",
    "v4_layer_selector": "vllm_config",
}
# The model passes these to `sparse_attn_indexer` by position.
_INDEXER_ARGUMENTS = {
    1: "k_cache_prefix",
    2: "kv_cache",
    3: "q_quant",
    6: "weights",
    13: "topk_indices_buffer",
}
# And these to `fused_q`.
_QUERY_ARGUMENTS = {
    0: "positions",
    1: "q_pe",
    2: "q_pe_cos_sin_cache",
    3: "index_q",
    4: "index_q_cos_sin_cache",
    7: "index_weights",
    8: "index_weights_softmax_scale",
    9: "index_weights_head_scale",
}
_POSITIONS = {"fused_q": _QUERY_ARGUMENTS, "sparse_attn_indexer": _INDEXER_ARGUMENTS}

Hook = Callable[[Any], None]
Predicate = Callable[[Any], bool]

# vLLM prints only the loggers below its own.
logger = logging.getLogger("vllm.dsa_backend")


def __getattr__(name: str) -> Any:
    for group, names in _GROUPS.items():
        if name in names:
            verify(group)
            return _resolve(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def check_release() -> None:
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in _RELEASES:
        raise ValueError(
            f"The DSA attention backend needs {_NEEDED}, but {vllm.__version__} is installed"
        )


@functools.cache
def verify(group: str = "common") -> None:
    """Refuse a vLLM that lacks anything the backend relies on."""
    check_release()
    names = _GROUPS[group]
    missing = [".".join(_locate(name)) for name in names if _resolve(name) is None]
    if not missing:
        missing = [gap for name in names for gap in _missing_members(name) + _moved_arguments(name)]
    if missing:
        raise ValueError(
            "The DSA attention backend cannot work with this build of vLLM, which lacks "
            + ", ".join(missing)
        )


def verify_all() -> None:
    for group in _GROUPS:
        verify(group)


def register_backend(name: str, class_path: str, check_config: Hook, prepare_worker: Hook) -> None:
    """Add the backend's name, and show the hooks every engine's and every worker's configuration.

    Some models never ask for their attention backend, so only the configuration shows that the
    user selected one.
    """
    try:
        from vllm.config import VllmConfig
        from vllm.v1.attention.backends import registry
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        if name in registry.AttentionBackendEnum.__members__:
            return
        verify_config = VllmConfig.try_verify_and_update_config
        init_device = WorkerWrapperBase.init_device
        member = registry.AttentionBackendEnum.register(name, class_path)
    except (ImportError, AttributeError) as error:
        # Raising here would stop engines that select another backend too.
        logger.warning("The %s attention backend needs %s: %s", name, _NEEDED, error)
        return

    @functools.wraps(verify_config)
    def verify_with_backend(config: Any) -> None:
        check_config(config)
        verify_config(config)

    @functools.wraps(init_device)
    def init_device_with_backend(worker: Any) -> None:
        init_device(worker)
        prepare_worker(worker.vllm_config)

    VllmConfig.try_verify_and_update_config = verify_with_backend
    WorkerWrapperBase.init_device = init_device_with_backend
    # A spawned process unpickles its configuration before it loads any plugin.
    registration = (name, class_path, check_config, prepare_worker)
    member.__reduce_ex__ = lambda protocol: (_unpickle_backend, registration)


def register_models(module: str, architectures: Iterable[str]) -> None:
    """vLLM imports the module only when it meets one of these architectures."""
    from vllm import ModelRegistry

    for name in set(architectures) - set(ModelRegistry.get_supported_archs()):
        ModelRegistry.register_model(name, f"{module}:{name}")


def cache_scales(layer: Any) -> tuple[Any, Any]:
    """What an `Attention` layer's FP8 keys and values are multiplied by."""
    return layer._k_scale, layer._v_scale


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


@functools.cache
def replace_query_preparation(ours: Callable[..., Any], our_attention: type) -> None:
    """Make models with `our_attention` call `ours`. Other engines in the process keep vLLM's."""
    stock, get_step = __getattr__("fused_q"), _resolve("get_forward_context")

    @functools.wraps(stock)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        layers = get_step().no_compile_layers.values()
        is_ours = any(isinstance(getattr(layer, "impl", None), our_attention) for layer in layers)
        if not is_ours or options["quantize_mqa"]:  # a draft's own backend may want FP8 queries
            return stock(*arguments, **options)
        needed = (arguments[position] for position in _QUERY_ARGUMENTS)
        return ours(*needed, options["index_rope_interleave"])

    _rebind("fused_q", dispatch)


@functools.cache
def substitute(name: str, ours: Callable[..., Any], is_selected: Predicate) -> None:
    """Make models that select the backend build `ours` in place of `name`, with keywords only."""
    stock, get_config = __getattr__(name), _resolve("get_current_vllm_config")

    @functools.wraps(stock, updated=())
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if is_selected(get_config()):
            return ours(**inspect.signature(stock).bind(*arguments, **options).arguments)
        return stock(*arguments, **options)

    _rebind(name, dispatch)


@functools.cache
def rename_weights(model: str, rename: Callable[[str], str]) -> None:
    """Make a model class load each weight under `rename(name)`, which must keep vLLM's names."""
    owner = __getattr__(model)
    stock = owner.load_weights

    @functools.wraps(stock)
    def load_weights(self: Any, weights: Iterable[tuple[str, Any]]) -> Any:
        return stock(self, ((rename(name), weight) for name, weight in weights))

    owner.load_weights = load_weights


@functools.cache
def keep_fp32_index_scales(name: str, our_metadata: type) -> None:
    """On SM100, vLLM's writers store an index key's scale as four E8M0 bytes, for DeepGEMM."""
    if not __getattr__(name)():
        return
    is_stepping = _resolve("is_forward_context_available")
    get_step = _resolve("get_forward_context")

    def uses_mx_scales() -> bool:
        step = get_step().attn_metadata if is_stepping() else None
        return isinstance(step, dict) and our_metadata not in map(type, step.values())

    _rebind(name, uses_mx_scales)


@functools.cache
def rebuild_kernels(group: str, rebuild: Callable[[Any], Any]) -> None:
    """Replace Triton kernels for the whole process, on cards where vLLM cannot use them."""
    for name in _GROUPS[group]:
        _rebind(name, rebuild(__getattr__(name)))


def _unpickle_backend(name: str, *registration: Any) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register_backend(name, *registration)
    return AttentionBackendEnum[name]


def _locate(name: str) -> tuple[str, str]:
    module, _, attribute = _PLACES[name].partition(":")
    return module, attribute or name


def _resolve(name: str) -> Any:
    module, attribute = _locate(name)
    try:
        return getattr(importlib.import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        if module.startswith(str(error.name)):
            return None
        raise


def _rebind(name: str, value: Any) -> None:
    module, attribute = _locate(name)
    setattr(importlib.import_module(module), attribute, value)


def _missing_members(name: str) -> list[str]:
    owner = _resolve(name)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    present = {field.name for field in fields}
    return [
        f"{name}.{member}"
        for member in _MEMBERS.get(name, "").split()
        if member not in present and not hasattr(owner, member)
    ]


def _moved_arguments(name: str) -> list[str]:
    positions = _POSITIONS.get(name, {})
    keywords = _PARAMETERS.get(name, "").split()
    if not positions and not keywords:
        return []
    actual, owner = dict(enumerate(inspect.signature(_resolve(name)).parameters)), _locate(name)[1]
    moved = [
        f"{argument} as argument {position} of {owner}"
        for position, argument in positions.items()
        if actual.get(position) != argument
    ]
    return moved + [f"the argument {k} of {owner}" for k in keywords if k not in actual.values()]

"""Which engine configurations the backend accepts. Anything else is refused by name at start-up."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, block_support, internals, saved

NAME = "DSA"
FP8_PAGES = "fp8_ds_mla"
PAGE_SIZE = 64
GPU_GENERATIONS = (8, 9, 10, 12)
HOPPER = 90
SELECTIONS = "dsa_selections"  # in an engine's `additional_config` and a request's `extra_args`

CONVERTED_MODELS = tuple(f.architectures[0] for f in models.all_families() if f.converted_from)

_WIDTHS = {
    "latent": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "compressed": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "grouped": {"index_head_dim": 128},
}
_V4_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# vLLM's kernel that normalises the queries and writes the window is built for these alone.
_V4_HEADS = (8, 16, 32, 64, 128)
_REFUSAL = f"The {NAME} attention backend does not support"
_LIMITS = {"index_topk": 2048, "index_n_heads": 64}
_FP8_ALIASES = ("fp8", "fp8_e4m3")
_CACHE_DTYPES = ("auto", "bfloat16", *_FP8_ALIASES, FP8_PAGES)


def check_config(config: Any) -> None:
    """If a `VllmConfig` needs the backend, refuse what it cannot run and fix the page format."""
    speculation = config.speculative_config
    is_separate = speculation is not None and speculation.method == "draft_model"
    if is_separate and speculation.draft_model_config.architecture in CONVERTED_MODELS:
        _refuse(["a converted model as the draft model (use its dense original)"])
    if config.model_config is None or not (is_selected(config) or is_converted(config)):
        return
    internals.check_release()
    family = family_of(config)
    adapter = adapters.find(family)
    if adapter.is_hybrid:
        _name_the_indexer(config.model_config, family)
    _refuse(
        [
            *_unsupported_model(config.model_config, family),
            *_unsupported_options(config, adapter),
            *_unsupported_parallelism(config),
            *_unsupported_while_recording(config),
            *_unsupported_while_invariant(config, family),
            *_unsupported_while_offloading(config, family),
            *_unsupported_by_kind(config, family),
        ]
    )
    if is_converted(config):
        # Its layers name their backend themselves. A dense draft model must not inherit ours.
        if is_selected(config):
            config.attention_config.backend = None
        return
    if family.kind == "blocked":  # its pages are as vLLM has them
        return
    saved.complete_config(config, family.implied)
    # On SM100, vLLM would turn "auto" into BF16, which a draft model's check would then refuse.
    config.attention_config.indexer_logits_dtype = "float32"
    # vLLM reads "fp8" as the 656-byte format only for backends that it knows by name.
    if config.cache_config.cache_dtype in _FP8_ALIASES:
        config.cache_config.cache_dtype = FP8_PAGES
    # On SM100 it would turn this model's "auto" into an FP8 format that we do not read.
    if adapter.has_pools and config.cache_config.cache_dtype == "auto" and internals.is_sm100():
        config.cache_config.cache_dtype = "bfloat16"


def check_gpu(config: Any, capability: int) -> None:
    if capability // 10 not in GPU_GENERATIONS:
        _refuse([f"SM{capability} GPUs (only SM80 to SM89, SM90, SM10x and SM12x)"])
    family, name = family_of(config), config.model_config.architecture
    if capability >= HOPPER:
        return
    adapter = adapters.find(family)
    if name in family.wrappers and adapter.wrapper_needs_hopper:
        _refuse([f"{name} on SM{capability}: vLLM's indexer for it converts to FP8 in Triton"])
    if adapter.is_hybrid:
        _refuse([f"{name} on SM{capability}: vLLM's kernels for it need SM90 or later"])
    if family.kind == "compressed":
        _refuse(
            [
                f"DeepSeek-V4 on SM{capability}: vLLM runs its hyper-connections and its FP8 "
                "output projection on DeepGEMM, which needs SM90 or later"
            ]
        )


def family_of(config: Any) -> models.Family:
    architecture = config.model_config.architecture
    family = models.find_family(architecture) or _wrapped_family(config.model_config)
    if family is None or family not in adapters.served():
        served = ", ".join(other.architectures[0] for other in adapters.served())
        raise ValueError(f"{_REFUSAL} the model {architecture} (it serves {served})")
    return family


def _wrapped_family(model: Any) -> models.Family | None:
    """A wrapper such as Pixtral also holds dense models."""
    family = models.find_family(model.hf_text_config.model_type)
    return family if family and model.architecture in family.wrappers else None


def _refuse(refusals: list[str]) -> None:
    if refusals:
        raise ValueError(f"{_REFUSAL} {'; '.join(refusals)}")


def is_selected(config: Any) -> bool:
    attention = config.attention_config
    backend = getattr(attention, "backend_per_kind", {}).get("mla_attention", attention.backend)
    return backend is not None and backend.name == NAME


def is_converted(config: Any) -> bool:
    return config.model_config is not None and config.model_config.architecture in CONVERTED_MODELS


def is_recording(config: Any) -> bool:
    extra = config.additional_config
    is_asked = isinstance(extra, dict) and bool(extra.get(SELECTIONS))
    return is_asked and (is_selected(config) or is_converted(config))


def is_offloading(config: Any) -> bool:
    """vLLM infers `hisparse_config` from the connector only after our checks."""
    transfer = config.kv_transfer_config
    is_connected = transfer is not None and transfer.has_connector("HiSparseConnector")
    return is_connected or config.attention_config.hisparse_config is not None


def _name_the_indexer(model: Any, family: models.Family) -> None:
    """Give its sizes the names that they have in the other models' configurations."""
    layers = [layer for layer in family.describe(model.hf_config) if layer.kind == "latent"]
    indexer = layers[0].indexer if layers else None
    if indexer is None or not all(layer.is_sparse for layer in layers):
        raise ValueError(f"{_REFUSAL} {model.architecture} unless all its attention is sparse")
    text = model.hf_text_config
    text.index_n_heads, text.index_head_dim = indexer.heads, indexer.width


def _unsupported_model(model: Any, family: models.Family) -> Iterator[str]:
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
    if family.kind == "blocked":
        return
    unrotated = {"qk_rope_head_dim": 0} if adapters.find(family).has_pools else {}
    for name, width in (_WIDTHS[family.kind] | unrotated).items():
        if (value := getattr(model.hf_text_config, name, None)) != width:
            yield f"a model with {name}={value} (only {width})"
    for name, limit in _LIMITS.items():
        if (value := getattr(model.hf_text_config, name)) > limit:
            yield f"a model with {name}={value} (at most {limit})"


def _unsupported_by_kind(config: Any, family: models.Family) -> Iterator[str]:
    if family.kind == "latent":
        return _unsupported_by_latent_models(config, adapters.find(family))
    if family.kind == "compressed":
        return _unsupported_by_v4(config)
    if family.kind == "blocked":
        return block_support.unsupported(config, family)
    return _unsupported_by_converted_models(config)


def _unsupported_by_v4(config: Any) -> Iterator[str]:
    model, parallel = config.model_config.hf_text_config, config.parallel_config
    if model.compress_rates != _V4_RATIOS:
        yield f"DeepSeek-V4 with compress_rates={model.compress_rates} (only 4 and 128)"
    if getattr(model, "vision_n_layers", 0):
        yield "DeepSeek-V4 with a vision tower, whose image tokens attend in both directions"
    if (heads := model.num_attention_heads // parallel.tensor_parallel_size) not in _V4_HEADS:
        yield f"DeepSeek-V4 with {heads} heads a rank (only {', '.join(map(str, _V4_HEADS))})"
    if config.cache_config.cache_dtype == "bfloat16":
        yield "DeepSeek-V4 with --kv-cache-dtype bfloat16 (its pages are FP8)"
    if parallel.decode_context_parallel_size > 1:
        yield "DeepSeek-V4 with --decode-context-parallel-size above 1"
    if config.speculative_config and config.speculative_config.method == "dspark":
        yield "DeepSeek-V4 with DSpark speculation, whose drafts attend in both directions"


def _unsupported_by_latent_models(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
    model, speculation = config.model_config, config.speculative_config
    name = model.architecture
    if adapter.has_dense_layers and "full_attention" in (
        model.hf_text_config.layer_types or ["full_attention"]
    ):
        yield f"{name} with full_attention layers"
    is_sharded = config.parallel_config.decode_context_parallel_size > 1
    if is_sharded and not adapter.has_context_parallelism:
        yield f"{name} with --decode-context-parallel-size above 1"
    if speculation and speculation.method in adapter.refused_speculation:
        yield f"{name} with {speculation.method} speculation"
    if adapter.is_hybrid:
        yield from (f"{name} with {option}" for option in _unsupported_by_hybrids(config, adapter))


def _unsupported_by_hybrids(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
    extra = config.additional_config
    if adapter.has_pools:
        yield from _unsupported_with_pools(config)
    elif isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized":
        yield "decode_backend latency_specialized, which has attention kernels of its own"
    if config.model_config.is_mm_prefix_lm:
        yield "is_mm_prefix_lm, where image tokens attend in both directions"
    if config.cache_config.use_replayssm:
        yield "--use-replayssm"
    if is_recording(config):
        yield SELECTIONS


def _unsupported_with_pools(config: Any) -> Iterator[str]:
    model = config.model_config.hf_text_config
    if (pool := model.index_kpool) < 2 or pool & (pool - 1):
        yield f"index_kpool={pool} (only powers of two from 2)"
    if not model.index_kpool_always_select_tail:
        yield "index_kpool_always_select_tail=False"
    if any(layer.indices_from is not None for layer in models.describe(model)):
        yield "shared selections (indexer_types), which vLLM ignores"
    if model.linear_head_dim != 128:
        yield f"linear_head_dim={model.linear_head_dim} (only 128)"
    if model.linear_lower_bound is None:
        yield "linear_lower_bound=None"
    if config.parallel_config.pipeline_parallel_size > 1:
        yield "--pipeline-parallel-size above 1"
    # A hit within a pool would not restore the keys that precede it there.
    if (unit := config.cache_config.prefix_match_unit) and unit % pool:
        yield f"--prefix-match-unit {unit} (only multiples of {pool})"


def _unsupported_by_converted_models(config: Any) -> Iterator[str]:
    model, cache = config.model_config.hf_config, config.cache_config
    parallel = config.parallel_config
    layers, stages = models.describe(model), parallel.pipeline_parallel_size
    if (fraction := model.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        yield f"a converted model with partial_rotary_factor={fraction}"
    if cache.cache_dtype == FP8_PAGES:
        yield f"a converted model with --kv-cache-dtype {FP8_PAGES} (use fp8)"
    if cache.user_specified_block_size and cache.block_size % PAGE_SIZE:
        yield f"--block-size {cache.block_size} (only multiples of {PAGE_SIZE})"
    # A connector that works layer by layer would leave the index keys behind.
    if config.kv_transfer_config is not None or cache.kv_offloading_size:
        yield "a converted model with a KV connector or --kv-offloading-size"
    if parallel.decode_context_parallel_size > 1:
        yield "a converted model with --decode-context-parallel-size above 1"
    for stage in range(1, stages):
        first, _ = internals.get_pp_indices(len(layers), stage, stages)
        if layers[first].indices_from is not None:
            yield (
                f"a pipeline stage that begins with layer {first}, which shares an earlier "
                "layer's selection (VLLM_PP_LAYER_PARTITION moves the boundary)"
            )


def _unsupported_options(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
    attention = config.attention_config
    # The reference operators, which run where there is no GPU, also take FP32.
    dtypes = ("bfloat16", "float32") if config.device_config.device_type == "cpu" else ("bfloat16",)
    choices = {
        "--dtype": (str(config.model_config.dtype).removeprefix("torch."), dtypes),
        "--kv-cache-dtype": (config.cache_config.cache_dtype, _CACHE_DTYPES),
        "indexer_kv_dtype": (attention.indexer_kv_dtype, adapter.index_dtypes),
        "indexer_logits_dtype": (attention.indexer_logits_dtype, ("auto", "float32")),
        "sparse_mla_shard_q_mode": (attention.sparse_mla_shard_q_mode, ("default",)),
        "sparse_indexer_topk_backend": (
            config.kernel_config.sparse_indexer_topk_backend,
            ("auto",),
        ),
    }
    for option, (value, accepted) in choices.items():
        if value not in accepted:
            yield f"{option} {value} (only {', '.join(accepted)})"
    if config.speculative_config and config.speculative_config.enable_adaptive_verification:
        yield "enable_adaptive_verification"


def _unsupported_while_recording(config: Any) -> Iterator[str]:
    if not is_recording(config):
        return
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1:
        yield "selections with --decode-context-parallel-size above 1, where a rank holds a part"
    if config.kv_transfer_config is not None or config.cache_config.kv_offloading_size:
        yield "selections with a KV connector or --kv-offloading-size, whose tokens select nothing"
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    if is_launched and parallel.pipeline_parallel_size > 1:
        yield "selections with pipeline stages under an external launcher"


def _unsupported_while_invariant(config: Any, family: models.Family) -> Iterator[str]:
    if not internals.is_batch_invariant():
        return
    if not adapters.find(family).is_batch_invariant:
        yield f"VLLM_BATCH_INVARIANT=1 with {family.name}"
    if config.parallel_config.decode_context_parallel_size > 1:
        yield "VLLM_BATCH_INVARIANT=1 with --decode-context-parallel-size above 1"


def _unsupported_while_offloading(config: Any, family: models.Family) -> Iterator[str]:
    if not is_offloading(config):
        return
    if not adapters.find(family).can_offload:
        yield f"HiSparse with {family.name}"
    if not internals.has_group("offload"):
        yield "HiSparse on vLLM 0.35"
    if is_recording(config):
        yield "HiSparse with selections"
    speculation = config.speculative_config
    if speculation and speculation.method not in ("mtp", "ngram"):
        yield f"HiSparse with {speculation.method} speculation (only mtp and ngram)"


def _unsupported_parallelism(config: Any) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size above 1"
    if parallel.use_ubatching:
        yield "micro-batching (--enable-dbo, --ubatch-size)"
    # Pipeline stages pass on one copy of the shared indices, but each rank holds its own.
    if parallel.decode_context_parallel_size > 1 and parallel.pipeline_parallel_size > 1:
        yield "--decode-context-parallel-size together with --pipeline-parallel-size"

"""Which engine configurations the backend accepts. Anything else is refused by name at start-up."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, blocks, internals, saved, support
from dsa_backend.vllm.adapters import Adapter

# Features that no model takes together, and why.
_CONFLICTS = {
    (adapters.CONTEXT_PARALLELISM, adapters.PIPELINE): "stages pass on one rank's shared indices",
    (adapters.SELECTIONS, adapters.CONTEXT_PARALLELISM): "a rank holds a part",
    (adapters.SELECTIONS, adapters.CONNECTOR): "its tokens select nothing",
    (adapters.HISPARSE, adapters.SELECTIONS): "",
    (adapters.INVARIANCE, adapters.CONTEXT_PARALLELISM): "",
}
_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# vLLM's kernel that normalises V4's queries and writes its window is built for these alone.
_COMPRESSED_HEADS = (8, 16, 32, 64, 128)


def check_config(config: Any) -> None:
    """If a `VllmConfig` needs the backend, refuse what it cannot run and settle the rest."""
    speculation = config.speculative_config
    is_separate = speculation is not None and speculation.method == "draft_model"
    if is_separate and speculation.draft_model_config.architecture in support.CONVERTED_MODELS:
        _refuse("a converted model as the draft model (use its dense original)")
    if config.model_config is None or not support.needs_backend(config):
        return
    internals.check_release()
    family, features = support.family_of(config), _features(config)
    adapter = adapters.find(family)
    if adapter.is_hybrid:
        _name_the_indexer(config.model_config, family)
    causes = [
        *_unsupported_sizes(config.model_config.hf_text_config, family, adapter),
        *(feature for feature in features if feature in adapter.refuses),
        *_BY_KIND[family.kind](config, adapter),
    ]
    _refuse(
        *(f"{family.name} with {cause}" for cause in causes),
        *_unsupported_options(config, adapter),
        *_unsupported_combinations(config, features),
    )
    _settle(config, family, adapter)


def check_gpu(config: Any, capability: int) -> None:
    if capability // 10 not in support.GPU_GENERATIONS:
        _refuse(f"SM{capability} GPUs (only SM80 to SM89, SM90, SM10x and SM12x)")
    family, architecture = support.family_of(config), config.model_config.architecture
    adapter = adapters.find(family)
    name, reason = family.name, adapter.needs_hopper
    if not reason and architecture in family.wrappers:
        name, reason = architecture, adapter.wrapper_needs_hopper
    if reason and capability < support.HOPPER:
        _refuse(f"{name} on SM{capability}: {reason}")


def _refuse(*refusals: str) -> None:
    if refusals:
        raise ValueError(f"{support.REFUSAL} {'; '.join(refusals)}")


def _settle(config: Any, family: models.Family, adapter: Adapter) -> None:
    if support.is_converted(config) and support.is_selected(config):
        # Its layers name their backend themselves. A dense draft model must not inherit ours.
        config.attention_config.backend = None
    if family.kind in ("grouped", "blocked"):  # whose pages are as vLLM has them
        return
    saved.complete_config(config, family.implied)
    # On SM100, vLLM would turn "auto" into BF16, which a draft model's check would then refuse.
    config.attention_config.indexer_logits_dtype = "float32"
    # vLLM reads "fp8" as the 656-byte format only for backends that it knows by name.
    if config.cache_config.cache_dtype in ("fp8", "fp8_e4m3"):
        config.cache_config.cache_dtype = support.FP8_PAGES
    # On SM100 it would turn this model's "auto" into an FP8 format that we do not read.
    if adapter.has_pools and config.cache_config.cache_dtype == "auto" and internals.is_sm100():
        config.cache_config.cache_dtype = "bfloat16"


def _name_the_indexer(model: Any, family: models.Family) -> None:
    """Give its sizes the names that they have in the other models' configurations."""
    layers = [layer for layer in family.describe(model.hf_config) if layer.kind == "latent"]
    if not layers or layers[0].indexer is None or not all(layer.is_sparse for layer in layers):
        raise ValueError(
            f"{support.REFUSAL} {model.architecture} unless all its attention is sparse"
        )
    text, indexer = model.hf_text_config, layers[0].indexer
    text.index_n_heads, text.index_head_dim = indexer.heads, indexer.width


def _features(config: Any) -> list[str]:
    parallel, speculation = config.parallel_config, config.speculative_config
    is_used = {
        adapters.CONTEXT_PARALLELISM: parallel.decode_context_parallel_size > 1,
        adapters.PIPELINE: parallel.pipeline_parallel_size > 1,
        adapters.CONNECTOR: config.kv_transfer_config or config.cache_config.kv_offloading_size,
        adapters.HISPARSE: support.is_offloading(config),
        adapters.INVARIANCE: internals.is_batch_invariant(),
        adapters.SELECTIONS: support.is_recording(config),
        adapters.OWN_DECODE: support.extra(config, "decode_backend") == "latency_specialized",
    }
    features = [feature for feature in is_used if is_used[feature]]
    return [*features, f"{speculation.method} speculation"] if speculation else features


def _not_among(choices: Mapping[str, tuple[Any, Sequence[Any]]]) -> Iterator[str]:
    """`choices` has a value, and those that are accepted, under the words that lead up to it."""
    for words, (value, accepted) in choices.items():
        if value not in accepted:
            yield f"{words}{value} (only {', '.join(map(str, accepted))})"


def _unsupported_options(config: Any, adapter: Adapter) -> Iterator[str]:
    model, attention, parallel = (
        config.model_config,
        config.attention_config,
        config.parallel_config,
    )
    # The reference operators, which run where there is no GPU, also take FP32.
    dtypes = ("bfloat16", "float32") if config.device_config.device_type == "cpu" else ("bfloat16",)
    top_k_backend = config.kernel_config.sparse_indexer_topk_backend
    yield from _not_among(
        {
            "--model-impl ": (model.model_impl, ("auto", "vllm")),
            "--dtype ": (str(model.dtype).removeprefix("torch."), dtypes),
            "--kv-cache-dtype ": (config.cache_config.cache_dtype, adapter.cache_dtypes),
            "indexer_kv_dtype ": (attention.indexer_kv_dtype, adapter.index_dtypes),
            "indexer_logits_dtype ": (attention.indexer_logits_dtype, ("auto", "float32")),
            "sparse_mla_shard_q_mode ": (attention.sparse_mla_shard_q_mode, ("default",)),
            "sparse_indexer_topk_backend ": (top_k_backend, ("auto",)),
        }
    )
    if config.speculative_config and config.speculative_config.enable_adaptive_verification:
        yield "enable_adaptive_verification"
    if parallel.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size above 1"
    if parallel.use_ubatching:
        yield "micro-batching (--enable-dbo, --ubatch-size)"


def _unsupported_combinations(config: Any, features: list[str]) -> Iterator[str]:
    for (first, second), reason in _CONFLICTS.items():
        if first in features and second in features:
            yield f"{first} with {second}" + (reason and f" ({reason})")
    is_launched = config.parallel_config.distributed_executor_backend == "external_launcher"
    if is_launched and adapters.SELECTIONS in features and adapters.PIPELINE in features:
        yield f"{adapters.SELECTIONS} with pipeline stages under an external launcher"
    if adapters.HISPARSE in features:
        if not internals.has_group("offload"):
            yield "HiSparse on vLLM 0.35"
        speculation = config.speculative_config
        if speculation and speculation.method not in ("mtp", "ngram"):
            yield f"HiSparse with {speculation.method} speculation (only mtp and ngram)"


# What follows yields the end of "FAMILY with ...".


def _unsupported_sizes(model: Any, family: models.Family, adapter: Adapter) -> Iterator[str]:
    from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM
    from dsa_kernels.indexer.sm90.launch import HEAD_CLASSES
    from dsa_kernels.indexer.sm90.parameters import MAX_K

    if family.kind == "blocked":  # whose configurations name these sizes each in its own way
        layer = next((layer for layer in family.describe(model) if layer.indexer), None)
        if layer is None or layer.indexer is None:
            yield "no sparse layer"
            return
        widths = {
            "heads of width ": (layer.key_width, adapter.head_widths),
            "index heads of width ": (layer.indexer.width, (INDEX_DIM,)),
            "blocks of ": (layer.block, adapter.block_sizes),
        }
        counts = {"selected blocks": layer.indexer.top_k, "index heads": layer.indexer.heads}
    else:
        needed = {"index_head_dim": INDEX_DIM}
        if family.kind != "grouped":
            needed["kv_lora_rank" if family.kind == "latent" else "head_dim"] = LATENT_DIM
            needed["qk_rope_head_dim"] = 0 if adapter.has_pools else ROPE_DIM
        widths = {f"{name}=": (getattr(model, name, 0), (needed[name],)) for name in needed}
        counts = {"index_topk": model.index_topk, "index_n_heads": model.index_n_heads}
    yield from _not_among(widths)
    for (name, count), most in zip(counts.items(), (MAX_K, HEAD_CLASSES[-1]), strict=True):
        if count > most:
            yield f"{name}={count} (at most {most})"


def _unsupported_by_latent(config: Any, adapter: Adapter) -> Iterator[str]:
    model, cache = config.model_config.hf_text_config, config.cache_config
    if adapter.has_dense_layers and (
        not model.layer_types or "full_attention" in model.layer_types
    ):
        yield "full_attention layers"
    if adapter.is_hybrid and config.model_config.is_mm_prefix_lm:
        yield "is_mm_prefix_lm, where image tokens attend in both directions"
    if adapter.is_hybrid and cache.use_replayssm:
        yield "--use-replayssm"
    if not adapter.has_pools:
        return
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
    # A hit within a pool would not restore the keys that precede it there.
    if (unit := cache.prefix_match_unit) and unit % pool:
        yield f"--prefix-match-unit {unit} (only multiples of {pool})"


def _unsupported_by_compressed(config: Any, adapter: Adapter) -> Iterator[str]:
    model = config.model_config.hf_text_config
    if model.compress_rates != _RATIOS:
        yield f"compress_rates={model.compress_rates} (only 4 and 128)"
    if getattr(model, "vision_n_layers", 0):
        yield "a vision tower, whose image tokens attend in both directions"
    heads = model.num_attention_heads // config.parallel_config.tensor_parallel_size
    if heads not in _COMPRESSED_HEADS:
        yield f"{heads} heads a rank (only {', '.join(map(str, _COMPRESSED_HEADS))})"


def _unsupported_by_grouped(config: Any, adapter: Adapter) -> Iterator[str]:
    model, stages = config.model_config.hf_config, config.parallel_config.pipeline_parallel_size
    layers = models.describe(model)
    if (fraction := model.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        yield f"partial_rotary_factor={fraction}"
    yield from _unsupported_block_size(config.cache_config, support.PAGE_SIZE)
    for stage in range(1, stages):
        first, _ = internals.get_pp_indices(len(layers), stage, stages)
        if layers[first].indices_from is not None:
            yield (
                f"a pipeline stage that begins with layer {first}, which shares an earlier "
                "layer's selection (VLLM_PP_LAYER_PARTITION moves the boundary)"
            )


def _unsupported_by_blocked(config: Any, adapter: Adapter) -> Iterator[str]:
    yield from _unsupported_block_size(config.cache_config, blocks.PAGE_SIZE)
    if not internals.has_group(adapter.module):
        yield "this release of vLLM (it needs a newer one)"


def _unsupported_block_size(cache: Any, page_size: int) -> Iterator[str]:
    if cache.user_specified_block_size and cache.block_size % page_size:
        yield f"--block-size {cache.block_size} (only multiples of {page_size})"


_BY_KIND = {
    "latent": _unsupported_by_latent,
    "compressed": _unsupported_by_compressed,
    "grouped": _unsupported_by_grouped,
    "blocked": _unsupported_by_blocked,
}

"""What the backend refuses of an engine's options, whatever the kind of its model."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, internals, support

FP8_ALIASES = ("fp8", "fp8_e4m3")
_CACHE_DTYPES = ("auto", "bfloat16", *FP8_ALIASES, support.FP8_PAGES)


def unsupported(config: Any, family: models.Family) -> Iterator[str]:
    yield from _unsupported_choices(config, adapters.find(family))
    yield from _unsupported_parallelism(config)
    yield from _unsupported_while_recording(config)
    yield from _unsupported_while_invariant(config, family)
    yield from _unsupported_while_offloading(config, family)


def _unsupported_choices(config: Any, adapter: adapters.Adapter) -> Iterator[str]:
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
    if not support.is_recording(config):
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
    if not support.is_offloading(config):
        return
    if not adapters.find(family).can_offload:
        yield f"HiSparse with {family.name}"
    if not internals.has_group("offload"):
        yield "HiSparse on vLLM 0.35"
    if support.is_recording(config):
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

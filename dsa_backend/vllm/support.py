"""Which engine configurations the backend accepts. Anything else is refused by name at start-up."""

from collections.abc import Iterator
from typing import Any

from dsa_backend.vllm import internals

NAME = "DSA"
FP8_PAGES = "fp8_ds_mla"

_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
_DRAFT_MODEL = "DeepseekV32MTPModel"
_WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
_LIMITS = {"index_topk": 2048, "index_n_heads": 64}
_FP8_ALIASES = ("fp8", "fp8_e4m3")
_CACHE_DTYPES = ("auto", "bfloat16", *_FP8_ALIASES, FP8_PAGES)


def check_config(config: Any) -> None:
    """If a `VllmConfig` selects the backend, refuse what it cannot run and fix the page format."""
    if not _is_selected(config.attention_config) or config.model_config is None:
        return
    internals.check_release()
    refusals = [
        *_unsupported_model(config.model_config),
        *_unsupported_options(config),
        *_unsupported_parallelism(config),
    ]
    if refusals:
        raise ValueError(f"The {NAME} attention backend does not support " + "; ".join(refusals))
    # vLLM reads "fp8" as the 656-byte format only for backends that it knows by name.
    if config.cache_config.cache_dtype in _FP8_ALIASES:
        config.cache_config.cache_dtype = FP8_PAGES


def _is_selected(attention: Any) -> bool:
    backend = getattr(attention, "backend_per_kind", {}).get("mla_attention", attention.backend)
    return backend is not None and backend.name == NAME


def _unsupported_model(model: Any) -> Iterator[str]:
    if model.architecture not in (*_MODELS, _DRAFT_MODEL):
        yield f"the model {model.architecture} (it serves {' and '.join(_MODELS)})"
        return
    if model.model_impl not in ("auto", "vllm"):
        yield f"--model-impl {model.model_impl}"
    for name, width in _WIDTHS.items():
        if (value := getattr(model.hf_text_config, name, None)) != width:
            yield f"a model with {name}={value} (only {width})"
    for name, limit in _LIMITS.items():
        if (value := getattr(model.hf_text_config, name)) > limit:
            yield f"a model with {name}={value} (at most {limit})"


def _unsupported_options(config: Any) -> Iterator[str]:
    attention = config.attention_config
    # The reference operators, which run where there is no GPU, also take FP32.
    dtypes = ("bfloat16", "float32") if config.device_config.device_type == "cpu" else ("bfloat16",)
    choices = {
        "--dtype": (str(config.model_config.dtype).removeprefix("torch."), dtypes),
        "--kv-cache-dtype": (config.cache_config.cache_dtype, _CACHE_DTYPES),
        "indexer_kv_dtype": (attention.indexer_kv_dtype, ("auto", "fp8")),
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
    if attention.hisparse_config is not None:
        yield "HiSparse (hisparse_config)"
    if config.speculative_config and config.speculative_config.enable_adaptive_verification:
        yield "enable_adaptive_verification"


def _unsupported_parallelism(config: Any) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size above 1"
    if parallel.use_ubatching:
        yield "micro-batching (--enable-dbo, --ubatch-size)"
    # Pipeline stages pass on one copy of the shared indices, but each rank holds its own.
    if parallel.decode_context_parallel_size > 1 and parallel.pipeline_parallel_size > 1:
        yield "--decode-context-parallel-size together with --pipeline-parallel-size"

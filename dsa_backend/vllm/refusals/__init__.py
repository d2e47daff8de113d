"""Which engine configurations the backend accepts. Anything else is refused by name at start-up."""

from collections.abc import Iterator
from typing import Any

from dsa_backend import models
from dsa_backend.vllm import adapters, internals, saved, support
from dsa_backend.vllm.refusals import blocked, compressed, grouped, latent, options

_BY_KIND = {"latent": latent, "compressed": compressed, "grouped": grouped, "blocked": blocked}
_WIDTHS = {
    "latent": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "compressed": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "grouped": {"index_head_dim": 128},
}
_LIMITS = {"index_topk": 2048, "index_n_heads": 64}


def check_config(config: Any) -> None:
    """If a `VllmConfig` needs the backend, refuse what it cannot run and fix the page format."""
    speculation = config.speculative_config
    is_separate = speculation is not None and speculation.method == "draft_model"
    if is_separate and speculation.draft_model_config.architecture in support.CONVERTED_MODELS:
        _refuse(["a converted model as the draft model (use its dense original)"])
    if config.model_config is None or not (
        support.is_selected(config) or support.is_converted(config)
    ):
        return
    internals.check_release()
    family = support.family_of(config)
    adapter = adapters.find(family)
    if adapter.is_hybrid:
        _name_the_indexer(config.model_config, family)
    _refuse(
        [
            *_unsupported_model(config.model_config, family),
            *options.unsupported(config, family),
            *_BY_KIND[family.kind].unsupported(config, family),
        ]
    )
    if support.is_converted(config):
        # Its layers name their backend themselves. A dense draft model must not inherit ours.
        if support.is_selected(config):
            config.attention_config.backend = None
        return
    if family.kind == "blocked":  # its pages are as vLLM has them
        return
    saved.complete_config(config, family.implied)
    # On SM100, vLLM would turn "auto" into BF16, which a draft model's check would then refuse.
    config.attention_config.indexer_logits_dtype = "float32"
    # vLLM reads "fp8" as the 656-byte format only for backends that it knows by name.
    if config.cache_config.cache_dtype in options.FP8_ALIASES:
        config.cache_config.cache_dtype = support.FP8_PAGES
    # On SM100 it would turn this model's "auto" into an FP8 format that we do not read.
    if adapter.has_pools and config.cache_config.cache_dtype == "auto" and internals.is_sm100():
        config.cache_config.cache_dtype = "bfloat16"


def check_gpu(config: Any, capability: int) -> None:
    if capability // 10 not in support.GPU_GENERATIONS:
        _refuse([f"SM{capability} GPUs (only SM80 to SM89, SM90, SM10x and SM12x)"])
    family, name = support.family_of(config), config.model_config.architecture
    if capability >= support.HOPPER:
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


def _refuse(refusals: list[str]) -> None:
    if refusals:
        raise ValueError(f"{support.REFUSAL} {'; '.join(refusals)}")


def _name_the_indexer(model: Any, family: models.Family) -> None:
    """Give its sizes the names that they have in the other models' configurations."""
    layers = [layer for layer in family.describe(model.hf_config) if layer.kind == "latent"]
    indexer = layers[0].indexer if layers else None
    if indexer is None or not all(layer.is_sparse for layer in layers):
        raise ValueError(
            f"{support.REFUSAL} {model.architecture} unless all its attention is sparse"
        )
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

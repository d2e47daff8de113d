"""Gives a transformers decoder indexers and sparse attention."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache

from dsa_backend.models.converted.attention import SparseAttention, SparsePass, find_cache
from dsa_backend.models.converted.layout import build_layout
from dsa_backend.models.registry import describe


def make_sparse(decoder: Any, config: Any) -> None:
    """Change a dense decoder, in place, to the one that the converted `config` describes."""
    for layer, description in zip(decoder.layers, describe(config), strict=True):
        layer.self_attn = SparseAttention(layer.self_attn, config, description)
    decoder.register_forward_pre_hook(_start_pass, with_kwargs=True)


def read_call(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Check a decoder's arguments. Return them by name, with those of `build_layout`."""
    kwargs = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs
    inputs = kwargs.get("inputs_embeds")
    if inputs is None and (inputs := kwargs.get("input_ids")) is None:
        raise ValueError("the model needs input_ids or inputs_embeds")
    cache = find_cache(kwargs)
    if cache is not None and not isinstance(cache, DynamicCache):
        raise ValueError(f"the cache must be a DynamicCache, not a {type(cache).__name__}")
    if kwargs.get("output_attentions", decoder.config.output_attentions):
        raise ValueError("output_attentions is not supported: the weights are never stored")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: the indexers select earlier tokens")
    cached = 0 if cache is None else cache.get_seq_length()
    names = ("attention_mask", "position_ids", "cu_seq_lens_q")
    return kwargs, (inputs, cached, *map(kwargs.get, names))


@torch.compiler.disable
def _start_pass(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    kwargs, (inputs, *marks) = read_call(decoder, args, kwargs)
    if kwargs.get("dsa_pass") is None:
        kwargs["dsa_pass"] = SparsePass(build_layout(inputs, *marks))
    # transformers takes a mask with four axes as finished, and builds no length x length one.
    kwargs["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=inputs.device)
    return (), kwargs

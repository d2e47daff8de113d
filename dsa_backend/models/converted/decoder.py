"""Gives a transformers decoder indexers and sparse attention."""

from typing import Any

import torch

from dsa_backend.models.converted.attention import SparseAttention, SparsePass
from dsa_backend.models.layout import build_layout, read_call
from dsa_backend.models.registry import describe


def make_sparse(decoder: Any, config: Any) -> None:
    """Change a dense decoder, in place, to the one that the converted `config` describes."""
    for layer, description in zip(decoder.layers, describe(config), strict=True):
        layer.self_attn = SparseAttention(layer.self_attn, config, description)
    decoder.register_forward_pre_hook(_start_pass, with_kwargs=True)


@torch.compiler.disable
def _start_pass(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    kwargs, inputs = read_call(decoder, args, kwargs)
    if kwargs.get("dsa_pass") is None:
        kwargs["dsa_pass"] = SparsePass(build_layout(inputs, kwargs))
    # transformers takes a mask with four axes as finished, and builds no length x length one.
    kwargs["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=inputs.device)
    return (), kwargs

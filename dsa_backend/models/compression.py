"""From transformers' DeepSeek-V4 attention modules to the operators' inputs.

A layer attends to a window of recent tokens and, if it has a compressor, to *entries*: one key for
each complete block of tokens. An indexer has a compressor of its own, for its keys. The embedded
runner and fine-tuning share these steps. Tokens are packed along the first axis.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from dsa_backend.models.projections import Angles, head_weights, model_angles
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM


def find_indexer(attention: Any) -> Any:
    return getattr(attention.compressor, "indexer", None)


def rotary_angles(decoder: Any, positions: Tensor) -> dict[str, Angles]:
    """The tokens' angles, by each attention's `rope_layer_type`."""
    kinds = {layer.self_attn.rope_layer_type for layer in decoder.layers}
    return {kind: model_angles(decoder, positions, kind) for kind in kinds}


def query_residual(attention: Any, hidden: Tensor) -> Tensor:
    """Return the low-rank query that both the attention and the indexer expand."""
    low_rank = attention.q_a_proj(hidden)
    return attention.q_a_norm(low_rank).to(low_rank.dtype)


def queries(attention: Any, q_residual: Tensor, angles: Angles) -> Tensor:
    q = attention.q_b_proj(q_residual).unflatten(1, (-1, LATENT_DIM))
    # transformers' norm has no weight, and would keep an FP32 copy for the backward pass.
    with torch.autocast(q.device.type, enabled=False):
        q = nn.functional.rms_norm(q, (LATENT_DIM,), eps=attention.config.rms_norm_eps)
    return _rotate_end(q, angles)


def window_keys(attention: Any, hidden: Tensor, angles: Angles) -> Tensor:
    """Return [T, 512]. Each key is also its own value."""
    keys = attention.kv_proj(hidden)
    return _rotate_end(attention.kv_norm(keys)[:, None], angles)[:, 0].to(keys.dtype)


def index_queries(
    indexer: Any, hidden: Tensor, q_residual: Tensor, angles: Angles
) -> tuple[Tensor, Tensor]:
    """Return the indexer's queries [T, heads, 128] and FP32 weights [T, heads]."""
    scorer = indexer.scorer
    q = _rotate_end(indexer.q_b_proj(q_residual).unflatten(1, (-1, INDEX_DIM)), angles)
    weights = head_weights(scorer.weights_proj, hidden)
    return q, weights * (scorer.softmax_scale * scorer.weights_scaling)


def token_terms(compressor: Any, hidden: Tensor) -> Tensor:
    """Return what each token contributes to entries: its values, then its gates."""
    return torch.cat([compressor.kv_proj(hidden), compressor.gate_proj(hidden)], 1)


def span(compressor: Any) -> int:
    """How many tokens an entry reads: its block, and at ratio 4 also the block before."""
    return compressor.position_bias.numel() // compressor.head_dim


def compress(compressor: Any, terms: Tensor, positions: Tensor) -> Tensor:
    """Return one entry for each row of `terms`, which is [entries, span, width of `token_terms`].

    `positions` has that of each block's first token. Terms before position 0 must be finite.
    """
    ratio = compressor.compress_rate
    values, gates = terms.unflatten(1, (span(compressor) // ratio, ratio)).chunk(2, -1)
    gates = gates + compressor.position_bias.float()
    if span(compressor) > ratio:
        # The earlier block gives the first half of its channels, and this block the second.
        width = compressor.head_dim
        earlier = gates[:, 0, :, :width].masked_fill(positions[:, None, None] == 0, -math.inf)
        gates = torch.stack([earlier, gates[:, 1, :, width:]], 1)
        values = torch.stack([values[:, 0, :, :width], values[:, 1, :, width:]], 1)
    pooled = (values.flatten(1, 2) * gates.flatten(1, 2).softmax(1)).sum(1)
    angles = model_angles(compressor, positions, "compress")
    return _rotate_end(compressor.kv_norm(pooled)[:, None], angles)[:, 0].to(terms.dtype)


def output(attention: Any, out: Tensor, angles: Angles) -> Tensor:
    """Project attention's result [T, heads, 512]. The values were rotated, so it is turned back."""
    cos, sin = angles
    groups = _rotate_end(out, (cos, -sin)).reshape(len(out), attention.config.o_groups, -1)
    return attention.o_b_proj(attention.o_a_proj(groups).flatten(1))


def _rotate_end(values: Tensor, angles: Angles) -> Tensor:
    """RoPE on the last channels of [T, heads, width], in FP32.

    The angles' layout differs between releases, so only the model's own rotation reads them.
    """
    return apply_rotary_pos_emb(values, *angles, unsqueeze_dim=1)

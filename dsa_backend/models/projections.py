"""From transformers' latent attention modules (V3.2, GLM, Kimi) to the operators' inputs.

The embedded runner and fine-tuning share these steps, so both select from the same bits. Tokens
are packed along the first axis.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend.models.description import Indexer
from dsa_backend.models.selection import IndexInputs
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM

Angles = tuple[Tensor, Tensor]  # cosines and sines, a row for each token


def model_angles(owner: Any, positions: Tensor, *kind: str) -> Angles:
    """In FP32, and laid out as the model's own `rotary_emb` has them."""
    # The first argument only sets the type and device of the result.
    cos, sin = owner.rotary_emb(positions[:0].float(), positions[None], *kind)
    return cos[0], sin[0]


def rotary_angles(owner: Any, positions: Tensor) -> Angles:
    cos, sin = model_angles(owner, positions)
    return cos[:, None, : ROPE_DIM // 2], sin[:, None, : ROPE_DIM // 2]


def latent_keys(attention: Any, hidden: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Return the latent [T, 512] and its rotary part [T, 64]."""
    latent, rope = attention.kv_a_proj_with_mqa(hidden).split([LATENT_DIM, ROPE_DIM], -1)
    return attention.kv_a_layernorm(latent), rotate(rope[:, None], angles, interleaved=True)[:, 0]


def query_residual(attention: Any, hidden: Tensor) -> Tensor:
    """Return the low-rank query that both the attention and the indexer expand."""
    if attention.q_a_proj is None:  # Kimi Linear has no low-rank step
        return hidden
    return attention.q_a_layernorm(attention.q_a_proj(hidden))


def queries(attention: Any, q_residual: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
    """Return each head's content part, before absorption, and its rotary part."""
    expand = attention.q_proj if attention.q_b_proj is None else attention.q_b_proj
    q = expand(q_residual).unflatten(1, (attention.num_heads, -1))
    content, rope = q.split([attention.qk_nope_head_dim, ROPE_DIM], -1)
    return content, rotate(rope, angles, interleaved=True)


def up_projections(attention: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Split `kv_b_proj`'s matrix into the keys' [heads, n, 512] and the values' [heads, v, 512]."""
    widths = [attention.qk_nope_head_dim, attention.v_head_dim]
    key_up, value_up = weight.unflatten(0, (attention.num_heads, -1)).split(widths, 1)
    return key_up, value_up


def per_head(values: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, m] times [heads, m, n] gives [T, heads, n]."""
    return torch.bmm(values.transpose(0, 1), matrices).transpose(0, 1)


def index_inputs(
    indexer: Any, description: Indexer, hidden: Tensor, q_residual: Tensor, angles: Angles
) -> IndexInputs:
    assert description.rotary is not None
    interleaved = description.rotary.interleaved

    def rotate_start(values: Tensor) -> Tensor:
        rotated = rotate(values[..., :ROPE_DIM], angles, interleaved=interleaved)
        return torch.cat([rotated, values[..., ROPE_DIM:]], -1)

    q = rotate_start(indexer.wq_b(q_residual).unflatten(1, (-1, INDEX_DIM)))
    keys = rotate_start(indexer.k_norm(indexer.wk(hidden))[:, None])[:, 0]
    scale = indexer.softmax_scale * indexer.n_heads**-0.5
    weights = head_weights(indexer.weights_proj, hidden) * scale
    return IndexInputs(q, keys.to(q.dtype), weights)  # autocast leaves a norm's result in FP32


def head_weights(projection: Any, hidden: Tensor) -> Tensor:
    if type(projection) is not nn.Linear:  # reading its weight would bypass an adapter
        return projection(hidden.to(projection.weight.dtype)).float()
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.linear(hidden.float(), projection.weight.float())


def rotate(values: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    """RoPE on [T, heads, 64], in FP32. Values keep their places, as in vLLM's pages."""
    cos, sin = angles
    pair_axis = -1 if interleaved else -2
    x, y = values.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], pair_axis)
    return rotated.flatten(-2).to(values.dtype)

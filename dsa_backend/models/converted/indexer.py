"""A converted layer's indexer. Tokens are on the first axis."""

import torch
from torch import Tensor, nn

from dsa_backend.models.description import Indexer
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs


class LightningIndexer(nn.Module):
    """One linear map of the normalised layer input to queries, a key and the heads' weights."""

    def __init__(self, hidden_size: int, description: Indexer) -> None:
        super().__init__()
        assert description.rotary is not None
        self.heads, self.width = description.heads, description.width
        self.rotary_width = description.rotary.width
        self.output_widths = [self.heads * self.width, self.width, self.heads]
        self.proj = nn.Linear(hidden_size, sum(self.output_widths), bias=False)
        self.k_norm = nn.LayerNorm(self.width, eps=1e-6)

    def forward(self, hidden: Tensor, angles: Angles, rows: Tensor | None = None) -> IndexInputs:
        """Return every token's key, with the queries and weights of `rows`, or else of all.

        `angles` are those of the model's `rotary_emb`, [T, head_dim].
        """
        projected = self.proj(hidden)
        q, keys, weights = projected.split(self.output_widths, 1)
        norm = self.k_norm
        keys = nn.functional.layer_norm(
            keys.float(), norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps
        )
        head_width = angles[0].shape[1]
        cos, sin = (
            x[:, : head_width // 2 : head_width // self.rotary_width].float() for x in angles
        )
        keys = _rotate_start(keys, cos, sin)
        if rows is not None:
            q, weights, cos, sin = (x.index_select(0, rows) for x in (q, weights, cos, sin))
        q = _rotate_start(q.float().unflatten(1, (self.heads, -1)), cos[:, None], sin[:, None])
        scale = (self.heads * self.width) ** -0.5
        return IndexInputs(q.to(projected.dtype), keys.to(projected.dtype), weights.float() * scale)


def _rotate_start(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    x, y, rest = values.split([half, half, values.shape[-1] - 2 * half], -1)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1)

"""Decoder layers with one residual stream: those of every family but DeepSeek-V4."""

from typing import Any

from torch import Tensor

from dsa_backend import models
from dsa_backend.models import projections
from dsa_backend.offline.embedded import grouped
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.delta import DeltaAttention
from dsa_backend.offline.embedded.latent import LatentAttention

ATTENTIONS: dict[str, Any] = {
    "latent": LatentAttention,
    "grouped": grouped.GroupedAttention,
    "delta": DeltaAttention,
}


class PlainLayers:
    def __init__(self, decoder: Any, layers: tuple[models.Layer, ...], cache: Cache) -> None:
        self._decoder = decoder
        self._rotating_kinds = {layer.kind for layer in layers if layer.rotary}
        self._attentions = [
            ATTENTIONS[description.kind](layer.self_attn, description, cache)
            for layer, description in zip(decoder.layers, layers, strict=True)
        ]

    def __call__(self, hidden: Tensor, batch: Batch, rows: list[int]) -> Tensor:
        angles = selected = None  # a layer without an indexer uses the latest selection
        if "grouped" in self._rotating_kinds:
            angles = grouped.rotary_angles(self._decoder.rotary_emb, hidden, batch)
        elif self._rotating_kinds:
            angles = projections.rotary_angles(self._decoder, batch.positions)
        for layer, attention in zip(self._decoder.layers, self._attentions, strict=True):
            normed = layer.input_layernorm(hidden)
            if isinstance(attention, DeltaAttention):
                update = attention(normed, batch)
            else:
                update, selected = attention(normed, angles, batch, selected)
            hidden = hidden + update
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0]
        return hidden[rows]

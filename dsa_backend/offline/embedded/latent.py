"""The decoder layers of DeepSeek-V3.2, GLM and Kimi Linear."""

from typing import Any

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend import models, projections
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.delta import DeltaAttention
from dsa_backend.offline.embedded.selection import select, select_all
from dsa_backend.projections import Angles
from dsa_kernels.formats import ROPE_DIM


class LatentLayers:
    def __init__(self, decoder: Any, layers: tuple[models.Layer, ...], cache: Cache) -> None:
        self._decoder, self._rotates = decoder, any(layer.rotary for layer in layers)
        self._attentions = [
            DeltaAttention(layer.self_attn, cache)
            if description.kind == "delta"
            else _LatentAttention(layer.self_attn, description, cache)
            for layer, description in zip(decoder.layers, layers, strict=True)
        ]

    def __call__(self, hidden: Tensor, batch: Batch, rows: list[int]) -> Tensor:
        angles = (
            projections.rotary_angles(self._decoder, batch.positions) if self._rotates else None
        )
        selection = None  # the latest indexer's
        for layer, attention in zip(self._decoder.layers, self._attentions, strict=True):
            normed = layer.input_layernorm(hidden)
            if isinstance(attention, DeltaAttention):
                update = attention(normed, batch)
            else:
                update, selection = attention(normed, angles, batch, selection)
            hidden = hidden + update
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0]
        return hidden[rows]


class _LatentAttention:
    """One layer's latent attention, with the up-projections moved onto queries and outputs."""

    def __init__(self, module: Any, description: models.Layer, cache: Cache) -> None:
        self._module, self._description = module, description
        self._key_up, self._value_up = projections.up_projections(module, module.kv_b_proj.weight)
        self._pages = cache.new_latent_pages()
        if description.indexer is not None:
            self._index_pages = cache.new_index_pages()

    def __call__(
        self, hidden: Tensor, angles: Angles | None, batch: Batch, selection: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        module, description = self._module, self._description
        if angles is None or description.rotary is None:
            zeros = torch.zeros(1, 1, ROPE_DIM // 2, device=hidden.device)
            angles = (zeros.cos(), zeros)
        latent, rope = projections.latent_keys(module, hidden, angles)
        dsa_kv_cache.write_latent(self._pages, latent, rope, batch.slots)

        q_residual = projections.query_residual(module, hidden)
        if indexer := description.indexer:
            q, keys, weights = projections.index_inputs(
                module.indexer, indexer, hidden, q_residual, angles
            )
            dsa_kv_cache.write_index_keys(self._index_pages, keys, batch.slots)
            selection = select(q, weights, self._index_pages, batch, indexer.top_k)
        indices = selection if description.is_sparse else select_all(batch)
        assert indices is not None

        q_content, q_rope = projections.queries(module, q_residual, angles)
        q_latent = projections.per_head(q_content, self._key_up)
        out = q_latent.new_empty(q_latent.shape)
        for phase in batch.phases:
            dsa_kernels.paged_sparse_attention(
                (q_latent[phase.rows], q_rope[phase.rows]),
                self._pages,
                indices[phase.rows],
                module.scaling,
                phase.block_table,
                phase.requests,
                lengths=phase.ends.clamp(max=indices.shape[1]),
                out=out[phase.rows],
            )
        return module.o_proj(projections.per_head(out, self._value_up.mT).flatten(1)), selection

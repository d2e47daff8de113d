"""The decoder layers of DeepSeek-V3.2, GLM and Kimi Linear."""

from typing import Any

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend import projections
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.delta import DeltaAttention
from dsa_backend.offline.embedded.selection import select, select_all
from dsa_backend.offline.errors import InputError
from dsa_backend.projections import Angles
from dsa_kernels.formats import ROPE_DIM


class LatentLayers:
    def __init__(self, decoder: Any, cache: Cache) -> None:
        self._decoder = decoder
        self._attentions = [
            (_LatentAttention if hasattr(module, "kv_b_proj") else DeltaAttention)(module, cache)
            for module in (layer.self_attn for layer in decoder.layers)
        ]

    def __call__(self, hidden: Tensor, batch: Batch, rows: list[int]) -> Tensor:
        if self._decoder.config.model_type == "kimi_linear":
            # Its latent attention is dense, and rotates nothing.
            zeros = torch.zeros(1, 1, ROPE_DIM // 2, device=hidden.device)
            angles, indices = (zeros.cos(), zeros), select_all(batch)
        else:
            angles, indices = projections.rotary_angles(self._decoder, batch.positions), None
        for layer, attention in zip(self._decoder.layers, self._attentions, strict=True):
            normed = layer.input_layernorm(hidden)
            if isinstance(attention, DeltaAttention):
                update = attention(normed, batch)
            else:
                update, indices = attention(normed, angles, batch, indices)
            hidden = hidden + update
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0]
        return hidden[rows]


class _LatentAttention:
    """One layer's latent attention, with the up-projections moved onto queries and outputs."""

    def __init__(self, module: Any, cache: Cache) -> None:
        self._module = module
        self._key_up, self._value_up = projections.up_projections(module, module.kv_b_proj.weight)
        self._pages = cache.new_latent_pages()
        has_indexer = getattr(module, "indexer", None) is not None
        self._index_pages = cache.new_index_pages() if has_indexer else None

    def __call__(
        self, hidden: Tensor, angles: Angles, batch: Batch, shared_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        module = self._module
        latent, rope = projections.latent_keys(module, hidden, angles)
        dsa_kv_cache.write_latent(self._pages, latent, rope, batch.slots)

        q_residual = projections.query_residual(module, hidden)
        if self._index_pages is not None:
            q, keys, weights = projections.index_inputs(module, hidden, q_residual, angles)
            dsa_kv_cache.write_index_keys(self._index_pages, keys, batch.slots)
            indices = select(q, weights, self._index_pages, batch, module.config.index_topk)
        elif shared_indices is not None:
            indices = shared_indices
        else:
            raise InputError("the model's first layer has no indexer of its own")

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
        return module.o_proj(projections.per_head(out, self._value_up.mT).flatten(1)), indices

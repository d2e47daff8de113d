"""One layer of latent attention, as in DeepSeek-V3.2, GLM and Kimi Linear."""

from typing import Any

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_backend import models, serving
from dsa_backend.models import projections
from dsa_backend.models.projections import Angles
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.selection import Selected, select, select_all
from dsa_kernels.formats import ROPE_DIM


class LatentAttention:
    """The up-projections are moved onto the queries and outputs."""

    def __init__(self, module: Any, description: models.Layer, cache: Cache) -> None:
        self._module, self._description = module, description
        self._key_up, self._value_up = projections.up_projections(module, module.kv_b_proj.weight)
        self._pages = cache.new_pages(dsa_kv_cache.empty_latent_pages)
        if description.indexer is not None:
            self._index_pages = cache.new_index_pages()

    def __call__(
        self, hidden: Tensor, angles: Angles | None, batch: Batch, selected: Selected | None
    ) -> tuple[Tensor, Selected | None]:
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
            selected = select(q, weights, self._index_pages, batch, indexer.top_k)
        segments, indices = selected if selected and description.is_sparse else select_all(batch)

        q_content, q_rope = projections.queries(module, q_residual, angles)
        q = projections.per_head(q_content, self._key_up)
        out = q.new_empty(q.shape)
        serving.attend_latent(segments, (q, q_rope), self._pages, indices, module.scaling, out)
        return module.o_proj(projections.per_head(out, self._value_up.mT).flatten(1)), selected

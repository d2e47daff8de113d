"""One layer of a converted model's grouped-query attention."""

from typing import Any

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_backend import models, serving
from dsa_backend.models.projections import Angles
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.selection import Selected, select
from dsa_kernels.projection.call import IndexInputs, IndexQueries, KeyValues
from dsa_kernels.projection.ops import write_caches
from dsa_kernels.runtime import dispatch


def rotary_angles(rotary: Any, hidden: Tensor, batch: Batch) -> Angles:
    """The model's own cosines and sines, [T, head_dim], of `hidden`'s type."""
    if rotary.rope_type != "longrope":
        cos, sin = rotary(hidden, batch.positions[None])
        return cos[0], sin[0]
    # The largest position picks the frequencies. A request's must not depend on its step.
    parts = []
    for sequence, start, stop in batch.chunks:
        positions = batch.positions.new_tensor([[*range(start, stop), sequence.max_length - 1]])
        parts.append(torch.cat(rotary(hidden, positions))[:, :-1])
    cos, sin = torch.cat(parts, 1)
    return cos, sin


class GroupedAttention:
    def __init__(self, module: Any, description: models.Layer, cache: Cache) -> None:
        def empty(*pages: int, **options: Any) -> Tensor:
            return torch.empty(*pages, description.kv_heads, description.key_width, **options)

        self._module, self._indexer = module, description.indexer
        self._pages = (cache.new_pages(empty), cache.new_pages(empty))
        # vLLM's default too, for a checkpoint that has no scales.
        is_fp8 = cache.dtype == torch.float8_e4m3fn
        self._scale = torch.ones(1, device=cache.device) if is_fp8 else None
        if self._indexer is not None:
            self._index_pages = cache.new_index_pages()

    def __call__(
        self, hidden: Tensor, angles: Angles, batch: Batch, selected: Selected | None
    ) -> tuple[Tensor, Selected]:
        module, scale = self._module, self._scale
        q, k, v = module.project(hidden, angles)
        kv = KeyValues(k, v, *self._pages, batch.slots, scale, scale)
        if (queries := self._write_caches(hidden, angles, kv)) is not None:
            assert self._indexer is not None
            selected = select(*queries, self._index_pages, batch, self._indexer.top_k)
        assert selected is not None
        segments, indices = selected
        out = q.new_empty(q.shape)
        serving.attend_grouped(
            segments, q, *self._pages, indices, module.scaling, out, k_scale=scale, v_scale=scale
        )
        return module.o_proj(out.flatten(1)), selected

    def _write_caches(self, hidden: Tensor, angles: Angles, kv: KeyValues) -> IndexQueries | None:
        """Return the queries of the layer's indexer, if it has one."""
        indexer, writer = self._module.indexer, _writer(hidden.device)
        if indexer is None:
            return write_caches(None, kv, implementation=writer)
        if self._index_pages.dtype != torch.uint8:
            write_caches(None, kv, implementation=writer)
            q, keys, weights = indexer(hidden, angles)
            dsa_kv_cache.write_index_keys(self._index_pages, keys, kv.slots)
            return IndexQueries(q, weights)
        # transformers repeats each frequency. The table here has a row for each token.
        table = torch.cat([x.chunk(2, 1)[0] for x in angles], 1)
        rows, norm = torch.arange(len(hidden), device=hidden.device), indexer.k_norm
        index = IndexInputs(
            indexer.proj(hidden), norm.weight, norm.bias, table, rows, self._index_pages, kv.slots
        )
        return write_caches(index, kv, implementation=writer)


def _writer(device: torch.device) -> str:
    """The writer has no kernel for Hopper alone, which DSA_IMPLEMENTATION may ask for."""
    if (chosen := dispatch.explain(device).implementation) != "sm90":
        return chosen
    return dispatch.first_able("write_caches", device, portable=lambda: True)

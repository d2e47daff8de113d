"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

from typing import Any

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend import projections
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.errors import InputError
from dsa_backend.projections import Angles


def check_config(config: Any) -> None:
    if obstacle := projections.config_obstacle(
        config, "the embedded runner", ("deepseek_v32", "glm_moe_dsa")
    ):
        raise InputError(obstacle)


def bytes_per_token(model: Any, cache_dtype: torch.dtype) -> int:
    latent = dsa_kv_cache.empty_latent_pages(1, 1, dtype=cache_dtype).nbytes
    index = dsa_kv_cache.empty_index_pages(1, 1, dtype=cache_dtype).nbytes
    indexers = [layer.self_attn.indexer for layer in model.model.layers]
    return sum(latent + (0 if indexer is None else index) for indexer in indexers)


class PagedModel:
    def __init__(
        self, model: Any, num_pages: int, page_size: int, cache_dtype: torch.dtype
    ) -> None:
        self._decoder = model.model
        self._head = model.lm_head
        self.attentions = [
            _Attention(layer.self_attn, model.config, num_pages, page_size, cache_dtype)
            for layer in self._decoder.layers
        ]

    def logits(self, batch: Batch, rows: list[int]) -> Tensor:
        """Cache the batch's tokens, and return the FP32 logits that follow `rows`."""
        hidden = self._decoder.embed_tokens(batch.token_ids)
        angles = projections.rotary_angles(self._decoder, batch.positions)
        indices = None
        for layer, attention in zip(self._decoder.layers, self.attentions, strict=True):
            update, indices = attention(layer.input_layernorm(hidden), angles, batch, indices)
            hidden = hidden + update
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden)[None])[0]
        return self._head(self._decoder.norm(hidden[rows])).float()


class _Attention:
    """One layer's latent attention, with the up-projections moved onto queries and outputs."""

    def __init__(
        self, module: Any, config: Any, num_pages: int, page_size: int, cache_dtype: torch.dtype
    ) -> None:
        self._module = module
        self._top_k = config.index_topk
        weight = module.kv_b_proj.weight
        self._key_up, self._value_up = projections.up_projections(module, weight)
        self.latent_pages = dsa_kv_cache.empty_latent_pages(
            num_pages, page_size, dtype=cache_dtype, device=weight.device
        )
        self.index_pages = None
        if module.indexer is not None:
            self.index_pages = dsa_kv_cache.empty_index_pages(
                num_pages, page_size, dtype=cache_dtype, device=weight.device
            )

    def __call__(
        self, hidden: Tensor, angles: Angles, batch: Batch, shared_indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        module = self._module
        latent, rope = projections.latent_keys(module, hidden, angles)
        dsa_kv_cache.write_latent(self.latent_pages, latent, rope, batch.slots)

        q_residual = projections.query_residual(module, hidden)
        if self.index_pages is not None:
            indices = self._select(self.index_pages, hidden, q_residual, angles, batch)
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
                self.latent_pages,
                indices[phase.rows],
                module.scaling,
                phase.block_table,
                phase.requests,
                lengths=phase.ends.clamp(max=self._top_k),
                out=out[phase.rows],
            )
        return module.o_proj(projections.per_head(out, self._value_up.mT).flatten(1)), indices

    def _select(
        self, pages: Tensor, hidden: Tensor, q_residual: Tensor, angles: Angles, batch: Batch
    ) -> Tensor:
        q, keys, weights = projections.index_inputs(self._module, hidden, q_residual, angles)
        dsa_kv_cache.write_index_keys(pages, keys, batch.slots)
        if pages.dtype == torch.uint8:
            q, q_scales = dsa_kv_cache.quantize_index_queries(q)
            weights *= q_scales

        indices = torch.empty(len(q), self._top_k, dtype=torch.int32, device=q.device)
        for phase in batch.phases:
            dsa_kernels.paged_indexer_topk(
                q[phase.rows],
                pages,
                weights[phase.rows],
                phase.block_table,
                phase.requests,
                phase.ends,
                self._top_k,
                max_keys=phase.max_keys,
                tokens_per_request=phase.tokens_per_request,
                out=dsa_kernels.Selection(indices[phase.rows]),
            )
        return indices

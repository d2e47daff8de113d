"""A transformers model whose attention runs on our paged cache and operators.

The model's own modules do every projection, norm and MLP. They are called, never patched, so the
same object still runs as transformers wrote it.
"""

from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
import dsa_kv_cache
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.errors import InputError
from dsa_kv_cache.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM

# Whether the family's indexer rotates adjacent pairs; the attention always does.
_INDEXER_INTERLEAVES = {"deepseek_v32": False, "glm_moe_dsa": True}
_WIDTHS = {"kv_lora_rank": LATENT_DIM, "qk_rope_head_dim": ROPE_DIM, "index_head_dim": INDEX_DIM}

Angles = tuple[Tensor, Tensor]  # FP32 cosines and sines, [T, 1, 32]


def check_config(config: Any) -> None:
    if config.model_type not in _INDEXER_INTERLEAVES:
        raise InputError(
            f"the embedded runner supports the model types {' and '.join(_INDEXER_INTERLEAVES)}, "
            f"not {config.model_type}"
        )
    for name, width in _WIDTHS.items():
        if getattr(config, name) != width:
            raise InputError(f"the model's {name} is {getattr(config, name)}; it must be {width}")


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
        # The first argument only sets the type and device of the result.
        cos, sin = self._decoder.rotary_emb(hidden[:0].float(), batch.positions[None])
        angles = (cos[0, :, None, : ROPE_DIM // 2], sin[0, :, None, : ROPE_DIM // 2])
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
        self._index_interleaves = getattr(
            config, "indexer_rope_interleave", _INDEXER_INTERLEAVES[config.model_type]
        )
        weight = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        self._key_up, self._value_up = weight.split([module.qk_nope_head_dim, module.v_head_dim], 1)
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
        latent, rope = module.kv_a_proj_with_mqa(hidden).split([LATENT_DIM, ROPE_DIM], -1)
        rope = _rotate(rope[:, None], angles, interleaved=True)[:, 0]
        latent = module.kv_a_layernorm(latent)
        dsa_kv_cache.write_latent(self.latent_pages, latent, rope, batch.slots)

        q_residual = module.q_a_layernorm(module.q_a_proj(hidden))
        if self.index_pages is not None:
            indices = self._select(self.index_pages, hidden, q_residual, angles, batch)
        elif shared_indices is not None:
            indices = shared_indices
        else:
            raise InputError("the model's first layer has no indexer of its own")

        q = module.q_b_proj(q_residual).unflatten(1, (module.num_heads, -1))
        q_content, q_rope = q.split([module.qk_nope_head_dim, ROPE_DIM], -1)
        q_latent = _per_head(q_content, self._key_up)
        q_rope = _rotate(q_rope, angles, interleaved=True)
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
        return module.o_proj(_per_head(out, self._value_up.mT).flatten(1)), indices

    def _select(
        self, pages: Tensor, hidden: Tensor, q_residual: Tensor, angles: Angles, batch: Batch
    ) -> Tensor:
        indexer = self._module.indexer
        keys = self._rotate_index(indexer.k_norm(indexer.wk(hidden))[:, None], angles)[:, 0]
        dsa_kv_cache.write_index_keys(pages, keys, batch.slots)

        q = self._rotate_index(indexer.wq_b(q_residual).unflatten(1, (-1, INDEX_DIM)), angles)
        weights = nn.functional.linear(hidden.float(), indexer.weights_proj.weight.float())
        weights *= indexer.softmax_scale * indexer.n_heads**-0.5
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

    def _rotate_index(self, values: Tensor, angles: Angles) -> Tensor:
        rotated = _rotate(values[..., :ROPE_DIM], angles, interleaved=self._index_interleaves)
        return torch.cat([rotated, values[..., ROPE_DIM:]], -1)


def _per_head(values: Tensor, matrices: Tensor) -> Tensor:
    """[T, heads, m] times [heads, m, n] gives [T, heads, n]."""
    return torch.bmm(values.transpose(0, 1), matrices).transpose(0, 1)


def _rotate(values: Tensor, angles: Angles, *, interleaved: bool) -> Tensor:
    """RoPE on [T, heads, 64], in FP32. Values keep their places, as in vLLM's pages."""
    cos, sin = angles
    pair_axis = -1 if interleaved else -2
    x, y = values.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack([x * cos - y * sin, y * cos + x * sin], pair_axis)
    return rotated.flatten(-2).to(values.dtype)

"""The forward pass that replaces that of DeepSeek-V3.2's and GLM's attention modules."""

from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.step import Layer
from dsa_backend.models import projections
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs
from dsa_kernels.formats import LATENT_DIM


class LatentLayer(Layer):
    @staticmethod
    def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]:
        return [projections.rotary_angles(decoder, layout.positions)] * len(decoder.layers)

    def run(self) -> Tensor:
        return self._dense() if self._step.options.warmup else self._sparse()

    def _sparse(self) -> Tensor:
        module = self._module
        q_residual = projections.query_residual(module, self._hidden)
        kv = self._keys()
        key_up, value_up, value_bias = _effective_up_projections(module, kv)
        index = self._index_inputs(q_residual)
        kv, index_keys = self._with_cached(kv, kv[:, :0] if index is None else index.keys)
        index = None if index is None else index._replace(keys=index_keys)
        selection = self._select(index, self._tokens)

        def attend(rows: slice) -> Tensor:
            content, rope = projections.queries(module, q_residual[rows], self._angles_of(rows))
            q, indices = (projections.per_head(content, key_up), rope), selection.indices[rows]
            lengths = self._list_lengths(indices, self._tokens, rows)
            out, lse = dsa_kernels.sparse_attention(
                q, kv, indices, module.scaling, lengths=lengths, batch_invariant=self._invariant
            )
            out = module.o_proj((projections.per_head(out, value_up.mT) + value_bias).flatten(1))
            self._add_loss(rows, index, selection, q, kv, lse)
            return out

        return self._in_parts(attend)

    def _dense(self) -> Tensor:
        module = self._module
        q_residual = projections.query_residual(module, self._hidden)
        q_content, q_rope = projections.queries(module, q_residual, self._angles)
        kv = self._keys()
        key_up, value_up, value_bias = _effective_up_projections(module, kv)
        lengths = self._step.layout.sequence_lengths
        sequences = zip(*(x.split(lengths) for x in (q_content, q_rope, kv)), strict=True)
        outs = [
            _attend_densely(content, rope, rows, key_up, value_up, module.scaling)
            for content, rope, rows in sequences
        ]
        out = module.o_proj((torch.cat(outs) + value_bias).flatten(1))
        if self._learns:
            q = (projections.per_head(q_content, key_up), q_rope)
            self._add_loss(slice(None), self._index_inputs(q_residual), self._tokens, q, kv)
        return out

    def _keys(self) -> Tensor:
        latent, rope = projections.latent_keys(self._module, self._hidden, self._angles)
        return torch.cat([latent.to(rope.dtype), rope], 1)

    def _index_inputs(self, q_residual: Tensor) -> IndexInputs | None:
        if (description := self._description.indexer) is None:
            return None
        indexer = self._module.indexer
        with self._indexer_graph():
            return projections.index_inputs(
                indexer, description, self._hidden.detach(), q_residual.detach(), self._angles
            )


def _effective_up_projections(module: Any, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `kv_b_proj`'s two matrices and the values' bias, adapters included.

    Reading its weight would bypass LoRA, so the module is applied to the unit vectors and to zero.
    A bias on the keys shifts all of a query's logits alike, and can be left out.
    """
    probes = torch.eye(LATENT_DIM + 1, LATENT_DIM, dtype=like.dtype, device=like.device)
    images, bias = module.kv_b_proj(probes).split(LATENT_DIM)
    key_up, value_up = projections.up_projections(module, (images - bias).T)
    return key_up, value_up, bias.view(module.num_heads, -1)[:, module.qk_nope_head_dim :]


def _attend_densely(
    q_content: Tensor, q_rope: Tensor, kv: Tensor, key_up: Tensor, value_up: Tensor, scale: float
) -> Tensor:
    """Causal attention within one sequence. Expanded heads cost less here than absorbed ones."""
    latent, rope = kv[:, :LATENT_DIM], kv[:, LATENT_DIM:]
    q = torch.cat([q_content, q_rope], 2).transpose(0, 1)
    keys = torch.cat([latent @ key_up.mT, rope.expand(len(q), -1, -1)], 2)
    values = latent @ value_up.mT
    # With unequal widths PyTorch may fall back to a tensor of heads x length x length.
    width = max(keys.shape[2], values.shape[2])
    q, keys, values = (
        nn.functional.pad(x, (0, width - x.shape[2]))[None] for x in (q, keys, values)
    )
    out = nn.functional.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale)
    return out[0, :, :, : value_up.shape[1]].transpose(0, 1)

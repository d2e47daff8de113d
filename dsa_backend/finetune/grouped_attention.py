"""The forward pass that replaces that of a converted model's attention modules."""

from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.step import Layer
from dsa_backend.models.converted.attention import with_cached
from dsa_backend.models.projections import Angles, model_angles
from dsa_backend.models.selection import IndexInputs


class GroupedLayer(Layer):
    @staticmethod
    def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]:
        return [model_angles(decoder, layout.positions)] * len(decoder.layers)

    def run(self) -> Tensor:
        cos, sin = self._angles
        # The original model rounds them too.
        self._angles = (cos.to(self._hidden.dtype), sin.to(self._hidden.dtype))
        q, k, v = self._module.project(self._hidden, self._angles)
        return self._dense(q, k, v) if self._step.options.warmup else self._sparse(q, k, v)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        module, layout, rows = self._module, self._step.layout, slice(None)
        k, v, index = with_cached(layout, self._cache, module.layer_idx, k, v, self._index_inputs())
        selection = self._select(index, self._tokens)
        lengths = self._list_lengths(selection.indices, self._tokens, rows)
        out, lse = dsa_kernels.gqa_sparse_attention(
            q,
            k,
            v,
            selection.indices,
            module.scaling,
            lengths=lengths,
            batch_invariant=self._invariant,
        )
        self._add_loss(rows, index, selection, q, k, lse)
        return module.o_proj(out.flatten(1))

    def _dense(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        module, lengths = self._module, self._step.layout.sequence_lengths
        # With `enable_gqa`, PyTorch may fall back to a tensor of heads x length x length.
        heads = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
        sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in heads), strict=True)
        outs = [
            nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=module.scaling
            )
            for queries, keys, values in sequences
        ]
        out = module.o_proj(torch.cat(outs, 2)[0].transpose(0, 1).flatten(1))
        if self._learns:
            self._add_loss(slice(None), self._index_inputs(), self._tokens, q, k)
        return out

    def _index_inputs(self) -> IndexInputs | None:
        indexer = self._module.indexer
        with self._indexer_graph():
            return None if indexer is None else indexer(self._hidden.detach(), self._angles)

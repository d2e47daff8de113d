"""The forward pass that replaces that of a converted model's attention modules."""

from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.step import IndexInputs, Layer
from dsa_backend.models.converted.attention import with_cached
from dsa_backend.models.projections import Angles


class GroupedLayer(Layer):
    @staticmethod
    def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]:
        # The first argument only sets the type and device of the result.
        cos, sin = decoder.rotary_emb(layout.positions[:0].float(), layout.positions[None])
        return [(cos[0], sin[0])] * len(decoder.layers)

    def run(self) -> Tensor:
        cos, sin = self._angles
        # The original model rounds them too.
        self._angles = (cos.to(self._hidden.dtype), sin.to(self._hidden.dtype))
        q, k, v = self._module.project(self._hidden, self._angles)
        return self._dense(q, k, v) if self._step.options.warmup else self._sparse(q, k, v)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        module = self._module
        cache = (self._step.layout, self._cache, module.layer_idx)
        if self._description.indexer is None:
            k, v, _ = with_cached(*cache, k, v, k[:, 0, :0])
            selection = self._shared_selection()
        else:
            index_q, index_keys, weights = self._index_inputs()
            k, v, index_keys = with_cached(*cache, k, v, index_keys)
            index_inputs = (index_q, index_keys, weights)
            selection = self._select(index_inputs, self._tokens)

        rows = slice(None)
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
        losses = [self._loss(rows, index_inputs, selection, q, k, lse)] if self._learns else []
        return self._attach(module.o_proj(out.flatten(1)), losses)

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
        if not self._learns:
            return out
        loss = self._loss(slice(None), self._index_inputs(), self._tokens, q, k)
        return self._attach(out, [loss])

    def _index_inputs(self) -> IndexInputs:
        with self._indexer_graph():
            return self._module.indexer(self._hidden.detach(), self._angles)

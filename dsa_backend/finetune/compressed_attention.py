"""The forward pass that replaces that of DeepSeek-V4's attention modules.

A layer's keys are its entries followed by its tokens' window keys, and each query's list names its
window and then its entries. So one softmax covers both, and the sink.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicLayer

import dsa_kernels
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.step import Layer
from dsa_backend.models import compression
from dsa_backend.models.layout import Ranges
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs, whole_tiles
from dsa_kernels import Selection
from dsa_kernels.formats import LATENT_DIM

# Lists of all visible entries grow with the length. Wider ones than this are not kept for the
# backward pass, and are built for so few queries at a time that they take no more memory.
_KEPT_SLOTS = 2048


class CompressedLayer(Layer):
    find_indexer = staticmethod(compression.find_indexer)

    @staticmethod
    def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]:
        # Only differences of positions matter, so count from a sequence's start, as blocks do.
        angles = compression.rotary_angles(decoder, layout.tokens.ends - layout.tokens.starts - 1)
        return [angles[layer.self_attn.rope_layer_type] for layer in decoder.layers]

    def run(self) -> Tensor:
        module, warmup = self._module, self._step.options.warmup
        compressor = module.compressor
        indexer = None if warmup and not self._learns else self.find_indexer(module)
        q_residual = compression.query_residual(module, self._hidden)
        kv, terms, index_terms = self._token_rows(compressor, indexer)
        self._window_rows = len(kv)
        visible = index = selection = most = None
        if compressor is not None:
            entries = self._compress(compressor, terms)
            kv = torch.cat([entries, kv])
            visible = self._step.layout.blocks(compressor.compress_rate).visible.to(kv.device)
            if indexer is not None:
                index = self._index_inputs(indexer, q_residual, index_terms)
            if indexer is not None and not warmup:
                selection = self._select(index, visible)
            else:
                most = max(1, len(q_residual) * _KEPT_SLOTS // whole_tiles(visible.longest))

        def attend(rows: slice) -> Tensor:
            angles = self._angles_of(rows)
            q = compression.queries(module, q_residual[rows], angles)
            out, lse = self._attend(q, kv, rows, visible, selection)
            out = compression.output(module, out, angles)
            if visible is not None and self._learns:
                # A head that mostly reads its window or sink has that much less say about entries.
                lse = lse.detach().logaddexp(module.sinks.detach().to(lse.dtype))
                self._add_loss(rows, index, selection or visible, q, entries, lse)
            return out

        return self._in_parts(attend, most)

    def _index_inputs(self, indexer: Any, q_residual: Tensor, terms: Tensor) -> IndexInputs:
        with self._indexer_graph():
            q, weights = compression.index_queries(
                indexer, self._hidden.detach(), q_residual.detach(), self._angles
            )
            return IndexInputs(q, self._compress(indexer, terms), weights)

    def _token_rows(self, compressor: Any, indexer: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the window keys and both compressors' terms, those of cached tokens included."""
        hidden = self._hidden
        rows = compression.window_keys(self._module, hidden, self._angles)
        index_terms = rows[:, :0]
        if compressor is not None:
            rows = torch.cat([rows, compression.token_terms(compressor, hidden)], 1)
        if indexer is not None:
            with self._indexer_graph():
                index_terms = compression.token_terms(indexer, hidden.detach())
        self._prepare_cache()
        rows, index_terms = self._with_cached(rows, index_terms)
        return rows[:, :LATENT_DIM], rows[:, LATENT_DIM:], index_terms

    def _prepare_cache(self) -> None:
        """transformers' cache cuts all rows into blocks alike, padding included. Keep tokens."""
        layers, number = getattr(self._cache, "layers", []), self._module.layer_idx
        if number < len(layers) and type(layers[number]) is not DynamicLayer:
            if layers[number].get_seq_length():
                raise ValueError("the cache was filled before the model was switched")
            layers[number] = DynamicLayer()

    def _compress(self, compressor: Any, terms: Tensor) -> Tensor:
        blocks = self._step.layout.blocks(compressor.compress_rate)
        firsts, positions = blocks.firsts.to(terms.device), blocks.positions.to(terms.device)
        span = torch.arange(-compression.span(compressor), 0, device=terms.device)
        # A sequence's first block has none before it, and reads nothing of another sequence.
        rows = firsts[:, None] + (span + compressor.compress_rate).maximum(-positions[:, None])
        spans = terms.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return compression.compress(compressor, spans, positions)

    def _attend(
        self,
        q: Tensor,
        kv: Tensor,
        rows: slice,
        visible: Ranges | None,
        selection: Selection | None,
    ) -> tuple[Tensor, Tensor]:
        """Attend from the queries `rows` to their windows, and the selected or visible entries."""
        module, size = self._module, self._description.window
        width = whole_tiles(visible.longest) if visible is not None and selection is None else 0

        def attend(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
            starts, ends = self._tokens.starts[rows, None], self._tokens.ends[rows, None]
            window = ends + torch.arange(-size, 0, dtype=torch.int32, device=q.device)
            first_token, counts = len(kv) - self._window_rows, None
            indices = (window + first_token).where(window >= starts, -1)
            if visible is not None and selection is not None:
                counts = self._list_lengths(selection.indices, visible, rows)
                indices = torch.cat([indices, selection.indices[rows]], 1)
            elif visible is not None:
                counts = visible.ends[rows] - visible.starts[rows]
                entries = torch.arange(width, dtype=torch.int32, device=q.device)
                indices = torch.cat([indices, visible.starts[rows, None] + entries], 1)
            return dsa_kernels.sparse_attention(
                q,
                kv,
                indices,
                module.scaling,
                lengths=None if counts is None else counts + size,
                sink=module.sinks,
                batch_invariant=self._invariant,
            )

        if width <= _KEPT_SLOTS:
            return attend(q, kv)
        return checkpoint(attend, q, kv, use_reentrant=False, preserve_rng_state=False)

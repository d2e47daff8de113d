"""The forward pass that replaces that of DeepSeek-V4's attention modules.

A layer's keys are its entries followed by its tokens' window keys, and each query's list names its
window and then its entries. So one softmax covers both, and the sink.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicLayer

import dsa_kernels
from dsa_backend import compression
from dsa_backend.compression import find_indexer
from dsa_backend.finetune.layout import Layout, Ranges
from dsa_backend.finetune.step import Layer, Step, whole_tiles
from dsa_backend.projections import Angles
from dsa_kv_cache.formats import LATENT_DIM

__all__ = ["find_indexer", "forward", "rotary_angles"]

# Lists of all visible entries grow with the length. They are built for so few queries at a time
# that they hold at most about this many slots for each token of the batch.
_SLOTS_PER_TOKEN = 2048


def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]:
    # Only differences of positions matter, so count from each sequence's start, as its blocks do.
    angles = compression.rotary_angles(decoder, layout.tokens.ends - layout.tokens.starts - 1)
    return [angles[layer.self_attn.rope_layer_type] for layer in decoder.layers]


def forward(
    module: Any, hidden_states: Tensor, *, dsa_step: Step | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    layer = _CompressedLayer(module, hidden_states, dsa_step, kwargs)
    with layer.model_graph():
        out = layer.run()
    return layer.unpack(out), None


class _CompressedLayer(Layer):
    def run(self) -> Tensor:
        module, hidden, angles = self._module, self._hidden, self._angles
        warmup = self._step.options.warmup
        compressor = module.compressor
        indexer = None if warmup and not self._learns else find_indexer(module)

        q_residual = compression.query_residual(module, hidden)
        q = compression.queries(module, q_residual, angles)
        window, terms, index_terms = self._token_rows(compressor, indexer)
        if compressor is None:
            return compression.output(module, self._attend(q, window, slice(None))[0], angles)

        entries = self._compress(compressor, terms)
        kv = torch.cat([entries, window])
        visible = self._step.layout.blocks(compressor.compress_rate).visible.to(q.device)
        if indexer is None:
            return compression.output(module, self._attend_to_all(q, kv, visible)[0], angles)

        with self._indexer_graph():
            index_q, weights = compression.index_queries(
                indexer, hidden.detach(), q_residual.detach(), angles
            )
            index_inputs = (index_q, self._compress(indexer, index_terms), weights)
        if warmup:
            out, lse = self._attend_to_all(q, kv, visible)
            support = {"starts": visible.starts, "ends": visible.ends}
        else:
            indices = self._select(index_inputs, visible)
            lengths = self._list_lengths(indices, visible)
            out, lse = self._attend(q, kv, slice(None), indices, lengths)
            support = {"indices": indices}
        out = compression.output(module, out, angles)
        if not self._learns:
            return out
        # A head that mostly reads its window or its sink has that much less say about the entries.
        lse = lse.detach().logaddexp(module.sinks.detach().to(lse.dtype))
        return self._attach_loss(out, index_inputs, q, entries, lse=lse, **support)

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

    def _attend_to_all(self, q: Tensor, kv: Tensor, visible: Ranges) -> tuple[Tensor, Tensor]:
        width = whole_tiles(visible.longest)

        def attend(rows: slice, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
            starts, ends = visible.starts[rows], visible.ends[rows]
            indices = starts[:, None] + torch.arange(width, dtype=torch.int32, device=q.device)
            return self._attend(q, kv, rows, indices, ends - starts)

        size = max(1, len(q) * _SLOTS_PER_TOKEN // width)
        if size >= len(q):
            return attend(slice(None), q, kv)
        # The backward pass builds each part's lists again instead of keeping them all.
        run = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        parts = [
            run(slice(first, first + size), part, kv)
            for first, part in zip(range(0, len(q), size), q.split(size), strict=True)
        ]
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs), torch.cat(lses)

    def _attend(
        self,
        q: Tensor,
        kv: Tensor,
        rows: slice,
        entries: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attend from the queries `rows` to their windows, and to `counts` of their `entries`."""
        module, size = self._module, self._module.sliding_window
        starts, ends = self._tokens.starts[rows, None], self._tokens.ends[rows, None]
        window = ends + torch.arange(-size, 0, dtype=torch.int32, device=q.device)
        first_token = len(kv) - len(self._step.layout.key_rows)
        indices = (window + first_token).where(window >= starts, -1)
        if entries is not None:
            indices = torch.cat([indices, entries], 1)
        lengths = None if counts is None else counts + size
        return dsa_kernels.sparse_attention(
            q, kv, indices, module.scaling, lengths=lengths, sink=module.sinks
        )

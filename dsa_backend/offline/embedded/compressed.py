"""The decoder layers of DeepSeek-V4."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dsa_kv_cache
from dsa_backend import models, serving
from dsa_backend.models import compression
from dsa_backend.models.projections import Angles
from dsa_backend.offline.embedded import window
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.history import History
from dsa_backend.offline.embedded.selection import Selected, select, select_all
from dsa_backend.offline.embedded.window import WindowAllocator, WindowStep
from dsa_kernels import Window


class _Step(NamedTuple):
    batch: Batch
    angles: dict[str, Angles]
    window: WindowStep
    closing: dict[int, Tensor]  # by ratio, the tokens that complete a block


class CompressedLayers:
    def __init__(self, decoder: Any, layers: tuple[models.Layer, ...], cache: Cache) -> None:
        self._decoder, self._ratios = decoder, {n for layer in layers if (n := layer.compression)}
        self._window = WindowAllocator(cache, max(layer.window for layer in layers))
        self._attentions = [
            _Attention(layer.self_attn, description, cache, self._window.num_pages)
            for layer, description in zip(decoder.layers, layers, strict=True)
        ]

    def __call__(self, hidden: Tensor, batch: Batch, rows: list[int]) -> Tensor:
        decoder, config = self._decoder, self._decoder.config
        step = _Step(
            batch,
            compression.rotary_angles(decoder, batch.positions),
            self._window.advance(batch),
            {n: (batch.positions % n == n - 1).nonzero()[:, 0] for n in self._ratios},
        )
        streams = hidden[None, :, None].repeat(1, 1, config.hc_mult, 1)
        for layer, attention in zip(decoder.layers, self._attentions, strict=True):
            attend = functools.partial(attention, step=step)
            streams = _mix(streams, layer.attn_hc, layer.input_layernorm, attend)
            mlp = functools.partial(layer.mlp, input_ids=batch.token_ids)
            streams = _mix(streams, layer.ffn_hc, layer.post_attention_layernorm, mlp)
        return decoder.hc_head(streams[:, rows])[0]


def _mix(streams: Tensor, connection: Any, norm: Any, block: Callable[[Tensor], Tensor]) -> Tensor:
    """Run a block on a blend of the residual streams [1, T, streams, width], and add its result."""
    shares, mixing, blend = connection(streams)
    update = block(norm(blend).to(streams.dtype))
    return (
        shares.to(update.dtype)[..., None] * update[:, :, None]
        + mixing.to(update.dtype).mT @ streams
    )


class _Compressor:
    """Turns each block into an entry in the step that completes it."""

    def __init__(self, module: Any, cache: Cache) -> None:
        self._module = module
        width, dtype = 2 * module.kv_proj.out_features, module.kv_proj.weight.dtype
        self._terms = History(cache, compression.span(module), width, dtype)

    def __call__(self, hidden: Tensor, step: _Step) -> tuple[Tensor, Tensor]:
        """Return the new entries and their slots."""
        module, batch, ratio = self._module, step.batch, self._module.compress_rate
        tokens = step.closing[ratio]
        spans = self._terms.advance(batch, compression.token_terms(module, hidden), tokens)
        entries = compression.compress(module, spans, batch.positions[tokens] + 1 - ratio)
        return entries, batch.slots[tokens] // ratio


class _Attention:
    def __init__(
        self, module: Any, description: models.Layer, cache: Cache, window_pages: int
    ) -> None:
        self._description = description
        self._module, self._indexer = module, compression.find_indexer(module)
        layout = {"rope": False, "planar": cache.dtype == torch.float8_e4m3fn}
        self._window_pages = cache.new_window_pages(window_pages, window.PAGE_SIZE, **layout)
        self._pages, self._ratio = self._window_pages, 1  # never read without a compressor
        if description.compression is not None:
            self._ratio = description.compression
            self._pages = cache.new_pages(dsa_kv_cache.empty_latent_pages, self._ratio, **layout)
            self._compressor = _Compressor(module.compressor, cache)
        if self._indexer is not None:
            self._index_pages = cache.new_index_pages(self._ratio)
            self._index_compressor = _Compressor(self._indexer, cache)

    def __call__(self, hidden_states: Tensor, step: _Step) -> Tensor:
        module, hidden = self._module, hidden_states[0]
        angles = step.angles[module.rope_layer_type]
        keys = compression.window_keys(module, hidden, angles)
        dsa_kv_cache.write_latent(self._window_pages, keys, None, step.window.slots)
        if module.compressor is not None:
            entries, slots = self._compressor(hidden, step)
            dsa_kv_cache.write_latent(self._pages, entries, None, slots)

        q_residual = compression.query_residual(module, hidden)
        segments, indices = self._select(hidden, q_residual, angles, step)
        q = compression.queries(module, q_residual, angles)
        out = q.new_empty(q.shape)
        (table, ends, _), size = step.window, self._description.window
        windows = [
            Window(self._window_pages, table[s.table_window[0]], ends[s.rows], size)
            for s in segments
        ]
        serving.attend_latent(
            segments,
            q,
            self._pages,
            indices,
            module.scaling,
            out,
            sink=module.sinks,
            windows=windows,
        )
        return compression.output(module, out, angles)[None]

    def _select(self, hidden: Tensor, q_residual: Tensor, angles: Angles, step: _Step) -> Selected:
        if self._description.indexer is None:
            return select_all(step.batch, ratio=self._description.compression)
        dsa_kv_cache.write_index_keys(self._index_pages, *self._index_compressor(hidden, step))
        q, weights = compression.index_queries(self._indexer, hidden, q_residual, angles)
        k = self._description.indexer.top_k
        return select(q, weights, self._index_pages, step.batch, k, ratio=self._ratio)

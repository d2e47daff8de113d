"""A converted layer's indexer and attention, as two operators that torch.compile leaves alone.

    dsa_begin    the indexer's projection            inside vLLM's compiled pieces
    ...          QKV projection, norms and RoPE      compiled by vLLM
    dsa_attend   cache writes, selection, attention  between the pieces, like vLLM's attention

A full graph captures both. There `dsa_begin` also selects, on a stream of its own, because in a
decode step neither that chain of small kernels nor the one beside it fills the GPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dsa_backend import models, serving
from dsa_backend.vllm import internals, kernels, recorder
from dsa_backend.vllm.converted.metadata import IndexCache, MetadataBuilder
from dsa_backend.vllm.declared import OurAttention, OurBackend
from dsa_backend.vllm.internals import (
    CUDAGraphMode,
    LayerNameType,
    decode_layer_name,
    eager_break_during_capture,
    encode_layer_name,
    get_current_vllm_config,
    get_forward_context,
)
from dsa_backend.vllm.support import PAGE_SIZE
from dsa_backend.vllm.warm_up import GroupedLayer
from dsa_kernels.projection.call import NORM_EPSILON, IndexInputs, KeyValues
from dsa_kernels.projection.ops import write_caches
from dsa_kv_cache import empty_index_pages

# If false, full graphs run a layer on one stream, as other steps do, with one launch fewer.
SELECTS_ON_SIDE_STREAM = True


class Indexer(nn.Module):
    """Plain modules, which vLLM neither shards nor quantises: every rank selects the same keys."""

    def __init__(self, hidden: int, indexer: models.Indexer, rotary: Any, prefix: str) -> None:
        super().__init__()
        outputs = (indexer.heads + 1) * indexer.width + indexer.heads
        self.proj = nn.Linear(hidden, outputs, bias=False)
        self.k_norm = nn.LayerNorm(indexer.width, eps=NORM_EPSILON)
        self.requires_grad_(False)
        self.k_cache = IndexCache(f"{prefix}.k_cache")
        self.rotary = rotary

    def inputs(
        self, projected: Tensor, positions: Tensor, pages: Tensor, slots: Tensor
    ) -> IndexInputs:
        norm, rotary = self.k_norm, self.rotary
        angles = getattr(rotary, "cos_sin_cache", None)
        if angles is None:  # LongRoPE keeps the table for long contexts behind that for short ones
            skipped = rotary.original_max_position_embeddings if rotary.use_long_rope else 0
            angles = rotary.long_short_cos_sin_cache[skipped:]
        return IndexInputs(projected, norm.weight, norm.bias, angles, positions, pages, slots)


class SparseAttention(internals.Attention):
    """vLLM's layer owns the pages and their scales. Its `impl` does the work."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, attn_backend=Backend, **options)
        self.sliding_window = None  # Qwen may name one that no layer uses
        splitting = get_current_vllm_config().compilation_config.splitting_ops or []
        if "vllm::unified_attention_with_output" in splitting and _ATTEND not in splitting:
            splitting.append(_ATTEND)

    def begin(self, hidden: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        name = encode_layer_name(self.layer_name)
        return torch.ops.vllm.dsa_begin(hidden, weight, positions, name)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        hidden: Tensor,
        projected: Tensor | None,
        positions: Tensor,
    ) -> Tensor:
        q = q.view(-1, self.num_heads, self.head_size)
        k = k.view(-1, self.num_kv_heads, self.head_size)
        v = v.view(-1, self.num_kv_heads, self.head_size)
        out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
        name = encode_layer_name(self.layer_name)
        torch.ops.vllm.dsa_attend(q, k, v, hidden, projected, positions, out, name)
        return out.view(-1, self.num_heads * self.head_size)

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        self.impl.warm_up(self)


class Implementation(internals.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *_: Any,
        indexer: Indexer | None,
        index_heads: int,
        indices: Tensor,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self._indexer, self._index_heads, self._indices = indexer, index_heads, indices
        self._kernels = kernels.implementation(indices.device)
        self._writer = "reference" if self._kernels == "reference" else "portable"
        self._batch_invariant = internals.is_batch_invariant()
        self._linear = nn.functional.linear  # for which cuBLAS picks a kernel by the batch
        if self._batch_invariant and indices.is_cuda:
            self._linear = internals.linear_batch_invariant

    def begin(self, layer: Any, hidden: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        if not _uses_side_stream():
            return self._linear(hidden, weight)
        side = _side_stream(hidden.device)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            projected = self._linear(hidden, weight)
            self._select(layer, projected, positions, None)
        return projected

    def forward(
        self,
        layer: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        projected: Tensor | None,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):  # vLLM sizes its cache by the peak of such a run
            kernels.reserve_workspace(q.device, self._kernels)
            out.zero_()
            return
        metadata = step[layer.layer_name]
        kv = _key_values(layer, k, v, layer.kv_cache, metadata.slot_mapping)
        if projected is None:
            write_caches(None, kv, implementation=self._writer)
        elif _uses_side_stream():
            write_caches(None, kv, implementation=self._writer)
            torch.cuda.current_stream().wait_stream(_side_stream(q.device))
        else:
            self._select(layer, projected, positions, kv)
        serving.attend_grouped(
            metadata.segments,
            q,
            kv.k_pages,
            kv.v_pages,
            self._indices if metadata.all_keys is None else metadata.all_keys,
            self.scale,
            out,
            k_scale=kv.k_scale,
            v_scale=kv.v_scale,
            batch_invariant=self._batch_invariant,
            implementation=self._kernels,
        )

    def warm_up(self, layer: Any) -> None:
        """Load every kernel that a step can reach. The one token here is padding."""
        device, dtype, heads = self._indices.device, layer.dtype, layer.num_kv_heads
        rows = torch.zeros((1, heads, self.head_size), dtype=dtype, device=device)
        shape = (1, heads, PAGE_SIZE, 2 * self.head_size)
        pages = rows.new_empty(shape, dtype=layer.kv_cache_torch_dtype)
        slots = rows.new_full((1,), -1, dtype=torch.int64)
        kv = _key_values(layer, rows, rows, pages, slots)
        write_caches(None, kv, implementation=self._writer)
        if self._indexer is not None:
            weight = self._indexer.proj.weight
            projected = rows.new_zeros(1, len(weight))
            index_pages = empty_index_pages(1, PAGE_SIZE, device=device)
            index = self._indexer.inputs(projected, slots + 1, index_pages, slots)
            write_caches(index, kv, implementation=self._writer)
            write_caches(index, None, implementation=self._writer)
            if weight.is_cuda:  # cuBLAS allocates for each stream, which must not be in a graph
                with torch.cuda.stream(_side_stream(device)):
                    self._linear(weight.new_zeros(16, weight.shape[1]), weight)
                _side_stream(device).synchronize()
        sizes = (self._index_heads, self.num_heads, heads, self.head_size, self._indices.shape[1])
        kernels.take_over(device, self._kernels, GroupedLayer(*sizes, kv.k_scale is not None))

    def _select(
        self, layer: Any, projected: Tensor, positions: Tensor, kv: KeyValues | None
    ) -> None:
        assert self._indexer is not None
        step, cache = get_forward_context().attn_metadata, self._indexer.k_cache
        metadata, paging = step[layer.layer_name], step[cache.name]
        slots = paging.slot_mapping
        count = len(slots)
        index = self._indexer.inputs(projected[:count], positions[:count], cache.kv_cache, slots)
        queries = write_caches(index, kv, implementation=self._writer)
        assert queries is not None
        if metadata.all_keys is None:
            serving.select(
                metadata.segments,
                queries.q,
                queries.weights,
                cache.kv_cache,
                self._indices,
                block_table=paging.block_table,
                implementation=self._kernels,
            )
            recorder.note(cache, self._indices, metadata.segments[-1].rows.stop)


class Backend(OurAttention, OurBackend):
    builder, impl = MetadataBuilder, Implementation


def _key_values(layer: Any, k: Tensor, v: Tensor, pages: Tensor, slots: Tensor) -> KeyValues:
    """vLLM's pages are [P, G, page, 2 * D], with a key and its value in each row."""
    scales: tuple[Tensor, ...] = ()
    if pages.itemsize == 1:
        pages, scales = pages.view(torch.float8_e4m3fn), internals.cache_scales(layer)
    k_pages, v_pages = pages.transpose(1, 2).chunk(2, dim=3)
    return KeyValues(k[: len(slots)], v[: len(slots)], k_pages, v_pages, slots, *scales)


def _uses_side_stream() -> bool:
    step = get_forward_context()
    return SELECTS_ON_SIDE_STREAM and step.cudagraph_runtime_mode == CUDAGraphMode.FULL


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _begin(hidden: Tensor, weight: Tensor, positions: Tensor, layer_name: LayerNameType) -> Tensor:
    layer = get_forward_context().no_compile_layers[decode_layer_name(layer_name)]
    return layer.impl.begin(layer, hidden, weight, positions)


def _begin_fake(
    hidden: Tensor, weight: Tensor, positions: Tensor, layer_name: LayerNameType
) -> Tensor:
    return hidden.new_empty((hidden.shape[0], weight.shape[0]))


@eager_break_during_capture
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    hidden: Tensor,
    projected: Tensor | None,
    positions: Tensor,
    out: Tensor,
    layer_name: LayerNameType,
) -> None:
    """`hidden` is here so that its memory is not reused while the side stream may read it."""
    layer = get_forward_context().no_compile_layers[decode_layer_name(layer_name)]
    layer.impl.forward(layer, q, k, v, projected, positions, out)


# Claiming to change `hidden` keeps the compiler from moving this behind the QKV projection.
internals.direct_register_custom_op("dsa_begin", _begin, ["hidden"], _begin_fake)
internals.direct_register_custom_op("dsa_attend", _attend, ["out"])
_ATTEND = "vllm::dsa_attend"

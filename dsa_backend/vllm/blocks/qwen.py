"""Qwen4-Exp. vLLM pools and caches the index keys; we select and attend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import dsa_kernels
from dsa_backend.serving import open_block, pages
from dsa_backend.serving.gate import apply_gate
from dsa_backend.vllm import kernels
from dsa_backend.vllm.blocks import PAGE_SIZE, warm_up
from dsa_backend.vllm.blocks.attention import MetadataBuilder, adopt_after_loading, attend
from dsa_backend.vllm.builder import Step
from dsa_backend.vllm.declared import OurAttention
from dsa_backend.vllm.internals import (
    MultipleOf,
    Qwen4ExpQSAAttention,
    Qwen4ExpQSABackend,
    Qwen4ExpQSAImpl,
    get_forward_context,
    patches,
)


def prepare(worker: Any) -> None:
    patches.wrap("qsa_select_paged_decode", _select_decodes)
    patches.wrap("qsa_select_paged_prefill", _select_prefills)
    adopt_after_loading(worker, Qwen4ExpQSAAttention, _adopt)


def _adopt(layer: Any, device: torch.device) -> None:
    layer.attn_backend, layer.impl = Backend, Implementation(layer, device)
    layer.indexer.topk_backend = Selector(
        layer.layer_name, layer.indexer.compressed_key_cache.prefix
    )


class Builder(MetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        layers = self.vllm_config.compilation_config.static_forward_context
        shape = len(self.rows.ends), layers[self.layer_names[0]].impl.sizes.index_heads
        # The index heads count alike. Sleep mode would discard a constant made with the weights.
        weights = torch.ones(shape, dtype=torch.float32, device=self.device)
        for name in self.layer_names:
            layers[name].impl.index_weights = weights


class Backend(OurAttention, Qwen4ExpQSABackend):
    """vLLM sizes a page to hold a delta layer's state, so ours are parts of it."""

    builder = Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_SIZE)]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        part = PAGE_SIZE * spec.num_heads * spec.state_content_size_bytes
        return replace(spec, block_stride_alignment=part)


class Implementation(Qwen4ExpQSAImpl):
    index_weights: Tensor

    def __init__(self, layer: Any, device: torch.device) -> None:
        heads, kv_heads, width = layer.num_heads, layer.num_kv_heads, layer.head_dim
        super().__init__(heads, width, layer.scaling, kv_heads, layer.kv_cache_dtype)
        indexer, fp8_cache = layer.indexer, layer.kv_cache_torch_dtype.itemsize == 1
        selection = indexer.block_topk, indexer.compress_ratio
        self.sizes = warm_up.BlockedLayer(
            indexer.index_n_heads, heads, kv_heads, width, *selection, fp8_cache
        )
        self.implementation = kernels.implementation(device)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step,
        output: Tensor,
        *,
        output_gate: Tensor,
        block_indices: Tensor,
        positions: Tensor,
        **_: Any,
    ) -> Tensor:
        """A draft step that repeats a selection also repeats the position that it was made at."""
        if not (count := attn_metadata.num_actual_tokens):
            return output
        lists, lengths, ends = open_block.prepend(block_indices, positions, self.sizes.block)
        segments = [
            replace(x, lengths=lengths[x.rows], ends=ends[x.rows]) for x in attn_metadata.segments
        ]
        # With an FP8 cache, vLLM has rounded the queries to E4M3 too.
        attend(layer, segments, query[:count].to(output.dtype), kv_cache, lists, output)
        apply_gate(output[:count], output_gate[:count])
        return output


@dataclass(frozen=True)
class Selector:
    """Stands for the name of a top-k kernel, which vLLM passes to the two functions below."""

    layer_name: str
    cache_name: str

    def select(self, q: Tensor, cache: Tensor, out: Tensor, tokens_per_request: int | None) -> None:
        """For the step's decodes, or else its prefills. `cache` is [P, page, 1, 128]."""
        context = get_forward_context()
        impl = context.no_compile_layers[self.layer_name].impl
        step = context.attn_metadata[self.cache_name]
        rows, table, max_keys = slice(step.num_decode_tokens), step.block_table, None
        if tokens_per_request is None:
            rows = slice(step.num_decode_tokens, step.num_actual_tokens)
            max_keys = max(step.max_seq_len // impl.sizes.block, 1)
            table = table[:, : -(-max_keys // cache.shape[1])]
        cache, page_size = cache[:, :, 0], PAGE_SIZE // impl.sizes.block
        dsa_kernels.paged_indexer_topk(
            q,
            pages.subdivided(cache, page_size),
            impl.index_weights[: len(q)],
            pages.subdivided_table(table, cache, page_size),
            step.token_to_req[rows],
            step.visible_blocks[rows],
            out.shape[1],
            max_keys=max_keys,
            tokens_per_request=tokens_per_request,
            out=dsa_kernels.Selection(out),
            implementation=impl.implementation,
        )


def _select_decodes(stock: Callable[..., None], *arguments: Any) -> None:
    q, cache, *_, tokens_per_request, out, selector = arguments
    if isinstance(selector, Selector):
        selector.select(q, cache, out, tokens_per_request)
    else:
        stock(*arguments)


def _select_prefills(stock: Callable[..., None], *arguments: Any) -> None:
    q, cache, *_, out, _, selector = arguments
    if isinstance(selector, Selector):
        selector.select(q, cache, out, None)
    else:
        stock(*arguments)

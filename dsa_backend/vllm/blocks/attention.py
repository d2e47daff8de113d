"""Takes over a model's sparse layers, and attends on their pages as vLLM holds them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.serving import Segment, pages
from dsa_backend.vllm import internals, kernels, support
from dsa_backend.vllm.blocks import PAGE_SIZE
from dsa_backend.vllm.builder import StepBuilder
from dsa_backend.vllm.internals import patches


def adopt_after_loading(worker: Any, kind: Any, adopt: Callable[[Any, torch.device], None]) -> None:
    """`adopt` gives each layer of that class our backend and an `impl` of ours."""
    config = worker.vllm_config
    # The dense layers and a dense draft model would ask for our latent attention.
    if config.attention_config.backend and config.attention_config.backend.name == support.NAME:
        config.attention_config.backend = None

    def adopt_layers(*_: Any, **__: Any) -> None:
        for layer in config.compilation_config.static_forward_context.values():  # drafts' too
            if isinstance(layer, kind):
                adopt(layer, worker.device)
                kernels.take_over(worker.device, layer.impl.implementation, layer.impl.sizes)
                if layer.impl.implementation != "reference":
                    layer.impl.sizes.launch_helpers(worker.device)

    patches.follow(worker, "load_model", adopt_layers)


class MetadataBuilder(StepBuilder):
    supports_draft_decode_metadata_update = True

    def top_k(self) -> int:
        """The rows' lengths count tokens, so they only bound the blocks. The lists end in -1s."""
        layers = self.vllm_config.compilation_config.static_forward_context
        return layers[self.layer_names[0]].impl.sizes.k


def attend(
    layer: Any, segments: Sequence[Segment], q: Tensor, cache: Tensor, lists: Tensor, out: Tensor
) -> None:
    """`cache` is [P, G, page, 2 * D], with a key and its value in each row."""
    cache, k_scale, v_scale = cache.transpose(1, 2), None, None
    if cache.itemsize == 1:
        cache, (k_scale, v_scale) = cache.view(torch.float8_e4m3fn), internals.cache_scales(layer)
    k_pages, v_pages = pages.subdivided(cache, PAGE_SIZE).chunk(2, dim=3)
    serving.attend_grouped(
        [
            replace(x, block_table=pages.subdivided_table(x.block_table, cache, PAGE_SIZE))
            for x in segments
        ],
        q,
        k_pages,
        v_pages,
        lists,
        layer.impl.scale,
        out,
        block=layer.impl.sizes.block,
        k_scale=k_scale,
        v_scale=v_scale,
        implementation=layer.impl.implementation,
    )

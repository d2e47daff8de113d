"""DeepSeek-V4's attention layer, which vLLM builds without asking for a backend.

vLLM's projections and compressors write the caches. One softmax then spans the window, the sink
and the compressed keys: the indexer's selection at ratio 4, and all of them at ratio 128.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.vllm import kernels, recorder, saved
from dsa_backend.vllm.builder import Step
from dsa_backend.vllm.internals import DeepseekV4FlashMLAAttention, get_forward_context, patches
from dsa_backend.vllm.v4_metadata import (
    CompressedBackend,
    IndexBackend,
    WindowBackend,
)
from dsa_backend.vllm.warm_up import Layer
from dsa_kernels import Window


def prepare(worker: Any) -> None:
    patches.substitute("v4_layer", _select_layer)
    patches.plug_in("SparseAttnIndexer", Indexer)
    patches.keep_fp32_index_scales("v4_uses_mx_scales", Step)
    patches.rename_weights("DeepseekV4ForCausalLM", saved.v4_weight_name)


class Attention(DeepseekV4FlashMLAAttention):
    """Of FlashMLA's layer, only the output projection remains."""

    backend_cls = CompressedBackend
    swa_backend_cls = WindowBackend

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(config, *arguments, **options)
        device = self.topk_indices_buffer.device
        self.implementation = kernels.implementation(device)
        self.index_heads = config.model_config.hf_text_config.index_n_heads
        attends_to_all = self.compress_ratio > 1 and self.indexer is None
        count = self.max_model_len // self.compress_ratio if attends_to_all else 0
        all_keys = torch.arange(count, dtype=torch.int32, device=device)
        # vLLM's sleep mode restores buffers, but not plain attributes.
        self.register_buffer("all_keys", all_keys, persistent=False)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def process_weights_after_loading(self) -> None:
        layer = Layer(
            self.index_heads,
            self.n_local_heads,
            self.topk_indices_buffer.shape[1],
            fp8_cache=True,
            has_sink=True,
            window=self.window_size,
            rope=False,
        )
        kernels.take_over(self.topk_indices_buffer.device, self.implementation, layer)

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):  # vLLM sizes its cache by the peak of such a run
            kernels.reserve_workspace(q.device, self.implementation)
            output.zero_()
            return
        window_cache = self.swa_cache_layer
        keys_cache = self if self.compress_ratio > 1 else window_cache
        windows = [
            Window(window_cache.kv_cache, recent.block_table, recent.ends, self.window_size)
            for recent in step[window_cache.prefix].segments
        ]
        serving.attend_latent(
            step[keys_cache.prefix].segments,
            q,
            keys_cache.kv_cache,
            # All keys are none in a layer that has only a window.
            self.all_keys if self.indexer is None else self.topk_indices_buffer,
            self.scale,
            output,
            sink=self.attn_sink,
            windows=windows,
            implementation=self.implementation,
        )


def _select_layer(vllm_config: Any) -> type:
    return Attention


class Indexer:
    """Takes the place of vLLM's `SparseAttnIndexer`. The keys are in the cache already."""

    def __init__(self, k_cache: Any, topk_indices_buffer: Tensor, **_: Any) -> None:
        patches.replace_cache_backend(k_cache, IndexBackend)
        self.k_cache, self._indices = k_cache, topk_indices_buffer
        self._implementation = kernels.implementation(topk_indices_buffer.device)

    def __call__(self, hidden_states: Tensor, q: Tensor, keys: None, weights: Tensor) -> None:
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):
            return
        segments, pages = step[self.k_cache.prefix].segments, self.k_cache.kv_cache
        serving.select(
            segments, q, weights, pages, self._indices, implementation=self._implementation
        )
        recorder.note(self.k_cache, self._indices, segments[-1].rows.stop)

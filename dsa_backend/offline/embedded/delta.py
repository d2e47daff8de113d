"""One layer of Kimi Delta Attention, with its recurrent state in the cache's slots."""

from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

import dsa_kernels
import dsa_kv_cache
from dsa_backend import models
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.history import History

_OPTIONS: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


class DeltaAttention:
    def __init__(self, module: Any, description: models.Layer, cache: Cache) -> None:
        self._module, self._activation = module, ACT2FN[module.activation]
        self._taps = module.conv1d.weight[:, 0].T.float().contiguous()
        span, channels = self._taps.shape
        self._inputs = History(cache, span, channels, module.q_proj.weight.dtype)
        self._states = cache.new_states(
            description.heads, description.key_width, description.value_width
        )

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        module = self._module
        q, k, v = self._convolved(hidden, batch).unflatten(1, (3, -1, module.head_dim)).unbind(1)
        per_token = (q, k, v, module.forget_gate(hidden[None])[0], module.b_proj(hidden))
        out = v.new_empty(v.shape)
        for segment in batch.segments:
            rows, chunks = segment.rows, segment.table_window[0]
            q, k, v, gate, beta = (x[rows] for x in per_token)
            slots = batch.state_slots[chunks]
            if segment.tokens_per_request == 1:
                dsa_kernels.kda_decode(
                    q, k, v, gate, beta, self._states, slots, out=out[rows], **_OPTIONS
                )
                continue
            bounds = batch.bounds[chunks.start : chunks.stop + 1]
            initial = dsa_kv_cache.read_states(self._states, slots)
            out[rows], final = dsa_kernels.kda(
                q, k, v, gate, beta, bounds - rows.start, initial_state=initial, **_OPTIONS
            )
            assert final is not None
            dsa_kv_cache.write_states(self._states, final, slots)
        output_gate = module.g_b_proj(module.g_a_proj(hidden)).view_as(out)
        return module.o_proj(module.o_norm(out, output_gate).flatten(1))

    def _convolved(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The queries, keys and values, side by side, after the short causal convolution."""
        module = self._module
        inputs = torch.cat([module.q_proj(hidden), module.k_proj(hidden), module.v_proj(hidden)], 1)
        spans = self._inputs.advance(batch, inputs, torch.arange(len(hidden), device=hidden.device))
        return self._activation((spans * self._taps).sum(1)).to(hidden.dtype)

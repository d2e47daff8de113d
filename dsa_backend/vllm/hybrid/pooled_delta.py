"""The KDA layers of GLM without RoPE."""

from typing import Any

import torch
from torch import Tensor

from dsa_backend.serving.delta import Prefills
from dsa_backend.vllm.hybrid import delta
from dsa_backend.vllm.internals import (
    Glm5NextLinearAttention,
    MambaPrefillCheckpointExporter,
    fused_recurrent_kda,
    gather_initial_states,
    get_forward_context,
    scatter_states,
)


class DeltaAttention(Glm5NextLinearAttention):
    def __init__(self, config: Any, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(config, vllm_config, prefix)
        self.o_norm.eps = config.rms_norm_eps  # vLLM leaves it at its default
        self._is_ours = delta.take_over(self, vllm_config, self.kda_lower_bound)
        if self._is_ours:
            # Of vLLM's three ways to call a prefill, only this leaves the pool of states to it.
            self.kda_prefill_backend = "flashinfer"

    def _flashinfer_prefill(self, **arguments: Any) -> Tensor:
        prefill = self._prefill if self._is_ours else super()._flashinfer_prefill
        return prefill(**arguments)

    def _prefill(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        state_indices: Tensor,
        has_initial_state: Tensor,
        cu_seqlens: Tensor,
        metadata: Any,
        out: Tensor | None,
        checkpoint: Any,
        raw_qkv: Tensor,
        conv_state: Tensor,
    ) -> Tensor:
        """A step's requests that verify no drafts, decodes first. Tokens are [1, T, H, ...]."""
        out = v.new_empty(v.shape) if out is None else out
        tokens, decodes = (q, k, v, g, beta), metadata.num_decodes
        if decodes:  # in place, where a prefill copies each state several times
            fused_recurrent_kda(
                *(x[:, :decodes] for x in tokens),
                initial_state=state,
                cu_seqlens=cu_seqlens[: decodes + 1],
                ssm_state_indices=state_indices,
                out=out[:, :decodes],
                sigmoid_beta=True,
                compute_gate=True,
                a_log=self.A_log,
                g_bias=self.dt_bias,
                lower_bound=self.kda_lower_bound,
            )
        slots = state_indices[decodes:]
        midway, final = delta.prefill(
            _prefills_of(metadata),
            [x[0, decodes:] for x in tokens],
            gather_initial_states(state, slots, has_initial_state[decodes:]),
            out[0, decodes:],
            self.A_log,
            self.dt_bias,
            self.kda_lower_bound,
        )
        if checkpoint is not None:
            rows = torch.arange(-decodes, len(slots), device=state.device).clamp_(min=0)
            MambaPrefillCheckpointExporter(self.conv_size - 1).export(
                checkpoint,
                raw_qkv=raw_qkv,
                conv_state=conv_state,
                cu_seqlens=cu_seqlens,
                recurrent_checkpoint=midway,
                recurrent_state=state,
                recurrent_rows=rows,
            )
        scatter_states(state, final, slots)
        return out


def _prefills_of(metadata: Any) -> Prefills:
    """The first layer makes them for the others. Only the pools' metadata has the host's batch."""
    if not hasattr(metadata, "dsa_prefills"):
        step = get_forward_context().attn_metadata
        batch = next(x.batch for x in step.values() if hasattr(x, "batch"))
        lengths = batch.query_start_loc_cpu.diff()
        if metadata.spec_sequence_masks_cpu is not None:
            lengths = lengths[~metadata.spec_sequence_masks_cpu]
        metadata.dsa_prefills = delta.describe(metadata, lengths)
    return metadata.dsa_prefills

"""Kimi K3.1's KDA layers, in which our prefill takes the place of the call of FlashKDA."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsa_backend.vllm.hybrid import delta
from dsa_backend.vllm.internals import (
    KimiK3DeltaAttention,
    KimiK3KDAAttentionBackend,
    KimiK3KDAMetadataBuilder,
)


class DeltaAttention(KimiK3DeltaAttention):
    def __init__(self, vllm_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, **arguments)
        # vLLM chooses FlashKDA for just the widths and gates that our kernel takes.
        is_suited = self.kda_prefill_backend == "flashkda"
        self._is_ours = is_suited and delta.take_over(self, vllm_config, self.gate_lower_bound)

    def get_attn_backend(self) -> type:
        return DeltaBackend if self._is_ours else super().get_attn_backend()


class DeltaMetadataBuilder(KimiK3KDAMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Any:
        batch, drafts = common_attn_metadata, num_decode_draft_tokens_cpu
        metadata = super().build(common_prefix_len, batch, num_accepted_tokens, drafts, fast_build)
        if metadata.num_prefills:
            lengths = batch.query_start_loc_cpu.diff()
            if drafts is not None and metadata.num_spec_decodes:
                lengths = lengths[(drafts < 0) & (lengths > 0)]
            # Of all the metadata, only this tensor reaches `prefill`.
            bounds = metadata.non_spec_query_start_loc = metadata.non_spec_query_start_loc[:]
            bounds.dsa_step = metadata.num_decodes, delta.describe(metadata, lengths)
        return metadata


class DeltaBackend(KimiK3KDAAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return DeltaMetadataBuilder


def prefill(flash_kda: Callable[..., Any], **call: Any) -> tuple[Tensor, Tensor]:
    """Tokens are [1, T, H, ...], and each request has a row of the states."""
    bounds, out, final = call["cu_seqlens"], call["out"], call["final_state"]
    if not hasattr(bounds, "dsa_step"):
        return flash_kda(**call)
    decodes, prefills = bounds.dsa_step
    tokens = ("q", "k", "v", "g", "beta")
    if decodes:  # whose states we would have to transpose twice for one token
        flash_kda(
            **{name: call[name][:, :decodes] for name in (*tokens, "out")},
            **{name: call[name][:decodes] for name in ("initial_state", "final_state")},
            **{name: call[name] for name in ("A_log", "dt_bias", "lower_bound", "workspace")},
            cu_seqlens=bounds[: decodes + 1],
        )
    midway, final[decodes:] = delta.prefill(
        prefills,
        [call[name][0, decodes:] for name in tokens],
        call["initial_state"][decodes:],
        out[0, decodes:],
        call["A_log"],
        call["dt_bias"],
        call["lower_bound"],
    )
    if (checkpoints := call.get("checkpoint_state")) is not None:
        checkpoints[decodes:] = midway
    return out, final

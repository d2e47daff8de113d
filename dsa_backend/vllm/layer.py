"""The attention layer of V3.2 and GLM, from the normalised input to the unreduced output.

vLLM's class builds and loads the weights. A step of decodes then runs the fused operators, and any
other step vLLM's projections around our selection and attention.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_backend import serving
from dsa_backend.vllm import fp8_writers, internals, kernels
from dsa_backend.vllm.internals import (
    CUDAGraphMode,
    eager_break_during_capture,
    fused_norm_rope,
    get_forward_context,
    maybe_transfer_kv_layer,
    sp_all_gather,
)
from dsa_backend.vllm.metadata import Metadata
from dsa_backend.vllm.queries import prepare_queries
from dsa_backend.vllm.support import HOPPER
from dsa_backend.vllm.weights import read_weights
from dsa_kernels import LatentWeights, project_latent
from dsa_kernels.formats import INDEX_DIM, LATENT_DIM, ROPE_DIM


class LatentAttention(internals.DeepseekV32Attention):
    def __init__(self, *, vllm_config: Any, config: Any, **options: Any) -> None:
        super().__init__(vllm_config=vllm_config, config=config, **options)
        self.index_interleaved = getattr(config, "indexer_rope_interleave", False)
        self._compilation = vllm_config.compilation_config  # whose mode is not settled yet
        self._may_fuse = (
            kernels.runs_as_hopper(self.impl.device, self.impl.implementation)
            and vllm_config.lora_config is None
            and self.impl.dcp_world_size == 1
            and not self.impl.batch_invariant
            and not self.sequence_parallel_moe
        )
        self._converts_to_fp8 = kernels.capability(self.impl.device) >= HOPPER
        self._up_projections: Tensor | None = None
        if self.impl.batch_invariant:
            internals.avoid_low_latency_gemm(self.fused_qkv_a_proj)

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if not self._may_fuse:
            return
        if self.W_UK_T.stride(2) != 1:
            self._transpose_up_projections()
        for indexer in (self.indexer, None):  # a draft step may skip its indexer
            weights = read_weights(self, indexer)
            if weights and kernels.fuses(weights, 1, self.impl.implementation):
                kernels.load_fused(self.impl.device, self.impl.implementation)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        step, indexer = get_forward_context(), None if self.skip_topk else self.indexer
        metadata: Any = step.attn_metadata[self.layer_name] if step.attn_metadata else None
        mode, tokens = step.cudagraph_runtime_mode, len(positions)
        is_decode = metadata and metadata.is_decode_of(tokens) and len(hidden_states) == tokens
        if is_decode and self._may_fuse and self._keeps_decoding(mode):
            weights = read_weights(self, indexer)
            if weights and kernels.fuses(weights, tokens, self.impl.implementation):
                return self._decode(positions, hidden_states, weights, metadata, self.layer_name)
        is_replayed = mode == CUDAGraphMode.PIECEWISE
        return self._run_separately(positions, hidden_states, indexer, metadata, is_replayed)

    def _keeps_decoding(self, mode: Any) -> bool:
        """A piecewise graph is warmed up and captured on decodes, but replays for any step."""
        if mode == CUDAGraphMode.NONE:
            return not self._compilation.cudagraph_mode.has_piecewise_cudagraphs()
        return bool(mode == CUDAGraphMode.FULL)

    @maybe_transfer_kv_layer
    def _decode(
        self,
        positions: Tensor,
        hidden: Tensor,
        weights: LatentWeights,
        metadata: Metadata,
        layer_name: str,
    ) -> Tensor:
        slots, implementation = get_forward_context().slot_mapping, self.impl.implementation
        pages, own_slots = self._destination()
        caches = [pages, own_slots[: len(hidden)]]
        if weights.indexer is not None:
            index_cache = self.indexer.k_cache
            caches += [index_cache.kv_cache, slots[index_cache.prefix][: len(hidden)]]
        q, index = project_latent(
            hidden, weights, positions, *caches, implementation=implementation
        )
        if index is not None:
            index_cache.dsa_select(index_cache.kv_cache, *index, self.impl.topk_indices_buffer)
        decodes, pages, indices = self._decodes(metadata)
        return serving.attend_and_project(
            decodes, q, pages, indices, self.scale, weights, implementation=implementation
        )

    def _destination(self) -> tuple[Tensor, Tensor]:
        """The pages and the slots of the step's new rows."""
        return self.kv_cache, get_forward_context().slot_mapping[self.layer_name]

    def _decodes(self, metadata: Metadata) -> tuple[serving.Segment, Tensor, Tensor]:
        """A fused step's segment, with the pages and the lists that it attends to."""
        return metadata.segments[0], self.kv_cache, self.impl.topk_indices_buffer

    def _run_separately(
        self,
        positions: Tensor,
        hidden: Tensor,
        indexer: Any,
        metadata: Metadata | None,
        is_replayed: bool,
    ) -> Tensor:
        down, index_down = self._project_down(hidden, len(positions), indexer)
        q_latent, latent, rope = self._write_caches(positions, down, index_down, indexer)
        q = self.q_b_proj(q_latent)[0].unflatten(1, (self.num_heads, -1))

        is_dense = not is_replayed and metadata is not None and metadata.dense_segment is not None
        absorbed = None
        # Otherwise `forward_impl` absorbs the rows that need it, outside any piecewise graph.
        if not is_dense and self.impl.dcp_world_size == 1:
            absorbed = q.new_empty((*q.shape[:2], LATENT_DIM + ROPE_DIM))
            by_head = absorbed[..., :LATENT_DIM].transpose(0, 1)
            torch.bmm(q[..., :-ROPE_DIM].transpose(0, 1), self.W_UK_T, out=by_head)

        index: tuple[Any, ...] = (None, None, None, 0.0, 0.0, False)
        if index_down is not None and (not is_dense or self.impl.selects(metadata, self)):
            index_q = indexer.wq_b(q_latent)[0].unflatten(1, (-1, INDEX_DIM))
            index = (index_q, self.indexer_rope_emb.cos_sin_cache, index_down[:, INDEX_DIM:])
            index += (indexer.softmax_scale, indexer.n_head**-0.5, self.index_interleaved)
        rotated, angles = q if absorbed is None else absorbed, self.rotary_emb.cos_sin_cache
        rotary = (positions, q[..., -ROPE_DIM:], angles, rotated[..., -ROPE_DIM:])
        index_queries = prepare_queries(*rotary, *index)
        out = q.new_empty((len(q), self.num_heads * self.v_head_dim))
        self._attend(q, absorbed, *index_queries, latent, rope, out, self.layer_name)
        return self.o_proj(out)[0]

    def _project_down(
        self, hidden: Tensor, tokens: int, indexer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Under sequence parallelism `hidden` is this rank's tokens, and the results have all."""
        parts = [self.fused_qkv_a_proj(hidden)[0]]
        if indexer is not None:
            parts.append(indexer.wk_weights_proj(hidden)[0])
        if self.sequence_parallel_moe or len(hidden) < tokens:
            gathered = sp_all_gather(torch.cat(parts, 1))[:tokens]
            parts = gathered.split([part.shape[1] for part in parts], 1)
        return parts[0], None if indexer is None else parts[1]

    def _write_caches(
        self, positions: Tensor, down: Tensor, index_down: Tensor | None, indexer: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the normalised latents of the queries and of the keys, and the rotated key."""
        step, caches = get_forward_context(), {}
        if step.attn_metadata:  # a run that profiles memory has no caches
            caches["mla_kv_cache"], caches["slot_mapping"] = self._destination()
            if indexer is not None:
                caches["indexer_k_cache"] = indexer.k_cache.kv_cache
                caches["indexer_slot_mapping"] = step.slot_mapping[indexer.k_cache.prefix]
        index: tuple[Any, ...] = (None, None, None, 1e-6, None)
        if index_down is not None:
            norm, angles = indexer.k_norm, self.indexer_rope_emb.cos_sin_cache
            index = (index_down[:, :INDEX_DIM], norm.weight, norm.bias, norm.eps, angles)
        q_latent, latent, rope = down.split([self.q_lora_rank, LATENT_DIM, ROPE_DIM], 1)
        normalised, rotated = latent.new_empty(latent.shape), rope.new_empty(rope.shape)
        q_norm, kv_norm = self.q_a_layernorm, self.kv_a_layernorm
        write = fused_norm_rope if self._converts_to_fp8 else fp8_writers.normalise_then_write
        q_latent = write(
            *(positions, q_latent, q_norm.weight, q_norm.variance_epsilon),
            *(latent, kv_norm.weight, kv_norm.variance_epsilon),
            *(rope, self.rotary_emb.cos_sin_cache, *index, self.topk_indices_buffer),
            mla_kv_cache_dtype=self.kv_cache_dtype,
            mla_k_scale=internals.cache_scales(self)[0],
            has_indexer=indexer is not None,
            index_rope_interleave=self.index_interleaved,
            kv_c_out=normalised,
            k_pe_out=rotated,
            **caches,
        )
        return q_latent, normalised, rotated

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(
        self,
        q: Tensor,
        absorbed: Tensor | None,
        index_q: Tensor | None,
        head_weights: Tensor | None,
        latent: Tensor,
        rope: Tensor,
        out: Tensor,
        layer_name: str,
    ) -> None:
        if index_q is not None and not self.skip_topk:
            cache = self.indexer.k_cache
            cache.dsa_select(cache.kv_cache, index_q, head_weights, self.impl.topk_indices_buffer)
        step = get_forward_context().attn_metadata
        if not step or not (metadata := step[layer_name]).num_actual_tokens:
            out.zero_()
            return
        if absorbed is not None and metadata.dense_segment is not None:
            q[..., -ROPE_DIM:] = absorbed[..., -ROPE_DIM:]
        keys = (latent, rope[:, None], self.kv_cache)
        self.forward_impl(q, *keys, metadata, out, mqa_q_prepared=absorbed)

    def _transpose_up_projections(self) -> None:
        """DeepGEMM dequantises them latent-major. A reload must refill what the graphs read."""
        parts = (self.W_UK_T, self.W_UV.mT)
        widths = [part.shape[1] for part in parts]
        if self._up_projections is None:
            self._up_projections = parts[0].new_empty((self.num_heads, sum(widths), LATENT_DIM))
        key, value = torch.cat(parts, 1, out=self._up_projections).split(widths, 1)
        self.W_UK_T.data, self.W_UV.data = key, value.mT

"""The forward pass that replaces that of transformers' attention modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
import dsa_kv_cache
from dsa_backend import projections
from dsa_backend.finetune.layer_losses import LayerLosses
from dsa_backend.finetune.layout import Layout
from dsa_backend.projections import Angles
from dsa_kv_cache.formats import LATENT_DIM

_SLOT_TILE = 64

IndexInputs = tuple[Tensor, Tensor, Tensor]  # queries, keys and weights


@dataclass(frozen=True)
class Options:
    warmup: bool
    indexer_loss_weight: float
    fp8_indexer: bool


class Step:
    """What the layers share in one forward pass, and again when checkpointing repeats them.

    Not a dataclass: FSDP would copy that, and round the angles to its parameter type.
    """

    def __init__(
        self,
        options: Options,
        layout: Layout,
        angles: Angles,
        replayed: dict[int, Tensor],
        learners: set[int],
    ) -> None:
        self.options = options
        self.layout = layout
        self.angles = angles
        self.replayed = replayed  # by layer, positions [batch, length, K] from a rollout
        self.learners = learners  # the layers that compute their indexer's loss
        self.losses = LayerLosses()


def forward(
    module: Any,
    hidden_states: Tensor,
    *,
    dsa_step: Step | None = None,
    prev_topk_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    if dsa_step is None:
        raise RuntimeError("a layer on the DSA operators runs only as a part of its model")
    cache = find_cache(kwargs)
    layer = _Layer(module, dsa_step, dsa_step.layout.pack(hidden_states), cache)
    if dsa_step.options.warmup:
        out, indices = layer.dense(), None
    else:
        out, indices = layer.sparse(prev_topk_indices)
    out = dsa_step.layout.unpack(out)
    # GLM's layers pass their selection on.
    return (out, None, indices) if module.config.model_type == "glm_moe_dsa" else (out, None)


def find_cache(kwargs: dict[str, Any]) -> Any:
    """The argument's name depends on the version of transformers."""
    cache = kwargs.get("cache")
    return kwargs.get("past_key_values") if cache is None else cache


class _Layer:
    """One call of one layer, on packed tokens."""

    def __init__(self, module: Any, step: Step, hidden: Tensor, cache: Any) -> None:
        self._module, self._step, self._hidden, self._cache = module, step, hidden, cache
        device = hidden.device
        self._angles = (step.angles[0].to(device), step.angles[1].to(device))
        self._starts, self._ends = step.layout.starts.to(device), step.layout.ends.to(device)
        self._learns = module.layer_idx in step.learners

    def sparse(self, shared_indices: Tensor | None) -> tuple[Tensor, Tensor]:
        module = self._module
        q_residual = projections.query_residual(module, self._hidden)
        q_content, q_rope = projections.queries(module, q_residual, self._angles)
        key_up, value_up, value_bias = _effective_up_projections(module, q_content)
        q = (projections.per_head(q_content, key_up), q_rope)
        kv = self._keys(q_rope.dtype)

        if module.indexer is not None:
            index_q, index_keys, weights = self._index_inputs(q_residual)
            kv, index_keys = self._with_cached(kv, index_keys)
            index_inputs = (index_q, index_keys, weights)
            indices = self._select(*index_inputs)
        elif shared_indices is not None:
            kv, _ = self._with_cached(kv, kv[:, :0])
            indices = shared_indices
        else:
            raise ValueError("the model's first layer has no indexer of its own")

        # A rollout's lists may have gaps; the indexer's end with their padding.
        lengths = None
        if not self._step.replayed:
            lengths = (self._ends - self._starts).clamp(max=indices.shape[1])
        out, lse = dsa_kernels.sparse_attention(q, kv, indices, module.scaling, lengths=lengths)
        out = module.o_proj((projections.per_head(out, value_up.mT) + value_bias).flatten(1))
        if self._learns:
            out = self._attach_loss(out, index_inputs, q, kv, indices=indices, lse=lse)
        return out, indices

    def dense(self) -> Tensor:
        module = self._module
        with torch.no_grad():
            q_residual = projections.query_residual(module, self._hidden)
            q_content, q_rope = projections.queries(module, q_residual, self._angles)
            key_up, value_up, value_bias = _effective_up_projections(module, q_content)
            kv = self._keys(q_rope.dtype)
            lengths = self._step.layout.sequence_lengths
            sequences = zip(*(x.split(lengths) for x in (q_content, q_rope, kv)), strict=True)
            outs = [
                _attend_densely(content, rope, rows, key_up, value_up, module.scaling)
                for content, rope, rows in sequences
            ]
            out = module.o_proj((torch.cat(outs) + value_bias).flatten(1))
            if not self._learns:
                return out
            q = (projections.per_head(q_content, key_up), q_rope)
        index_inputs = self._index_inputs(q_residual)
        return self._attach_loss(out, index_inputs, q, kv, starts=self._starts, ends=self._ends)

    def _keys(self, dtype: torch.dtype) -> Tensor:
        latent, rope = projections.latent_keys(self._module, self._hidden, self._angles)
        return torch.cat([latent.to(dtype), rope], 1)

    def _index_inputs(self, q_residual: Tensor) -> IndexInputs:
        # The inputs are detached so that the indexer's loss trains nothing else.
        with torch.set_grad_enabled(self._learns and torch.is_grad_enabled()):
            return projections.index_inputs(
                self._module, self._hidden.detach(), q_residual.detach(), self._angles
            )

    def _with_cached(self, kv: Tensor, index_keys: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new keys to the cache, if there is one, and return all keys."""
        if self._cache is None:
            return kv, index_keys
        # Index keys take the values' place: their own place differs between versions.
        layout = self._step.layout
        kv, index_keys = self._cache.update(
            layout.unpack(kv)[:, None], layout.unpack(index_keys)[:, None], self._module.layer_idx
        )
        return layout.pack_keys(kv[:, 0]), layout.pack_keys(index_keys[:, 0])

    @torch.no_grad()
    def _select(self, q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        step, starts, ends = self._step, self._starts, self._ends
        if step.replayed:
            positions = step.layout.pack(step.replayed[self._module.layer_idx]).to(q.device)
            visible = (positions >= 0) & (positions < (ends - starts)[:, None])
            return (positions + starts[:, None]).where(visible, -1).int()

        key_scales = None
        if step.options.fp8_indexer:
            q, q_scales = dsa_kv_cache.quantize_index_queries(q)
            weights = weights * q_scales
            # The cache rounds a key just as it does one head of a query.
            keys, key_scales = (x[:, 0] for x in dsa_kv_cache.quantize_index_queries(keys[:, None]))
        longest = max(step.layout.sequence_lengths)
        k = min(self._module.config.index_topk, -(-longest // _SLOT_TILE) * _SLOT_TILE)
        return dsa_kernels.indexer_topk(
            q, keys, weights, starts, ends, k, key_scales=key_scales, max_keys=longest
        ).indices

    def _attach_loss(
        self,
        out: Tensor,
        index_inputs: IndexInputs,
        q: tuple[Tensor, Tensor],
        kv: Tensor,
        **support: Any,
    ) -> Tensor:
        loss = dsa_kernels.indexer_loss(*index_inputs, q, kv, self._module.scaling, **support)
        return self._step.losses.attach(self._module.layer_idx, loss, out)


def _effective_up_projections(module: Any, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `kv_b_proj`'s two matrices and the values' bias, adapters included.

    Reading its weight would bypass LoRA, so the module is applied to the unit vectors and to zero.
    A bias on the keys shifts all of a query's logits alike, and can be left out.
    """
    probes = torch.eye(LATENT_DIM + 1, LATENT_DIM, dtype=like.dtype, device=like.device)
    images, bias = module.kv_b_proj(probes).split(LATENT_DIM)
    key_up, value_up = projections.up_projections(module, (images - bias).T)
    return key_up, value_up, bias.view(module.num_heads, -1)[:, module.qk_nope_head_dim :]


def _attend_densely(
    q_content: Tensor, q_rope: Tensor, kv: Tensor, key_up: Tensor, value_up: Tensor, scale: float
) -> Tensor:
    """Causal attention within one sequence. Expanded heads cost less here than absorbed ones."""
    latent, rope = kv[:, :LATENT_DIM], kv[:, LATENT_DIM:]
    q = torch.cat([q_content, q_rope], 2).transpose(0, 1)
    keys = torch.cat([latent @ key_up.mT, rope.expand(len(q), -1, -1)], 2)
    values = latent @ value_up.mT
    # With unequal widths PyTorch may fall back to a tensor of heads x length x length.
    width = max(keys.shape[2], values.shape[2])
    q, keys, values = (
        nn.functional.pad(x, (0, width - x.shape[2]))[None] for x in (q, keys, values)
    )
    out = nn.functional.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale)
    return out[0, :, :, : value_up.shape[1]].transpose(0, 1)

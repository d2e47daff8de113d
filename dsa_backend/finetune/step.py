"""One forward pass of a switched model, and the parts of a layer that every family has."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dsa_kernels
import dsa_kv_cache
from dsa_backend.finetune.layer_losses import LayerLosses
from dsa_backend.finetune.layout import Layout, Ranges
from dsa_backend.projections import Angles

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
        angles: list[Angles],
        replayed: dict[int, Tensor],
        learners: set[int],
    ) -> None:
        self.options = options
        self.layout = layout
        self.angles = angles  # by layer
        self.replayed = replayed  # by layer, positions [batch, length, K] from a rollout
        self.learners = learners  # the layers that compute their indexer's loss
        self.losses = LayerLosses()


def find_cache(kwargs: dict[str, Any]) -> Any:
    """The argument's name depends on the version of transformers."""
    cache = kwargs.get("cache")
    return kwargs.get("past_key_values") if cache is None else cache


def whole_tiles(slots: int) -> int:
    return max(1, -(-slots // _SLOT_TILE)) * _SLOT_TILE


class Layer:
    """One call of one layer, on packed tokens."""

    def __init__(
        self, module: Any, hidden_states: Tensor, step: Step | None, kwargs: dict[str, Any]
    ) -> None:
        if step is None:
            raise RuntimeError("a layer on the DSA operators runs only as a part of its model")
        self._module, self._step, self._cache = module, step, find_cache(kwargs)
        self._hidden = step.layout.pack(hidden_states)
        device = hidden_states.device
        cos, sin = step.angles[module.layer_idx]
        self._angles = (cos.to(device), sin.to(device))
        self._tokens = step.layout.tokens.to(device)
        self._learns = module.layer_idx in step.learners
        self._has_graph = torch.is_grad_enabled()

    def unpack(self, out: Tensor) -> Tensor:
        return self._step.layout.unpack(out)

    def model_graph(self) -> torch.set_grad_enabled:
        """The context of the whole layer. The warm-up records only what the indexer does."""
        return torch.set_grad_enabled(self._has_graph and not self._step.options.warmup)

    def _indexer_graph(self) -> torch.set_grad_enabled:
        """The context of the indexer. Detach its inputs, so that its loss trains nothing else."""
        return torch.set_grad_enabled(self._has_graph and self._learns)

    def _with_cached(self, rows: Tensor, index_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' rows to the cache, if there is one, and return those of all."""
        if self._cache is None:
            return rows, index_rows
        # The indexer's rows take the values' place: their own place differs between versions.
        layout = self._step.layout
        rows, index_rows = self._cache.update(
            layout.unpack(rows)[:, None], layout.unpack(index_rows)[:, None], self._module.layer_idx
        )
        return layout.pack_keys(rows[:, 0]), layout.pack_keys(index_rows[:, 0])

    @torch.no_grad()
    def _select(self, inputs: IndexInputs, visible: Ranges) -> Tensor:
        step, (q, keys, weights), (starts, ends, longest) = self._step, inputs, visible
        if step.replayed:
            positions = step.layout.pack(step.replayed[self._module.layer_idx]).to(q.device)
            valid = (positions >= 0) & (positions < (ends - starts)[:, None])
            return (positions + starts[:, None]).where(valid, -1).int()

        key_scales = None
        if step.options.fp8_indexer:
            q, q_scales = dsa_kv_cache.quantize_index_queries(q)
            weights = weights * q_scales
            # The cache rounds a key just as it does one head of a query.
            keys, key_scales = (x[:, 0] for x in dsa_kv_cache.quantize_index_queries(keys[:, None]))
        k = min(self._module.config.index_topk, whole_tiles(longest))
        return dsa_kernels.indexer_topk(
            q, keys, weights, starts, ends, k, key_scales=key_scales, max_keys=longest
        ).indices

    def _list_lengths(self, indices: Tensor, visible: Ranges) -> Tensor | None:
        # A rollout's lists may have gaps; the indexer's end with their padding.
        if self._step.replayed:
            return None
        return (visible.ends - visible.starts).clamp(max=indices.shape[1])

    def _attach_loss(
        self,
        out: Tensor,
        index_inputs: IndexInputs,
        q: Tensor | tuple[Tensor, Tensor],
        kv: Tensor,
        **support: Any,
    ) -> Tensor:
        with self._indexer_graph():
            loss = dsa_kernels.indexer_loss(*index_inputs, q, kv, self._module.scaling, **support)
            return self._step.losses.attach(self._module.layer_idx, loss, out)

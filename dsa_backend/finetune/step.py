"""One forward pass of a switched model, and the parts of a layer that every family has."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import dsa_kernels
from dsa_backend import models
from dsa_backend.finetune.caller import Scaling
from dsa_backend.finetune.layer_losses import LayerLosses
from dsa_backend.finetune.layout import Layout
from dsa_backend.finetune.recording import Recording
from dsa_backend.finetune.replay import Replay
from dsa_backend.models.layout import Ranges, find_cache
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs, select, whole_tiles
from dsa_kernels import Selection

# The gradients of queries and results take more memory than all that a layer keeps. The backward
# pass finishes one part of the queries before it starts on the next, so it holds few of them.
_PART_TOKENS = 16384


@dataclass(frozen=True)
class Options:
    warmup: bool
    indexer_loss_weight: float
    fp8_indexer: bool
    accumulation_steps: int | None
    batch_invariant: bool


class Step:
    """What the layers share in one forward pass, and again when checkpointing repeats them.

    Not a dataclass: FSDP would copy that, and round the angles to its parameter type.
    """

    def __init__(
        self, decoder: Any, kind: type["Layer"], options: Options, layout: Layout, scaling: Scaling
    ) -> None:
        self.options, self.layout = options, layout
        self.layers = models.describe(decoder.config)
        self.angles = kind.rotary_angles(decoder, layout)  # by layer
        self.learners = _learners(options, [kind.find_indexer(x.self_attn) for x in decoder.layers])
        weigh = functools.partial(scaling.weigh, layout, options.indexer_loss_weight)
        self.losses = LayerLosses(weigh)
        self.replay: Replay | None = None
        self.recording: Recording | None = None
        self.shared: dict[int, Tensor] = {}  # by layer, the selections that later ones use
        # Checkpointing runs layers again, last first, so they may ask for any earlier selection.
        self.may_repeat = torch.is_grad_enabled()


def _learners(options: Options, indexers: list[Any]) -> set[int]:
    """The layers that compute their indexer's loss."""
    layers = {layer for layer, indexer in enumerate(indexers) if indexer is not None}
    if not torch.is_grad_enabled():
        return layers if options.warmup else set()
    trainable = {n for n in layers if any(p.requires_grad for p in indexers[n].parameters())}
    if options.warmup and not trainable:
        raise ValueError("the warm-up stage trains only the indexers, and all are frozen")
    return trainable if options.indexer_loss_weight else set()


class Layer(ABC):
    """One call of one layer, on packed tokens."""

    def __init__(
        self, module: Any, hidden_states: Tensor, step: Step, kwargs: dict[str, Any]
    ) -> None:
        self._module, self._step, self._cache = module, step, find_cache(kwargs)
        self._description = step.layers[module.layer_idx]
        self._hidden = step.layout.pack(hidden_states)
        device = hidden_states.device
        cos, sin = step.angles[module.layer_idx]
        self._angles = (cos.to(device), sin.to(device))
        self._tokens = step.layout.tokens.to(device)
        self._learns = module.layer_idx in step.learners
        self._has_graph = torch.is_grad_enabled()
        self._invariant = step.options.batch_invariant
        self._losses: list[Tensor] = []  # of the queries so far

    @classmethod
    def forward(
        cls, module: Any, hidden_states: Tensor, *, dsa_pass: Step | None = None, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        """Takes the place of the attention module's."""
        if dsa_pass is None:
            raise RuntimeError("a layer on the DSA operators runs only as a part of its model")
        layer = cls(module, hidden_states, dsa_pass, kwargs)
        # The warm-up records only what the indexer does.
        with torch.set_grad_enabled(layer._has_graph and not dsa_pass.options.warmup):
            out = layer.run()
        if layer._learns:
            out = dsa_pass.losses.attach(module.layer_idx, torch.cat(layer._losses), out)
        out = dsa_pass.layout.unpack(out)
        # A decoder layer that hands a selection in expects one back. Ours travel with the step.
        return (out, None, None) if "prev_topk_indices" in kwargs else (out, None)

    @staticmethod
    def find_indexer(attention: Any) -> Any:
        return attention.indexer

    @staticmethod
    @abstractmethod
    def rotary_angles(decoder: Any, layout: Layout) -> list[Angles]: ...

    @abstractmethod
    def run(self) -> Tensor: ...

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

    def _select(self, index: IndexInputs | None, visible: Ranges) -> Selection:
        """A layer without an indexer, and so without `index`, shares an earlier selection."""
        step, number = self._step, self._module.layer_idx
        if index is None:
            assert self._description.indices_from is not None
            return Selection(step.shared[self._description.indices_from].to(self._hidden.device))
        selection = self._own_selection(index, visible)
        if step.recording is not None:
            step.recording.add(number, selection.indices, visible.starts)
        if not step.may_repeat:
            step.shared.clear()
        if any(layer.indices_from == number for layer in step.layers):
            step.shared[number] = selection.indices
        return selection

    @torch.no_grad()
    def _own_selection(self, index: IndexInputs, visible: Ranges) -> Selection:
        assert self._description.indexer is not None
        replay, (q, keys, weights), (starts, ends, longest) = self._step.replay, index, visible
        k = min(self._description.indexer.top_k, whole_tiles(longest))
        fp8 = self._step.options.fp8_indexer
        if replay is None:
            return select(index, visible, k, fp8=fp8, softmax=self._learns)

        positions = replay.positions(self._module.layer_idx, k, q.device)
        valid = (positions >= 0) & (positions < (ends - starts)[:, None])
        indices = (positions + starts[:, None]).where(valid, -1).int()
        if replay.unlisted is not None:
            rows = replay.unlisted.to(q.device)
            own = IndexInputs(q[rows], keys, weights[rows])
            ranges = Ranges(starts[rows], ends[rows], longest)
            indices[rows] = select(own, ranges, k, fp8=fp8).indices
        return Selection(indices)

    def _list_lengths(self, indices: Tensor, visible: Ranges, rows: slice) -> Tensor | None:
        if self._step.replay is not None and self._step.replay.has_gaps:
            return None
        return (visible.ends[rows] - visible.starts[rows]).clamp(max=indices.shape[1])

    def _angles_of(self, rows: slice) -> Angles:
        return self._angles[0][rows], self._angles[1][rows]

    def _in_parts(self, run: Callable[[slice], Tensor], most: int | None = None) -> Tensor:
        """Join the outputs that `run` gives for parts of the queries."""
        size = min(most or _PART_TOKENS, _PART_TOKENS)
        return torch.cat([run(slice(at, at + size)) for at in range(0, len(self._hidden), size)])

    def _add_loss(
        self,
        rows: slice,
        index: IndexInputs | None,
        support: Selection | Ranges,
        q: Tensor | tuple[Tensor, Tensor],
        kv: Tensor,
        lse: Tensor | None = None,
    ) -> None:
        """Add that of the next queries, `rows`, to which `q` and `lse` are already cut."""
        if index is None or not self._learns:
            return
        index_q, keys, weights = index
        options: dict[str, Any]
        if isinstance(support, Ranges):
            options = {"starts": support.starts[rows], "ends": support.ends[rows]}
        else:
            softmax = None if support.softmax is None else support.softmax[rows]
            options = {"indices": support.indices[rows], "softmax": softmax}
        with self._indexer_graph():
            loss = dsa_kernels.indexer_loss(
                index_q[rows], keys, weights[rows], q, kv, self._module.scaling, lse=lse, **options
            )
        self._losses.append(loss)

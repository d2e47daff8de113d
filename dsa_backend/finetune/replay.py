"""`dsa_indices`: a rollout's selections, on their way from a dataset to the layers."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithFlattening

from dsa_backend import models
from dsa_backend.finetune.layout import Layout
from dsa_backend.selections import Coding, Selections

Stored = Selections | str | os.PathLike[str]

_checked_trainers: weakref.WeakSet[Any] = weakref.WeakSet()  # an example may be slow to load


class ReplayCollator:
    """Adds the examples' `dsa_indices` to the batch that another collator makes of the rest.

    Args:
        collator: pads or packs. The default is `DataCollatorWithFlattening(**options)`.
    """

    def __init__(self, collator: Callable[..., Any] | None = None, **options: Any) -> None:
        if collator is not None and options:
            raise TypeError(f"pass {', '.join(options)} to the collator itself")
        self._collator = collator or DataCollatorWithFlattening(**options)

    def __call__(self, features: list[Any]) -> dict[str, Any]:
        others = [{k: v for k, v in example.items() if k != "dsa_indices"} for example in features]
        batch = dict(self._collator(others))
        column = [example.get("dsa_indices") for example in features]
        if all(value is None for value in column):
            return batch
        if any(isinstance(value, Selections | str | os.PathLike) for value in column):
            return batch | {"dsa_indices": load_all(column)}
        return batch | {"dsa_indices": _lay_out(features, column, batch)}


def _lay_out(features: list[Any], column: list[Any], batch: dict[str, Any]) -> Tensor:
    """Put expanded lists, [length, indexers, K] with any K, where their tokens are."""
    lists = [torch.as_tensor(() if value is None else value) for value in column]
    for feature, indices in zip(features, lists, strict=True):
        if indices.ndim != 3 or len(indices) != len(feature["input_ids"]):
            raise ValueError(
                f"an example of {len(feature['input_ids'])} tokens needs dsa_indices "
                f"[{len(feature['input_ids'])}, indexers, K], not {list(indices.shape)}"
            )
    width = max(indices.shape[2] for indices in lists)
    packed = torch.cat([nn.functional.pad(x, (0, width - x.shape[2]), value=-1) for x in lists])
    is_token = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) != 0
    if is_token.sum() != len(packed):
        raise ValueError(f"the collator made {int(is_token.sum())} tokens of {len(packed)}")
    laid_out = packed.new_full((*is_token.shape, *packed.shape[1:]), -1)
    laid_out[is_token] = packed
    return laid_out


def load_all(stored: Iterable[Stored]) -> list[Selections]:
    loaded = [
        Selections.load(os.fspath(x)) if isinstance(x, str | os.PathLike) else x for x in stored
    ]
    for value in loaded:
        if not isinstance(value, Selections):
            raise TypeError(f"expected Selections or the path of some, not {type(value).__name__}")
    return loaded


def check_not_dropped(trainer: Any) -> None:
    """For a `Trainer` whose batch has no `dsa_indices`."""
    if trainer in _checked_trainers:
        return
    dataset = trainer.train_dataset
    columns = getattr(dataset, "column_names", None)
    if columns is None and dataset is not None and not isinstance(dataset, IterableDataset):
        columns = dataset[0]
    if isinstance(columns, list | Mapping) and "dsa_indices" in columns:
        raise ValueError(
            "the dataset has dsa_indices, but they did not reach the model; pass "
            "remove_unused_columns=False and the collator finetune.ReplayCollator()"
        )
    _checked_trainers.add(trainer)


class Replay:
    """The lists of one forward pass, which count from each sequence's first token."""

    def __init__(
        self,
        indices: Tensor | Sequence[Stored],
        input_ids: Tensor | None,
        layout: Layout,
        layers: Sequence[models.Layer],
    ) -> None:
        self._layout = layout
        self._indexers = [number for number, layer in enumerate(layers) if layer.indexer]
        self._expanded = indices if isinstance(indices, Tensor) else None
        self._matches: list[Selections | None] = []  # by sequence
        self.unlisted: Tensor | None = None  # the packed tokens that have to select for themselves
        if isinstance(indices, list | tuple):
            self._match(load_all(indices), input_ids, Coding.of(layers, layout.tokens.longest))
        else:
            self._check(indices)

    @property
    def has_gaps(self) -> bool:
        """Whether a list may go on after an entry that is skipped."""
        return self._expanded is not None

    def positions(self, layer: int, k: int, device: torch.device) -> Tensor:
        """[T, any], of which no list that is whole needs more than `k`."""
        if self._expanded is not None:
            return self._layout.pack(self._expanded[:, :, self._indexers.index(layer)]).to(device)
        lengths = self._layout.sequence_lengths
        positions = torch.full((sum(lengths), k), -1, dtype=torch.int32, device=device)
        for own, match in zip(positions.split(lengths), self._matches, strict=True):
            if match is not None:
                indices = match.indices(layer, device)[: len(own), :k]
                own[: len(indices)] = indices
        return positions

    def _check(self, indices: Any) -> None:
        (batch, length), count = self._layout.shape, len(self._indexers)
        expected = f"dsa_indices must be int32 or int64 [{batch}, {length}, {count} indexers, K]"
        if not isinstance(indices, Tensor):
            raise TypeError(f"{expected}, or a list of Selections, not {type(indices).__name__}")
        is_integer = indices.dtype in (torch.int32, torch.int64)
        if not is_integer or indices.shape[:-1] != (batch, length, count) or not indices.numel():
            raise ValueError(f"{expected}, not {indices.dtype} {list(indices.shape)}")

    def _match(self, stored: list[Selections], input_ids: Tensor | None, coding: Coding) -> None:
        """Find each sequence's by its tokens, so that no trainer's reordering can mix them up."""
        for one in stored:
            made, needed = ((c.top_k, c.ratio) for c in (one.coding, coding))
            if one.layers != self._indexers or made != needed:
                raise ValueError(
                    f"the selections are another model's: they have {made[0]} keys in layers "
                    f"{one.layers}, and this one selects {needed[0]} in layers {self._indexers}"
                )
        unlisted = []
        for number, ids in enumerate(sequences_of(input_ids, self._layout)):
            # Of rollouts with equal tokens, the one in the sequence's own place comes first.
            candidates = stored[number:] + stored[:number]
            match = next((one for one in candidates if _covers(one, ids)), None)
            if match is None and len(ids) > coding.first_token + 1:
                raise ValueError(
                    f"none of the {len(stored)} selections was made for the tokens of sequence "
                    f"{number}, which has {len(ids)}; pass the rollout's own token ids"
                )
            self._matches.append(match)
            unlisted.append(torch.arange(len(ids)) >= (len(match.token_ids) if match else 0))
        rows = torch.cat(unlisted).nonzero()[:, 0]
        self.unlisted = rows.to(self._layout.positions.device) if len(rows) else None


def _covers(selections: Selections, ids: Tensor) -> bool:
    """A sequence may have been cut short, and may have the last token that was sampled."""
    recorded = selections.token_ids
    return len(ids) <= len(recorded) + 1 and ids[: len(recorded)].equal(recorded[: len(ids)])


def sequences_of(input_ids: Tensor | None, layout: Layout) -> tuple[Tensor, ...]:
    """Each sequence's tokens, on the CPU."""
    if input_ids is None:
        raise ValueError("Selections belong to tokens, and need input_ids, not inputs_embeds")
    if len(packed := layout.pack(input_ids)) != sum(layout.sequence_lengths):
        raise ValueError("Selections cover whole sequences, and cannot follow cached tokens")
    return packed.int().cpu().split(layout.sequence_lengths)

"""`dsa_indices`: a rollout's selections, on their way from a dataset to the layers."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import DataCollatorWithFlattening

from dsa_backend.finetune.layout import Layout

_checked_trainers: weakref.WeakSet[Any] = weakref.WeakSet()  # an example may be slow to load


class ReplayCollator(DataCollatorWithFlattening):
    """Also packs each example's `dsa_indices`, [length, indexers, K]. K may differ among them."""

    def __call__(self, features: list[Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        batch = super().__call__(features, *args, **kwargs)
        if not any("dsa_indices" in feature for feature in features):
            return batch
        lists = [torch.as_tensor(feature.get("dsa_indices", ())) for feature in features]
        for feature, indices in zip(features, lists, strict=True):
            if indices.ndim != 3 or len(indices) != len(feature["input_ids"]):
                raise ValueError(
                    f"an example of {len(feature['input_ids'])} tokens needs dsa_indices "
                    f"[{len(feature['input_ids'])}, indexers, K], not {list(indices.shape)}"
                )
        width = max(indices.shape[2] for indices in lists)
        lists = [nn.functional.pad(x, (0, width - x.shape[2]), value=-1) for x in lists]
        return batch | {"dsa_indices": torch.cat(lists)[None]}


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


def by_layer(indices: Tensor | None, layout: Layout, layers: list[int]) -> dict[int, Tensor]:
    if indices is None:
        return {}
    batch, length = layout.shape
    expected = f"dsa_indices must be int32 or int64 [{batch}, {length}, {len(layers)} indexers, K]"
    if not isinstance(indices, Tensor):
        raise TypeError(f"{expected}, not {type(indices).__name__}")
    is_integer = indices.dtype in (torch.int32, torch.int64)
    if not is_integer or indices.shape[:-1] != (batch, length, len(layers)) or not indices.numel():
        raise ValueError(f"{expected}, not {indices.dtype} {list(indices.shape)}")
    return dict(zip(layers, indices.unbind(2), strict=True))

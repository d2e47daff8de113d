"""One sequence's selections, in memory and as a safetensors file."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dsa_backend.selections.coding import Coding

FORMAT_VERSION = 1


class Selections:
    """What each of `token_ids` selected, in every layer that has an indexer.

    A rollout's last token never passes through the model, and is not among them.
    """

    def __init__(self, token_ids: Tensor, coding: Coding, codes: Mapping[int, Tensor]) -> None:
        """`codes` has, by layer, a row for each token from `coding.first_token` on."""
        shape = (max(len(token_ids) - coding.first_token, 0), coding.row_bytes)
        for layer, rows in codes.items():
            if rows.dtype != torch.uint8 or rows.shape != shape:
                found = f"{rows.dtype} {list(rows.shape)}"
                raise ValueError(f"layer {layer} needs uint8 {list(shape)}, not {found}")
        self.token_ids, self.coding = token_ids.int(), coding
        self._codes = dict(sorted(codes.items()))

    def __repr__(self) -> str:
        sizes = f"{len(self.token_ids)} tokens, {len(self._codes)} layers"
        return f"Selections({sizes}, top_k={self.coding.top_k})"

    @property
    def layers(self) -> list[int]:
        return list(self._codes)

    def indices(self, layer: int, device: torch.device | str = "cpu") -> Tensor:
        """Expand one layer to int32 [tokens, top_k]: ascending positions, then -1."""
        coding, tokens = self.coding, min(len(self.token_ids), self.coding.first_token)
        keys = torch.arange(coding.top_k, dtype=torch.int32, device=device)
        seen = torch.arange(1, tokens + 1, device=device) // coding.ratio
        selected = coding.decode(self._codes[layer].to(device))
        return torch.cat([keys.where(keys < seen[:, None], -1), selected])

    def save(self, path: str | Path) -> None:
        """The file appears whole or not at all."""
        tensors = {f"layers.{layer}": rows.contiguous() for layer, rows in self._codes.items()}
        metadata = {
            "dsa_selections_version": str(FORMAT_VERSION),
            "coding": json.dumps(dataclasses.asdict(self.coding)),
        }
        data = safetensors.torch.save(tensors | {"token_ids": self.token_ids}, metadata)
        partial = Path(f"{path}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | Path) -> "Selections":
        """The file is mapped, and a layer is read when it is expanded."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if (version := int(metadata["dsa_selections_version"])) != FORMAT_VERSION:
                    raise ValueError(
                        f"it has format version {version}, and this release of dsa-backend reads "
                        f"version {FORMAT_VERSION}; upgrade dsa-backend"
                    )
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            token_ids = tensors.pop("token_ids")
            codes = {int(name.removeprefix("layers.")): rows for name, rows in tensors.items()}
            return cls(token_ids, Coding(**json.loads(metadata["coding"])), codes)
        except KeyError as error:
            raise ValueError(f"{path} does not hold selections: it lacks {error}") from error
        except (safetensors.SafetensorError, ValueError, TypeError) as error:
            raise ValueError(f"cannot read the selections in {path}: {error}") from error

"""Records the selections of the embedded runner's requests that ask for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_backend import models
from dsa_backend.offline.embedded.batch import Batch
from dsa_backend.selections import Coding, Log, Selections


class Recorder:
    def __init__(self, layers: Sequence[models.Layer], max_length: int, ids: list[int]) -> None:
        self._layers = [number for number, layer in enumerate(layers) if layer.indexer]
        self._coding = Coding.of(layers, max_length)
        self._logs = {id: Log(self._coding, len(self._layers)) for id in ids}
        self._codes: list[Tensor] = []

    def add_layer(self, indices: Tensor) -> None:
        """Each indexer calls this in its turn."""
        self._codes.append(self._coding.encode(indices).cpu())

    def end_step(self, batch: Batch) -> None:
        codes, self._codes = torch.stack(self._codes, 1).numpy(), []
        for sequence, start, _ in batch.chunks:
            if sequence.id in self._logs:
                rows = batch.rows[sequence.id]
                self._logs[sequence.id].write(start, codes[rows.start : rows.stop])

    def take(self, id: int, token_ids: Sequence[int]) -> Selections | None:
        """`token_ids` has the prompt and all of the output."""
        if (log := self._logs.pop(id, None)) is None:
            return None
        codes = zip(self._layers, map(torch.from_numpy, log.read(len(token_ids) - 1)), strict=True)
        return Selections(torch.tensor(token_ids[:-1]), self._coding, dict(codes))

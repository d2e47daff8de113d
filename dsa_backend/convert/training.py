"""Trains the indexers to imitate the frozen model's dense attention."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsa_backend.convert import passes, ranks
from dsa_backend.convert.corpus import Corpus
from dsa_backend.convert.optimizer import Optimizer
from dsa_backend.convert.options import Options
from dsa_backend.convert.progress import track
from dsa_backend.models.layout import one_sequence
from dsa_backend.offline.errors import InputError

_READ_STEPS = 20  # reading the losses waits for the device
_CHECKPOINT_SECONDS = 120


class Training:
    """Each step depends only on its number and the optimiser, so a run can resume."""

    def __init__(self, decoder: Any, corpus: Corpus, options: Options) -> None:
        assert options.steps is not None
        self.losses: list[float] = []
        self.seconds = 0.0
        self._decoder, self._corpus, self._options = decoder, corpus, options
        self._steps, self._ranks = options.steps, ranks.state()
        self._layout = one_sequence(corpus.length, decoder.device)
        self._unread: list[Tensor] = []
        self._is_updating = False
        indexers = [layer.self_attn.indexer for layer in decoder.layers if layer.self_attn.indexer]
        self._optimizer = Optimizer(indexers, self._input_norms(), options)

    def run(self, save: Callable[[dict[str, Any]], None], *, progress: bool) -> None:
        """Take the remaining steps. `save` gets the state now and then, and after Ctrl-C."""
        started = time.monotonic()

        def checkpoint() -> None:
            nonlocal started
            self.read_losses()
            self.seconds += time.monotonic() - started
            optimizer = self._optimizer.state_dict()
            save({"losses": self.losses, "seconds": self.seconds, "optimizer": optimizer})
            started = time.monotonic()

        steps = range(len(self.losses), self._steps)
        try:
            for number in track(steps, "Training", visible=progress, note=self._latest_loss):
                self.step(number)
                if number % _READ_STEPS == 0 or self._decoder.device.type == "cpu":
                    self.read_losses()
                if number == steps[-1] or time.monotonic() - started > _CHECKPOINT_SECONDS:
                    checkpoint()
        except KeyboardInterrupt:
            if not self._is_updating and (self.losses or self._unread):
                checkpoint()
            raise

    def resume(self, state: dict[str, Any]) -> None:
        self.losses, self.seconds = state["losses"], state["seconds"]
        self._optimizer.load_state_dict(state["optimizer"])

    def step(self, number: int) -> None:
        sequence = self._own_sequence(number)
        distillation = passes.DistillationPass(self._layout, self._queries(sequence))
        passes.run(self._decoder, self._tokens(sequence), distillation)
        loss = ranks.mean(torch.stack(distillation.losses).mean())
        self._is_updating = True
        self._optimizer.step(number, self._steps)
        self._unread.append(loss)
        self._is_updating = False

    def _own_sequence(self, step: int) -> int:
        return step * self._ranks.num_processes + self._ranks.process_index

    def _tokens(self, sequence: int) -> Tensor:
        return self._corpus.sequence(sequence).long().to(self._decoder.device, non_blocking=True)

    def _queries(self, sequence: int) -> Tensor:
        """Draw a query from each of many equal spans. The first ones have nothing to choose."""
        length = self._corpus.length
        first = min(self._options.top_k, length // 4)
        count = min(self._options.queries, length - first)
        bounds = first + torch.arange(count + 1) * (length - first) // count
        generator = torch.Generator().manual_seed(hash((self._options.seed, sequence)))
        draws = torch.randint(length << 8, (count,), generator=generator)
        return (bounds[:-1] + draws % bounds.diff()).to(self._decoder.device, non_blocking=True)

    def _input_norms(self) -> Tensor:
        calibration = passes.CalibrationPass(self._layout)
        passes.run(self._decoder, self._tokens(self._own_sequence(0)), calibration)
        return ranks.mean(torch.stack(calibration.norms))

    def read_losses(self) -> None:
        if self._unread:
            self.losses, self._unread = self.losses + torch.stack(self._unread).tolist(), []
        if not all(map(math.isfinite, self.losses)):
            raise InputError("the loss is not finite: check the weights, or lower learning_rate")

    def _latest_loss(self) -> str:
        latest = self.losses[-_READ_STEPS:]
        return f"loss {sum(latest) / len(latest):.4f}" if latest else ""

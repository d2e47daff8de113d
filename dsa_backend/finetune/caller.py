"""What the program that runs a training pass does with its loss, as far as the model can tell."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, is_initialized
from torch import Tensor

from dsa_backend.finetune.layout import Layout


@dataclass(frozen=True)
class Scaling:
    """How the caller's loss is taken to be scaled."""

    items: Tensor | int | None  # the labelled tokens of all batches in the optimiser's step
    ranks: int  # that `items` counts. Their gradients are averaged, but should add up
    steps: int  # the batches that this rank accumulates

    def weigh(self, layout: Layout, factor: float, hidden_grad: Tensor | None) -> Tensor:
        """Return each token's weight, [T], in a backward pass whose loss left ours out."""
        counted = torch.ones_like(layout.positions, dtype=torch.float32)
        if self.items is None:
            return counted * (factor / (len(counted) * self.steps))
        if hidden_grad is not None:
            # The model may never see the labels, but only tokens that predict one get a gradient.
            counted = layout.pack(hidden_grad.any(-1)).float()
        items = torch.as_tensor(self.items).to(counted.device).clamp(min=1)
        return counted * (factor * self.ranks) / items


class TrainingStep(NamedTuple):
    trainer: Any
    items: Tensor | int | None  # its `num_items_in_batch`


def find_scaling(
    step: TrainingStep | None, items: Tensor | int | None, accumulation_steps: int | None
) -> Scaling:
    """`items` is the `num_items_in_batch` that the model received."""
    if step is None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        return Scaling(items, ranks, accumulation_steps or GradientState().num_steps)
    trainer, arguments = step.trainer, step.trainer.args
    return Scaling(
        step.items if items is None else items,
        trainer.accelerator.num_processes if arguments.average_tokens_across_devices else 1,
        # An epoch's last step may have fewer.
        getattr(
            trainer, "current_gradient_accumulation_steps", arguments.gradient_accumulation_steps
        ),
    )


def find_training_step() -> TrainingStep | None:
    """Look for transformers' `Trainer` on the call stack.

    It accumulates without telling accelerate, and TRL's trainers pass the model no count. A model
    has no reference to its trainer, a callback would have to be added by every user, and a patch of
    `training_step` would change every trainer in the process and miss those that override it.
    """
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "training_step":
            names = frame.f_locals
            if isinstance(names.get("self"), module.Trainer):
                return TrainingStep(names["self"], names.get("num_items_in_batch"))
        frame = frame.f_back
    return None


def check_precision(weights: torch.dtype, device: str) -> None:
    """A backward pass does not show its loss scale, so the indexer's loss would go without it."""
    if (
        weights == torch.float16
        or (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16)
        or (is_initialized() and AcceleratorState().mixed_precision == "fp16")
    ):
        raise ValueError("FP16 and its loss scaling are not supported; train in BF16")

"""What the program that runs a training pass does with its loss, as far as the model can tell."""

import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, is_initialized
from torch import Tensor

from dsa_backend.finetune.layout import Layout

Items = Tensor | int | None  # `num_items_in_batch`: the labelled tokens of the optimiser's step


class Scaling:
    """How the caller's loss is taken to be scaled."""

    def __init__(self, trainer: Any, items: Items, accumulation_steps: int | None) -> None:
        self.items = items
        # The ranks that `items` counts, whose gradients are averaged but should add up, and the
        # batches that this rank accumulates.
        if trainer is None:
            self.ranks = dist.get_world_size() if dist.is_initialized() else 1
            self.steps = accumulation_steps or GradientState().num_steps
        else:
            is_shared = trainer.args.average_tokens_across_devices
            self.ranks = trainer.accelerator.num_processes if is_shared else 1
            usual = trainer.args.gradient_accumulation_steps  # an epoch's last step may have fewer
            self.steps = getattr(trainer, "current_gradient_accumulation_steps", usual)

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


def find_trainer() -> tuple[Any, Items]:
    """Look for transformers' `Trainer` on the call stack, and for its step's count.

    It accumulates without telling accelerate, and TRL's trainers pass the model no count. A model
    has no reference to its trainer, a callback would have to be added by every user, and a patch of
    `training_step` would change every trainer in the process and miss those that override it.
    """
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None, None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "training_step":
            names = frame.f_locals
            if isinstance(names.get("self"), module.Trainer):
                return names["self"], names.get("num_items_in_batch")
        frame = frame.f_back
    return None, None


def check_precision(weights: torch.dtype, device: str) -> None:
    """A backward pass does not show its loss scale, so the indexer's loss would go without it."""
    if (
        weights == torch.float16
        or (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16)
        or (is_initialized() and AcceleratorState().mixed_precision == "fp16")
    ):
        raise ValueError("FP16 and its loss scaling are not supported; train in BF16")

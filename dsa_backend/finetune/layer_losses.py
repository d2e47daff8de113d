"""Carries the indexers' losses out of the layers, and their gradient back in.

A layer returns only hidden states. A loss that left by another route would have no graph under
reentrant checkpointing, and FSDP would not gather the layer's weights for its backward pass. So
each loss is tied to its layer's output, and the total is tied to the last hidden states. Autograd
then reaches the total before any layer, and the gradient that it finds there, with every factor
that a trainer applied, is handed to the layers.
"""

import warnings
from typing import Any

import torch
from torch import Tensor


class LayerLosses:
    """The per-token losses of one forward pass."""

    def __init__(self) -> None:
        self.values: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}

    @torch.compiler.disable
    def attach(self, layer: int, loss: Tensor, output: Tensor) -> Tensor:
        """Record a layer's loss, and return `output`, which the layer must go on to use."""
        self.values[layer] = loss.detach()
        return _Attach.apply(output, loss, self, layer)

    @torch.compiler.disable
    def mean(self, last_hidden: Tensor) -> Tensor | None:
        """Return the differentiable mean over layers, [T], or None if no layer has a loss."""
        return _Mean.apply(last_hidden, self) if self.values else None


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, losses: LayerLosses, layer: int) -> Tensor:
        ctx.losses, ctx.layer = losses, layer
        ctx.set_materialize_grads(False)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        loss_grad = ctx.losses.gradients.pop(ctx.layer, None)
        if loss_grad is None:
            warnings.warn(
                "the indexer is trainable, but this backward pass leaves out its loss: pass labels "
                "to the model, add Training.indexer_loss to your own loss, or freeze the indexer",
                stacklevel=1,
            )
        return output_grad, loss_grad, None, None


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, last_hidden: Tensor, losses: LayerLosses) -> Tensor:
        ctx.losses = losses
        ctx.devices = {layer: value.device for layer, value in losses.values.items()}
        return torch.stack([v.to(last_hidden.device) for v in losses.values.values()]).mean(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        share = grad / len(ctx.devices)
        ctx.losses.gradients = {layer: share.to(device) for layer, device in ctx.devices.items()}
        return None, None

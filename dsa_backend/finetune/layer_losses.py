"""Carries the indexers' losses out of the layers, and their gradient back in.

A layer returns only hidden states. A loss that left by another route would have no graph under
reentrant checkpointing, and FSDP would not gather the layer's weights for its backward pass. So
each loss is tied to its layer's output, and their mean to the last hidden states. Autograd then
reaches the mean before any layer. If the caller's loss holds it, the layers get its gradient, with
every factor that a trainer applied. Otherwise they get the automatic weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From the gradient of the last hidden states, if they have one, to each token's weight, [T].
Weigh = Callable[[Tensor | None], Tensor]


class LayerLosses:
    """The per-token losses of one forward pass."""

    def __init__(self, weigh: Weigh) -> None:
        self.weigh = weigh
        self.values: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}  # of the mean, for each layer yet to be reached

    @torch.compiler.disable
    def attach(self, layer: int, loss: Tensor, output: Tensor) -> Tensor:
        """Record a layer's loss, and return `output`, which the layer must go on to use."""
        self.values[layer] = loss.detach()
        return _Attach.apply(output, loss, self, layer)

    @torch.compiler.disable
    def join(self, last_hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states to go on with, and the layers' mean loss, [T], or None."""
        return _Join.apply(last_hidden, self) if self.values else (last_hidden, None)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor, losses: LayerLosses, layer: int) -> Tensor:
        ctx.losses, ctx.layer, ctx.device = losses, layer, loss.device
        ctx.set_materialize_grads(False)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = ctx.losses.gradients.pop(ctx.layer, None)
        if grad is None:  # the caller's loss reads only earlier hidden states
            grad = ctx.losses.weigh(None)
        return output_grad, grad.to(ctx.device) / len(ctx.losses.values), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, last_hidden: Tensor, losses: LayerLosses) -> tuple[Tensor, Tensor]:
        ctx.losses = losses
        ctx.set_materialize_grads(False)
        values = [value.to(last_hidden.device) for value in losses.values.values()]
        # Autograd would forbid the caller to change a view in place.
        return last_hidden.clone(), torch.stack(values).mean(0)

    @staticmethod
    def backward(
        ctx: Any, hidden_grad: Tensor | None, mean_grad: Tensor | None
    ) -> tuple[Tensor | None, None]:
        grad = ctx.losses.weigh(hidden_grad) if mean_grad is None else mean_grad
        ctx.losses.gradients = dict.fromkeys(ctx.losses.values, grad)
        return hidden_grad, None

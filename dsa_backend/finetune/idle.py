"""Keeps a stage from training the parameters that it leaves idle, whatever `requires_grad` says.

Freezing them would not do: adapters may be added later, and `DistributedDataParallel` and
optimisers keep to the parameters that were trainable when they were made.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.tensor import DTensor


def is_indexer(parameter_name: str) -> bool:
    return ".indexer." in parameter_name


def isolate_indexers(decoder: Any, isolate: bool) -> None:
    """Keep all of the layers but attention out of the graph, or stop."""
    # PEFT copies modules with their hooks, which the hooks' handles would then miss.
    for module in decoder.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_cut_input, _cut_output)]:
                del hooks[key]
    if isolate:
        decoder.layers[0].register_forward_pre_hook(_cut_input)
        for layer in decoder.layers:
            for name in ("mlp", "attn_hc", "ffn_hc"):  # the last two mix V4's residual streams
                if hasattr(layer, name):
                    getattr(layer, name).register_forward_hook(_cut_output)


def leave_idle(model: nn.Module, last_hidden: Tensor, *, warmup: bool) -> Tensor:
    """A backward pass through the result leaves no gradient on the idle parameters.

    They are all but the indexers' in the warm-up, and otherwise the indexers'.
    """
    # DDP waits for autograd to visit every parameter. FSDP's shards need no visit.
    visited = _idle(model, warmup) if dist.is_initialized() else []
    visited = [parameter for parameter in visited if not isinstance(parameter, DTensor)]
    if not (warmup or visited):
        return last_hidden
    return _LeaveIdle.apply(last_hidden, model, warmup, *visited)


def trainable(model: nn.Module) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def thaw(model: nn.Module, before: dict[str, bool]) -> None:
    """Undo a freeze of all but the indexers. PEFT's stays: it comes with new parameters."""
    if trainable(model).keys() == before.keys() and not _idle(model, warmup=True):
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= before[name] and not is_indexer(name)


def _idle(model: nn.Module, warmup: bool) -> list[nn.Parameter]:
    return [p for n, p in model.named_parameters() if p.requires_grad and is_indexer(n) != warmup]


class _LeaveIdle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, model: nn.Module, warmup: bool, *idle: Tensor) -> Tensor:
        ctx.model, ctx.warmup, ctx.count = model, warmup, len(idle)
        ctx.set_materialize_grads(False)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        def drop_gradients() -> None:
            # The caller may have used the head's weight, and DDP fills in zeros, which would decay.
            for parameter in _idle(ctx.model, ctx.warmup):
                parameter.grad = None

        # Queued twice, it runs after the callbacks in which DDP and FSDP write gradients.
        queue = Variable._execution_engine.queue_callback
        queue(lambda: queue(drop_gradients))
        return None if ctx.warmup else grad, None, None, *[None] * ctx.count


def _cut_input(layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    # Reentrant checkpointing revisits a layer only if its input requires a gradient.
    return args[0].detach().requires_grad_()


def _cut_output(module: nn.Module, args: Any, output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) else tuple(x.detach() for x in output)

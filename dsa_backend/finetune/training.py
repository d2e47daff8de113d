"""Switches a loaded transformers model to our operators.

No module or parameter is replaced, so the state dict, adapters and sharding see the same model.
One hook on the decoder describes the batch, and another ties the indexer's loss to its result. Each
attention module gets another `forward`, and the model's loss function gains the indexer's loss.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from dsa_backend import models
from dsa_backend.finetune import caller, idle, replay
from dsa_backend.finetune.compressed_attention import CompressedLayer
from dsa_backend.finetune.grouped_attention import GroupedLayer
from dsa_backend.finetune.latent_attention import LatentLayer
from dsa_backend.finetune.layout import build_layout
from dsa_backend.finetune.recording import Recording
from dsa_backend.finetune.step import Layer, Options, Step
from dsa_backend.models import support
from dsa_backend.models.layout import find_cache, read_call
from dsa_backend.selections import Selections

_STAGES = ("warmup", "sparse")
_KINDS: dict[str, type[Layer]] = {
    "latent": LatentLayer,
    "compressed": CompressedLayer,
    "grouped": GroupedLayer,
}


def enable(
    model: nn.Module,
    *,
    stage: Literal["warmup", "sparse"] = "sparse",
    indexer_loss_weight: float = 1.0,
    fp8_indexer: bool = True,
    accumulation_steps: int | None = None,
    batch_invariant: bool = False,
) -> "Training":
    """Run a causal model with sparse attention, bare or wrapped by PEFT, on our operators.

    The model changes in place, and its state dict does not. Every backward pass through it then
    trains the indexers. A later call replaces all options and returns the same object.

    Args:
        stage: "warmup" attends densely, and trains the indexers alone, on their loss. "sparse"
            attends to the selected tokens, and adds the indexer's loss to the language loss.
        indexer_loss_weight: multiplies the indexer's loss. With 0, it is not computed.
        fp8_indexer: select with queries and keys rounded to FP8, as serving does.
        accumulation_steps: how many batches a hand-written loop accumulates, if it divides a loss
            of its own by that number. `Trainer` and accelerate are asked instead.
        batch_invariant: give attention the bits that it has under `VLLM_BATCH_INVARIANT=1`, in any
            batch. The model's own GEMMs stay PyTorch's.
    """
    if stage not in _STAGES:
        raise ValueError(f"stage must be {' or '.join(map(repr, _STAGES))}, not {stage!r}")
    if not 0 <= indexer_loss_weight < math.inf:
        raise ValueError(f"indexer_loss_weight must be finite and >= 0, not {indexer_loss_weight}")
    if stage == "warmup" and indexer_loss_weight == 0:
        raise ValueError("the warm-up stage would train nothing with indexer_loss_weight=0")
    if stage == "warmup" and batch_invariant:
        raise ValueError("batch_invariant needs the sparse stage: the warm-up attends with PyTorch")
    if accumulation_steps is not None and (
        type(accumulation_steps) is not int or accumulation_steps < 1
    ):
        raise ValueError(f"accumulation_steps must be an integer >= 1, not {accumulation_steps!r}")
    if (causal_model := _find_causal_model(model)) is None:
        raise ValueError(
            f"fine-tuning needs a model from AutoModelForCausalLM, not a {type(model).__name__}"
        )
    _check_model(causal_model)

    options = Options(
        stage == "warmup", indexer_loss_weight, fp8_indexer, accumulation_steps, batch_invariant
    )
    if not hasattr(causal_model, "_dsa_training"):
        causal_model._dsa_training = Training(causal_model, options)
    causal_model._dsa_training._start_stage(options)
    return causal_model._dsa_training


class Training:
    """What `enable` returns; it is not constructed directly."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._before_warmup: dict[str, bool] = {}  # what was trainable
        self._language_loss = model.loss_function
        self._indexer_loss: Tensor | None = None
        self._token_losses: Tensor | None = None  # [batch, length], of the pass under way
        self._replayed: list[Selections] | None = None
        self._recorded: list[Selections] | None = None
        model.loss_function = self._loss
        # A converted decoder has a hook of its own, which must find our `dsa_pass`.
        model.model.register_forward_pre_hook(self._before_decoder, with_kwargs=True, prepend=True)
        model.model.register_forward_hook(self._after_decoder, with_kwargs=True)
        first = models.describe(model.config)[0]
        rotary = first.indexer.rotary if first.indexer else None
        if first.kind == "latent" and rotary and rotary.interleaved:
            model.config.indexer_rope_interleave = True  # or vLLM takes it to be false
        self._kind = _KINDS[first.kind]
        for layer in model.model.layers:
            layer.self_attn.forward = functools.partial(self._kind.forward, layer.self_attn)

    @property
    def indexer_loss(self) -> Tensor | None:
        """The unweighted KL divergence of the latest forward pass that computed it, if any has.

        It is a differentiable scalar: the mean over indexers and over all tokens but padding. In a
        loss, it replaces the term that the backward pass would add.
        """
        return self._indexer_loss

    def replay(self, selections: Iterable[replay.Stored] | None) -> None:
        """Use these, or these files, as the `dsa_indices` of every later pass that has none.

        This is for trainers that build the model's arguments themselves. Generating still selects.
        The next call replaces them, and None ends it.
        """
        self._replayed = None if selections is None else replay.load_all(selections)

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Selections]]:
        """Give a list that gains the selections of each sequence of each pass, in order."""
        outer, self._recorded = self._recorded, []
        try:
            yield self._recorded
        finally:
            self._recorded = outer

    def __getstate__(self) -> dict[str, Any]:
        # Tensors within a graph cannot be copied, and would stop `copy.deepcopy(model)`.
        passing = ("_indexer_loss", "_token_losses", "_replayed", "_recorded")
        return self.__dict__ | dict.fromkeys(passing)

    def _start_stage(self, options: Options) -> None:
        self._options = options
        idle.isolate_indexers(self._model.model, options.warmup)
        if options.warmup:
            self._before_warmup = self._before_warmup or idle.trainable(self._model)
        else:
            idle.thaw(self._model, self._before_warmup)
            self._before_warmup = {}

    @torch.compiler.disable
    def _before_decoder(
        self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        kwargs, inputs = read_call(decoder, args, kwargs)
        # The configuration's default would fill a cache at every training step.
        kwargs["use_cache"] = bool(kwargs.get("use_cache"))
        self._check_call(decoder, kwargs)
        caller.check_precision(next(decoder.parameters()).dtype, inputs.device.type)

        layout, options = build_layout(inputs, kwargs), self._options
        trainer, items = caller.find_trainer()
        indices = kwargs.pop("dsa_indices", None)
        if indices is None and not options.warmup and find_cache(kwargs) is None:
            indices = self._replayed
        if trainer is not None and not options.warmup:
            self._switch_reference(getattr(trainer, "ref_model", None))
            if indices is None and torch.is_grad_enabled():
                replay.check_not_dropped(trainer)
        if kwargs.get("num_items_in_batch") is not None:
            items = kwargs["num_items_in_batch"]
        scaling = caller.Scaling(trainer, items, options.accumulation_steps)
        kwargs["dsa_pass"] = step = Step(decoder, self._kind, options, layout, scaling)
        if indices is not None:
            step.replay = replay.Replay(indices, kwargs.get("input_ids"), layout, step.layers)
        if self._recorded is not None:
            step.recording = Recording(kwargs.get("input_ids"), layout, step.layers)
        # transformers takes a dictionary for finished masks, and builds no length x length one.
        kwargs["attention_mask"] = defaultdict(lambda: None, sliding_attention=None)
        return (), kwargs

    def _check_call(self, decoder: Any, kwargs: dict[str, Any]) -> None:
        if getattr(decoder, "_is_replica", False):
            raise ValueError("nn.DataParallel is not supported; start a process for each GPU")
        if self._options.warmup and (find_cache(kwargs) is not None or kwargs["use_cache"]):
            raise ValueError("the warm-up stage has no cache; enable the sparse stage to generate")
        if self._options.warmup and kwargs.get("dsa_indices") is not None:
            raise ValueError("the warm-up stage attends densely, and takes no dsa_indices")
        if self._recorded is not None and self._options.warmup:
            raise ValueError("the warm-up stage attends densely, and has no selections to record")
        if self._recorded is not None and isinstance(kwargs.get("dsa_indices"), Tensor):
            raise ValueError("a pass that is given dsa_indices as a tensor cannot be recorded")

    def _switch_reference(self, reference: Any) -> None:
        """TRL loads a second copy of the model, whose logits must start equal to ours."""
        copy = _find_causal_model(reference) if isinstance(reference, nn.Module) else None
        if copy is None or hasattr(copy, "_dsa_training") or support.quantization(copy.config):
            return
        if copy.config.model_type == self._model.config.model_type:
            fp8, invariant = self._options.fp8_indexer, self._options.batch_invariant
            enable(copy, indexer_loss_weight=0, fp8_indexer=fp8, batch_invariant=invariant)

    @torch.compiler.disable
    def _after_decoder(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        step, hidden = kwargs["dsa_pass"], output[0]
        if self._recorded is not None:
            self._recorded += step.recording.result()
            step.recording = None  # checkpointing selects again
        if torch.is_grad_enabled() and (step.options.warmup or not step.learners):
            hidden = idle.leave_idle(self._model, hidden, warmup=step.options.warmup)
        hidden, losses = step.losses.join(hidden)
        self._token_losses = None
        if losses is not None:
            self._indexer_loss = losses.mean()
            self._token_losses = step.layout.unpack(losses)
        # They are also the last of `hidden_states`.
        return tree_map(lambda value: hidden if value is output[0] else value, output)

    def _loss(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._token_losses is None:
            return self._language_loss(logits, labels, *args, **kwargs)
        loss = self._options.indexer_loss_weight * _reduce(self._token_losses, labels, **kwargs)
        if self._options.warmup:
            return loss
        language_loss = self._language_loss(logits, labels, *args, **kwargs)
        return language_loss + loss.to(language_loss.device)


def _reduce(
    token_losses: Tensor,
    labels: Tensor,
    *,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    """Use the language loss's tokens and divisor, so that accumulated batches add up to one."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[:, 1:], (0, 1), value=ignore_index)
    counted = (shift_labels != ignore_index).to(token_losses.device).view_as(token_losses)
    count = counted.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
    return token_losses.where(counted, 0).sum() / count.to(counted.device).clamp(min=1)


def _find_causal_model(model: nn.Module) -> Any:
    for module in model.modules():
        # Wrappers forward attributes, so look at the real children.
        if {"model", "lm_head"} <= dict(module.named_children()).keys():
            return module
    return None


def _check_model(model: Any) -> None:
    config = model.config
    layers = support.describe(config, "fine-tuning", _KINDS)
    if any(layer.kind == "latent" and not layer.is_sparse for layer in layers):
        raise ValueError("fine-tuning does not support a model with dense latent layers")
    if method := support.quantization(config):
        raise ValueError(
            f"the model has {method} weights, which cannot be trained; "
            "load an FP8 checkpoint with quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    if config.attention_dropout:
        raise ValueError(f"attention_dropout must be 0, not {config.attention_dropout}")
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError("transformers' tensor parallelism is not supported; shard with FSDP2")

"""Switches a loaded transformers model to our operators.

No module or parameter is replaced, so the state dict, adapters and sharding see the same model.
A hook on the decoder describes the batch, each attention module gets another `forward`, and the
model's loss function gains the indexer's loss.
"""

import functools
import inspect
import math
from collections import defaultdict
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from dsa_backend import projections
from dsa_backend.finetune import attention, compressed_attention
from dsa_backend.finetune.layout import Layout, build_layout
from dsa_backend.finetune.step import Options, Step, find_cache

_STAGES = ("warmup", "sparse")
# Each has `forward`, `find_indexer` and `rotary_angles`.
_FAMILIES: dict[str, ModuleType] = {
    "deepseek_v32": attention,
    "glm_moe_dsa": attention,
    "deepseek_v4": compressed_attention,
}


def enable(
    model: nn.Module,
    *,
    stage: Literal["warmup", "sparse"] = "sparse",
    indexer_loss_weight: float = 1.0,
    fp8_indexer: bool = False,
) -> "Training":
    """Run a DeepSeek-V3.2, V4 or GLM-5 causal model, bare or wrapped by PEFT, on our operators.

    The model changes in place, and its state dict does not. A later call replaces all three
    options and returns the same object.

    Args:
        stage: "warmup" attends densely, and the model's loss is the indexer's alone. "sparse"
            attends to the selected tokens, and adds the indexer's loss to the language loss.
        indexer_loss_weight: multiplies the indexer's loss in the model's. With 0, the sparse stage
            does not compute it.
        fp8_indexer: select with queries and keys rounded to FP8, as serving does.
    """
    if stage not in _STAGES:
        raise ValueError(f"stage must be {' or '.join(map(repr, _STAGES))}, not {stage!r}")
    if not 0 <= indexer_loss_weight < math.inf:
        raise ValueError(f"indexer_loss_weight must be finite and >= 0, not {indexer_loss_weight}")
    if stage == "warmup" and indexer_loss_weight == 0:
        raise ValueError("the warm-up stage would train nothing with indexer_loss_weight=0")
    causal_model = _find_causal_model(model)
    _check_model(causal_model)

    options = Options(stage == "warmup", indexer_loss_weight, fp8_indexer)
    if not hasattr(causal_model, "_dsa_training"):
        causal_model._dsa_training = Training(causal_model, options)
    causal_model._dsa_training._options = options
    _isolate_indexers(causal_model.model, options.warmup)
    return causal_model._dsa_training


class Training:
    """What `enable` returns; it is not constructed directly."""

    def __init__(self, model: Any, options: Options) -> None:
        self._options = options
        self._language_loss = model.loss_function
        self._indexer_loss: Tensor | None = None
        self._token_losses: Tensor | None = None  # [batch, length], of the pass under way
        model.loss_function = self._loss
        model.model.register_forward_pre_hook(self._before_decoder, with_kwargs=True)
        model.model.register_forward_hook(self._after_decoder, with_kwargs=True)
        forward = _FAMILIES[model.config.model_type].forward
        for layer in model.model.layers:
            layer.self_attn.forward = functools.partial(forward, layer.self_attn)

    @property
    def indexer_loss(self) -> Tensor | None:
        """The unweighted KL divergence of the latest forward pass that computed it, if any has.

        It is a differentiable scalar: the mean over indexers and over all tokens but padding.
        """
        return self._indexer_loss

    def __getstate__(self) -> dict[str, Any]:
        # Tensors within a graph cannot be copied, and would stop `copy.deepcopy(model)`.
        return self.__dict__ | {"_indexer_loss": None, "_token_losses": None}

    @torch.compiler.disable
    def _before_decoder(
        self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        kwargs = (
            dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs
        )
        inputs = kwargs.get("inputs_embeds")
        if inputs is None and (inputs := kwargs.get("input_ids")) is None:
            raise ValueError("the model needs input_ids or inputs_embeds")
        cache = find_cache(kwargs)
        # The configuration's default would fill a cache at every training step.
        kwargs["use_cache"] = bool(kwargs.get("use_cache"))
        self._check_call(decoder, cache, kwargs)

        layout = build_layout(
            inputs,
            0 if cache is None else cache.get_seq_length(),
            kwargs.get("attention_mask"),
            kwargs.get("position_ids"),
            kwargs.get("cu_seq_lens_q"),
        )
        family = _FAMILIES[decoder.config.model_type]
        found = (family.find_indexer(layer.self_attn) for layer in decoder.layers)
        indexers = {layer: indexer for layer, indexer in enumerate(found) if indexer is not None}
        kwargs["dsa_step"] = Step(
            self._options,
            layout,
            family.rotary_angles(decoder, layout),
            _by_layer(kwargs.pop("dsa_indices", None), layout, list(indexers)),
            self._learners(indexers),
        )
        # transformers takes a dictionary for finished masks, and builds no length x length one.
        kwargs["attention_mask"] = defaultdict(lambda: None, sliding_attention=None)
        return (), kwargs

    def _check_call(self, decoder: Any, cache: Any, kwargs: dict[str, Any]) -> None:
        if getattr(decoder, "_is_replica", False):
            raise ValueError("nn.DataParallel is not supported; start a process for each GPU")
        if kwargs.get("output_attentions"):
            raise ValueError("output_attentions is not supported: the weights are never stored")
        if cache is not None and not isinstance(cache, DynamicCache):
            raise ValueError(f"the cache must be a DynamicCache, not a {type(cache).__name__}")
        if self._options.warmup and (cache is not None or kwargs["use_cache"]):
            raise ValueError("the warm-up stage has no cache; enable the sparse stage to generate")
        if self._options.warmup and kwargs.get("dsa_indices") is not None:
            raise ValueError("the warm-up stage attends densely, and takes no dsa_indices")
        # With them, V4 adds a loss that balances its experts.
        balances = decoder.config.model_type == "deepseek_v4" and kwargs.get("output_router_logits")
        if self._options.warmup and balances:
            raise ValueError("the warm-up stage trains no router; turn output_router_logits off")

    def _learners(self, indexers: dict[int, nn.Module]) -> set[int]:
        if not torch.is_grad_enabled():
            return set(indexers) if self._options.warmup else set()
        trainable = {
            layer
            for layer, indexer in indexers.items()
            if any(parameter.requires_grad for parameter in indexer.parameters())
        }
        if self._options.warmup and not trainable:
            raise ValueError("the warm-up stage trains only the indexers, and all are frozen")
        return trainable if self._options.indexer_loss_weight else set()

    @torch.compiler.disable
    def _after_decoder(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        step = kwargs["dsa_step"]
        losses = step.losses.mean(output[0])
        self._token_losses = None
        if losses is not None:
            self._indexer_loss = losses.mean()
            self._token_losses = step.layout.unpack(losses)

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


def _by_layer(indices: Tensor | None, layout: Layout, layers: list[int]) -> dict[int, Tensor]:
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


def _find_causal_model(model: nn.Module) -> Any:
    for module in model.modules():
        # Wrappers forward attributes, so look at the real children.
        if {"model", "lm_head"} <= dict(module.named_children()).keys():
            return module
    raise ValueError(
        f"fine-tuning needs a DeepSeek-V3.2, V4 or GLM-5 model from AutoModelForCausalLM, "
        f"not a {type(model).__name__}"
    )


def _check_model(model: Any) -> None:
    config = model.config
    if obstacle := projections.config_obstacle(config, "fine-tuning", _FAMILIES):
        raise ValueError(obstacle)
    if quantization := getattr(config, "quantization_config", None):
        settings = quantization if isinstance(quantization, dict) else quantization.to_dict()
        method = settings.get("quant_method", "quantised")
        raise ValueError(
            f"the model has {getattr(method, 'value', method)} weights, which cannot be trained; "
            "load an FP8 checkpoint with quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    if config.attention_dropout:
        raise ValueError(f"attention_dropout must be 0, not {config.attention_dropout}")
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ValueError("transformers' tensor parallelism is not supported; shard with FSDP2")


def _isolate_indexers(decoder: Any, isolate: bool) -> None:
    """Keep all but attention out of the graph, whatever `requires_grad` says, or stop."""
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


def _cut_input(layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    # Reentrant checkpointing revisits a layer only if its input requires a gradient.
    return args[0].detach().requires_grad_()


def _cut_output(module: nn.Module, args: Any, output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) else tuple(x.detach() for x in output)

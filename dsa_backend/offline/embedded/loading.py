"""Reading a checkpoint with transformers, and turning its failures into plain messages."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    GenerationConfig,
)

from dsa_backend.offline import lora
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.errors import InputError


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def load_config(name: str, options: Options) -> Any:
    config = _load(AutoConfig, "configuration", name, options)
    if (method := _quantization(config)) not in (None, "fp8"):
        raise InputError(
            f"{name} has {method} weights, which need vLLM and a GPU; the embedded runner reads "
            "FP8, BF16, FP16 and FP32 checkpoints"
        )
    return config


def load_tokenizer(name: str, options: Options) -> Any:
    return None if options.skip_tokenizer_init else _load(AutoTokenizer, "tokenizer", name, options)


def load_sampling_defaults(name: str, options: Options) -> dict[str, Any]:
    try:
        saved = _load(GenerationConfig, "sampling defaults", name, options)
    except InputError:
        saved = GenerationConfig.from_model_config(load_config(name, options))
    defaults = saved.to_diff_dict() | {"max_tokens": saved.max_new_tokens}
    return {name: value for name, value in defaults.items() if value is not None}


def load_model(name: str, options: Options, device: torch.device) -> Any:
    is_fp8 = _quantization(load_config(name, options)) == "fp8"
    model, report = _load(
        *(AutoModelForCausalLM, "weights", name, options),
        use_kernels=False,  # or transformers may swap in layers that it fetches from the Hub
        dtype=torch.float32 if options.dtype == "float32" else torch.bfloat16,
        quantization_config=FineGrainedFP8Config(dequantize=True) if is_fp8 else None,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to be reported below
    )
    # transformers would fill these with random values and carry on.
    for fault, keys in (
        ("lacks", report["missing_keys"]),
        ("has the wrong shape for", [key for key, *_ in report["mismatched_keys"]]),
    ):
        if keys:
            raise InputError(
                f"{name} {fault} {len(keys)} of the model's weights, such as {min(keys)}"
            )
    if options.dtype == "float32":  # transformers 5.17 leaves some of an FP8 checkpoint in BF16
        model.float()
    if lora.is_adapter(name):
        model = lora.merge(model, name)
    return model.to(device).eval().requires_grad_(False)


def _quantization(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return settings.get("quant_method", "quantised") if settings else None


def _load(kind: Any, part: str, name: str, options: Options, **arguments: Any) -> Any:
    base, revision = lora.base_of(name, options.revision)
    source = lora.tokenizer_of(name) if kind is AutoTokenizer else base
    try:
        return kind.from_pretrained(source, revision=revision, trust_remote_code=False, **arguments)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the {part} of {source}: {error}") from error

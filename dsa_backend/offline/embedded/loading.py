"""Reading a checkpoint with transformers, and turning its failures into plain messages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    GenerationConfig,
)

from dsa_backend.models.support import quantization
from dsa_backend.offline import lora
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.errors import InputError


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def load_config(name: str, options: Options) -> Any:
    config = _load(AutoConfig, "configuration", name, options)
    if (method := quantization(config)) not in (None, "fp8"):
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
    is_fp8 = quantization(load_config(name, options)) == "fp8"
    base, revision = lora.base_of(name, options.revision)
    model = load_weights(
        base,
        revision=revision,
        dtype=torch.float32 if options.dtype == "float32" else torch.bfloat16,
        quantization_config=FineGrainedFP8Config(dequantize=True) if is_fp8 else None,
    )
    if options.dtype == "float32":  # transformers 5.17 leaves some of an FP8 checkpoint in BF16
        model.float()
    if lora.is_adapter(name):
        model = lora.merge(model, name)
    return model.to(device).eval().requires_grad_(False)


def load_weights(name: str, **arguments: Any) -> Any:
    """Return the causal model of a whole checkpoint. `arguments` are `from_pretrained`'s."""
    with reading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            trust_remote_code=False,
            use_kernels=False,  # or transformers may swap in layers that it fetches from the Hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to be reported below
            **arguments,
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
    return model


@contextlib.contextmanager
def reading(part: str, name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        raise InputError(f"cannot load the {part} of {name}: {error}") from error


def _load(kind: Any, part: str, name: str, options: Options) -> Any:
    base, revision = lora.base_of(name, options.revision)
    source = lora.tokenizer_of(name) if kind is AutoTokenizer else base
    with reading(part, source):
        return kind.from_pretrained(source, revision=revision, trust_remote_code=False)

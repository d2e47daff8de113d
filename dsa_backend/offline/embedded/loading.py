"""Reading a checkpoint with transformers, and turning its failures into plain messages."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dsa_backend.offline.embedded.model import check_config
from dsa_backend.offline.embedded.options import Options
from dsa_backend.offline.errors import InputError


def load_config(name: str, options: Options) -> Any:
    with _reading("configuration", name):
        config = AutoConfig.from_pretrained(
            name, revision=options.revision, trust_remote_code=False
        )
    check_config(config)
    if quantization := getattr(config, "quantization_config", None):
        raise InputError(
            f"{name} has {quantization.get('quant_method', 'quantised')} weights, which need vLLM "
            "and a GPU; the embedded runner reads BF16, FP16 and FP32 checkpoints"
        )
    return config


def load_tokenizer(name: str, options: Options) -> Any:
    if options.skip_tokenizer_init:
        return None
    with _reading("tokenizer", name):
        return AutoTokenizer.from_pretrained(
            name, revision=options.revision, trust_remote_code=False
        )


def load_model(name: str, options: Options, device: torch.device) -> Any:
    with _reading("weights", name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            revision=options.revision,
            trust_remote_code=False,
            use_kernels=False,  # or transformers may swap in layers that it fetches from the Hub
            dtype=torch.float32 if options.dtype == "float32" else torch.bfloat16,
            output_loading_info=True,
        )
    # transformers would fill these with random values and carry on.
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    return model.to(device).eval().requires_grad_(False)


@contextlib.contextmanager
def _reading(part: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the {part} of {name}: {error}") from error

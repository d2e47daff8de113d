"""What a result depends on besides its prompt: the model, the engine and their options."""

import hashlib
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from dsa_backend.offline import lora
from dsa_backend.offline.engine import Sampling

Settings = dict[str, Any]

# The other engine options change results only by rounding, so a run that ran out of memory can
# go on with smaller batches or more GPUs. Some of them also hold secrets.
_OPTIONS = (
    "attention_backend",
    "attention_config",
    "disable_sliding_window",
    "dtype",
    "generation_config",
    "hf_config_path",
    "hf_overrides",
    "kv_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "load_format",
    "logits_processors",
    "logprobs_mode",
    "max_model_len",
    "model_impl",
    "override_generation_config",
    "quantization",
    "quantization_config",
    "reasoning_parser",
    "skip_tokenizer_init",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_revision",
    "tool_call_parser",
)
_DEFAULTS: tuple[Any, ...] = (None, False, "auto", "DSA", "raw_logprobs", "", {})
_ALWAYS = ("max_tokens", "temperature", "top_p", "seed", "ignore_eos")
_MODEL_FILES = (
    "*config.json",
    "params.json",
    "tokenizer*",
    "*.jinja",
    "*.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
)
_WHOLE_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 256, 16 << 10


def describe(model: str, name: str, engine: str, options: dict[str, Any]) -> Settings:
    """`model` is a folder or Hugging Face id, and `name` what the user called it."""
    base, revision = lora.base_of(model, options.get("revision"))
    checkpoint = _digest(Path(base)) if Path(base).is_dir() else _commit(base, revision, options)
    settings = {
        "model": name,
        "checkpoint": checkpoint if base == model else f"{checkpoint}+{_digest(Path(model))}",
        "engine": engine,
        **{o: options[o] for o in _OPTIONS if options.get(o) not in _DEFAULTS},
    }
    if options.get("fp8_indexer") is False:
        settings["fp8_indexer"] = False
    return as_stored(settings)


def with_sampling(identity: Settings, sampling: Sampling, own: Container[str]) -> Settings:
    """For a line of our format, which sets the options in `own` itself.

    What is recorded only where it is set or used leaves older files' settings as they were.
    """
    unused = {"reasoning_parser", "tool_call_parser"}
    if sampling.logprobs is None and sampling.prompt_logprobs is None:
        unused.add("logprobs_mode")
    settings = {name: value for name, value in identity.items() if name not in unused}
    for name, value in vars(sampling).items():
        if name in _ALWAYS or value not in (getattr(Sampling, name), [], {}):
            settings[name] = value
    return as_stored(settings | ({"seed_from": "the line"} if "seed" in own else {}))


def as_stored(settings: Settings) -> Settings:
    # A function's repr holds its address, which differs between runs.
    return json.loads(json.dumps(settings, default=lambda v: getattr(v, "__qualname__", str(v))))


def differences(old: Settings, new: Settings) -> list[str]:
    """Name what differs. A model that was only moved or renamed is the same model."""
    found = []
    for name in old | new:
        if name == "model" or old.get(name) == new.get(name):
            continue
        if name == "checkpoint":
            was, now = (f"{side.get('model')} ({side.get(name)})" for side in (old, new))
            found.append(f"model was {was}, and is now {now}")
        elif name == "tools":
            found.append("the prompt had other tools")
        elif name == "request":
            found.append("the request had another body")
        else:
            was, now = (side.get(name, "the default") for side in (old, new))
            found.append(f"{name} was {was}, and is now {now}")
    return found


def _digest(folder: Path) -> str:
    """Reading a large model whole would take as long as loading it, so its files are sampled."""
    digest = hashlib.sha256()
    for path in sorted({p for name in _MODEL_FILES for p in folder.glob(name) if p.is_file()}):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        stride = _SAMPLE_BYTES if size <= _WHOLE_BYTES else size // _SAMPLES
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _commit(model: str, revision: str | None, options: dict[str, Any]) -> str:
    from transformers.utils import cached_file

    try:
        path = cached_file(model, "config.json", revision=revision, token=options.get("hf_token"))
    except (OSError, ValueError):  # vLLM has other sources, and says so if this is none of them
        return f"{model}@{revision}" if revision else model
    return Path(path).parent.name

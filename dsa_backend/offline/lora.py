"""A PEFT folder as a model: its base checkpoint, with the adapter merged into the weights."""

import json
from pathlib import Path
from typing import Any

from dsa_backend.offline.errors import InputError

_CONFIG = "adapter_config.json"


def is_adapter(model: str | Path) -> bool:
    return Path(model, _CONFIG).is_file()


def base_of(model: str, revision: str | None) -> tuple[str, str | None]:
    """Return the checkpoint under an adapter and its revision. Any other model is its own base."""
    if not is_adapter(model):
        return model, revision
    try:
        config = json.loads(Path(model, _CONFIG).read_bytes())
        kind, base = config["peft_type"], config["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {Path(model, _CONFIG)}: {error!r}") from error
    if kind != "LORA":
        raise InputError(f"{model} is a {kind} adapter, and only LoRA is supported")
    if not base or is_adapter(base) or (base.startswith(("/", ".")) and not Path(base).is_dir()):
        raise InputError(
            f"{model} adapts {base or None}, which is not a checkpoint; "
            f"set base_model_name_or_path in its {_CONFIG}"
        )
    return base, revision or config.get("revision")


def tokenizer_of(model: str) -> str:
    """Training may have added a chat template or tokens."""
    return model if Path(model, "tokenizer_config.json").is_file() else base_of(model, None)[0]


def merge(model: Any, folder: str) -> Any:
    try:
        from peft import PeftConfig, PeftModel
    except ImportError as error:
        raise InputError("a LoRA folder needs peft; install dsa-backend[lora]") from error
    if not any(Path(folder).glob("adapter_model.*")):  # PEFT would look for it on the Hub
        raise InputError(f"{folder} has no adapter_model.safetensors")
    try:
        adapted = PeftModel(model, PeftConfig.from_pretrained(folder))
        report = adapted.load_adapter(folder, "default", torch_device="cpu")
        # PEFT would carry on without these.
        if keys := report.missing_keys + report.unexpected_keys:
            raise ValueError(f"{len(keys)} weights are missing or unused, such as {min(keys)}")
        return adapted.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the adapter in {folder} does not fit its base: {error}") from error

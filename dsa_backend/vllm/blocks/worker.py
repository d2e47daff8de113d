"""What a worker does for such a model."""

import importlib
from typing import Any

from dsa_backend.vllm import support
from dsa_backend.vllm.internals import patches


def prepare(worker: Any, group: str) -> None:
    model, config = importlib.import_module(f"{__package__}.{group}"), worker.vllm_config
    # The dense layers and a dense draft model would ask for our latent attention.
    if config.attention_config.backend and config.attention_config.backend.name == support.NAME:
        config.attention_config.backend = None

    def adopt_layers(*_: Any, **__: Any) -> None:
        for layer in config.compilation_config.static_forward_context.values():  # drafts' too
            if isinstance(layer, model.LAYER):
                model.adopt(layer, worker.device)

    patches.follow(worker, "load_model", adopt_layers)

"""What a worker changes in vLLM, once it has its GPU and before it builds the model."""

import importlib
from typing import Any

from dsa_backend.vllm import adapters, refusals, support


def prepare(worker: Any) -> None:
    config = worker.vllm_config
    if not support.needs_backend(config):
        return
    from dsa_backend.vllm import kernels, recorder

    refusals.check_gpu(config, kernels.capability(config.device_config.device))
    if module := adapters.find(support.family_of(config)).module:
        importlib.import_module(f"{__package__}.{module}").prepare(worker)
    if support.is_recording(config):
        recorder.Recorder(worker)

"""The `DSA` attention backend for vLLM: `vllm serve MODEL --attention-backend DSA`."""

from dsa_backend import models
from dsa_backend.vllm import internals, refusals, support, worker
from dsa_backend.vllm.internals import patches

__all__ = ["register"]


def register() -> None:
    """Make `DSA` selectable, and converted models loadable.

    vLLM calls this in each of its processes, through an entry point. Nothing changes for an engine
    that has another backend and another model.
    """
    models.register()
    internals.register_models("dsa_backend.vllm.converted.models", support.CONVERTED_MODELS)
    patches.register_backend(refusals.check_config, worker.prepare)

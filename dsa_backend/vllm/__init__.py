"""The `DSA` attention backend for vLLM: `vllm serve MODEL --attention-backend DSA`."""

from dsa_backend.vllm import internals, support, worker

__all__ = ["register"]


def register() -> None:
    """Make `DSA` selectable. vLLM calls this in each of its processes, through an entry point.

    Nothing changes for an engine that selects another backend.
    """
    internals.register_backend(
        support.NAME,
        "dsa_backend.vllm.backend.AttentionBackend",
        support.check_config,
        worker.prepare,
    )

"""Offline batch generation, on vLLM or on the embedded runner. See docs/generate.md."""

from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.generator import DEFAULT_MODEL, Generator
from dsa_backend.offline.results import BatchResult, Completion

__all__ = ["DEFAULT_MODEL", "BatchResult", "Completion", "Generator", "InputError", "Sampling"]

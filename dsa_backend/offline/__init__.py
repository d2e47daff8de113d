"""Offline batch generation, on vLLM or on the embedded runner. See docs/generate.md."""

from dsa_backend.offline.engine import Sampling
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.generator import DEFAULT_MODEL, Generator
from dsa_backend.offline.results import Completion

__all__ = ["DEFAULT_MODEL", "Completion", "Generator", "InputError", "Sampling"]

"""What each model family is: a registry, and a description of every layer. It knows no engine."""

from dsa_backend.models.auto import register
from dsa_backend.models.description import Family, Indexer, Layer, Rotary, Trait
from dsa_backend.models.registry import all_families, describe, find_family

__all__ = [
    "Family",
    "Indexer",
    "Layer",
    "Rotary",
    "Trait",
    "all_families",
    "describe",
    "find_family",
    "register",
]

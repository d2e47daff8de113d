"""The embedded runner's options: some of vLLM's, under the same names, and `fp8_indexer`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from dsa_backend.offline.errors import InputError

_CHOICES = {
    "dtype": ("auto", "bfloat16", "float32"),
    "kv_cache_dtype": ("auto", "bfloat16", "fp8", "fp8_ds_mla"),
}
_COUNTS = (
    "block_size",
    "kv_cache_memory_bytes",
    "max_logprobs",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "tensor_parallel_size",
)
_MOST = {"block_size": 65536, "max_num_seqs": 65536}
_SWITCHES = ("fp8_indexer", "skip_tokenizer_init")


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    fp8_indexer: bool = True
    block_size: int | None = None
    max_logprobs: int = 20
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    revision: str | None = None
    served_model_name: str | None = None
    skip_tokenizer_init: bool = False
    tensor_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not getattr(Options, name) and (type(value) is not int or value < 1):
                raise InputError(f"{name} must be a positive integer, not {value!r}")
            if name in _MOST and (value or 0) > _MOST[name]:
                raise InputError(f"{name} must be at most {_MOST[name]}, not {value}")
        for name in _SWITCHES:
            if type(value := getattr(self, name)) is not bool:
                raise InputError(f"{name} must be True or False, not {value!r}")
        if self.tensor_parallel_size != 1:
            raise InputError("tensor_parallel_size above 1 needs vLLM and GPUs")
        if (self.dtype, self.kv_cache_dtype) == ("float32", "bfloat16"):
            raise InputError("kv_cache_dtype bfloat16 needs dtype bfloat16")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Options":
        _refuse(sorted(options.keys() - _NAMES), _NAMES)
        return cls(**options)


_NAMES = [field.name for field in fields(Options)]


def parse_options(arguments: Sequence[str]) -> dict[str, Any]:
    """Turn flags into checked keyword arguments."""
    parser = argparse.ArgumentParser(
        prog="dsa-backend generate",
        usage="%(prog)s --help",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    flags = [f"--{name.replace('_', '-')}" for name in _NAMES]
    for name, flag in zip(_NAMES, flags, strict=True):
        if name in _SWITCHES:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            short = ["-tp"] if name == "tensor_parallel_size" else []
            parser.add_argument(flag, *short, type=int if name in _COUNTS else str)
    given, unknown = parser.parse_known_args(arguments)
    _refuse(unknown, flags)
    Options.of(vars(given))
    return vars(given)


def _refuse(unknown: Sequence[str], known: Sequence[str]) -> None:
    if unknown:
        raise InputError(
            f"the embedded runner does not take {' '.join(unknown)}. "
            f"It takes {', '.join(known)}; vLLM's other options need vLLM and a GPU"
        )

"""The embedded runner's options: some of vLLM's, under the same names, and `fp8_indexer`."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from dsa_backend.offline.errors import InputError

_CHOICES = {
    "dtype": ("auto", "bfloat16", "float32"),
    "kv_cache_dtype": ("auto", "bfloat16", "fp8", "fp8_ds_mla"),
}
_MOST = {"block_size": 65536, "max_num_seqs": 65536}
_COUNT_TYPES = (int, int | None)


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
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if name in _CHOICES and value not in _CHOICES[name]:
                raise InputError(
                    f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r}"
                )
            if option.type is bool and type(value) is not bool:
                raise InputError(f"{name} must be True or False, not {value!r}")
            if option.type in _COUNT_TYPES and value is not option.default:
                if type(value) is not int or value < 1:
                    raise InputError(f"{name} must be a positive integer, not {value!r}")
                if value > _MOST.get(name, value):
                    raise InputError(f"{name} must be at most {_MOST[name]}, not {value}")
        if self.tensor_parallel_size != 1:
            raise InputError("tensor_parallel_size above 1 needs vLLM and GPUs")
        if (self.dtype, self.kv_cache_dtype) == ("float32", "bfloat16"):
            raise InputError("kv_cache_dtype bfloat16 needs dtype bfloat16")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Options":
        _refuse(sorted(options.keys() - cls.__annotations__), cls.__annotations__)
        return cls(**options)


def parse_options(arguments: Sequence[str]) -> dict[str, Any]:
    """Turn flags into checked keyword arguments."""
    parser = argparse.ArgumentParser("dsa-backend generate", "%(prog)s --help", allow_abbrev=False)
    flags = {f"--{option.name.replace('_', '-')}": option.type for option in fields(Options)}
    for flag, kind in flags.items():
        if kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            short = ["-tp"] if flag == "--tensor-parallel-size" else []
            parser.add_argument(flag, *short, type=int if kind in _COUNT_TYPES else str)
    parsed, unknown = parser.parse_known_args(arguments)
    _refuse(unknown, flags)
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    Options.of(given)
    return given


def _refuse(unknown: Sequence[str], known: Iterable[str]) -> None:
    if unknown:
        raise InputError(
            f"the embedded runner does not take {' '.join(unknown)}. "
            f"It takes {', '.join(known)}; vLLM's other options need vLLM and a GPU"
        )

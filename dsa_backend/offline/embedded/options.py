"""The embedded runner's options: some of vLLM's, under the same names, and `fp8_indexer`."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dsa_backend.offline.errors import InputError
from dsa_backend.offline.options import COUNT, SWITCH, Declared, at_most, one_of, option


@dataclass(frozen=True, kw_only=True)
class Options(Declared):
    dtype: str = option("auto", "of the weights", one_of("auto", "bfloat16", "float32"))
    kv_cache_dtype: str = option("auto", "of rows", one_of("auto", "bfloat16", "fp8", "fp8_ds_mla"))
    kv_cache_memory_bytes: int | None = option(None, "the most that the pages take", COUNT)
    fp8_indexer: bool = option(True, "select with FP8 keys and queries", SWITCH)
    block_size: int | None = option(None, "tokens in a page", COUNT, at_most(65536))
    max_logprobs: int = option(20, "the most that logprobs may be", COUNT)
    max_model_len: int | None = option(None, "prompt and new tokens together", COUNT)
    max_num_seqs: int = option(64, "requests that run at once", COUNT, at_most(65536))
    max_num_batched_tokens: int = option(2048, "tokens in a step", COUNT)
    revision: str | None = option(None, "of a Hugging Face id")
    served_model_name: str | None = option(None, "what a batch file calls the model")
    skip_tokenizer_init: bool = option(False, "token ids in and out", SWITCH)
    tensor_parallel_size: int = option(1, "only 1", COUNT)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensor_parallel_size != 1:
            raise InputError("tensor_parallel_size above 1 needs vLLM and GPUs")
        if (self.dtype, self.kv_cache_dtype) == ("float32", "bfloat16"):
            raise InputError("kv_cache_dtype bfloat16 needs dtype bfloat16")

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Options":
        _refuse(sorted(options.keys() - cls.__annotations__), cls.__annotations__)
        return cls(**options)


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser("dsa-backend generate", "%(prog)s --help", allow_abbrev=False)
    Options.add_flags(parser)
    parser.add_argument("-tp", dest="tensor_parallel_size", type=int, default=argparse.SUPPRESS)
    given, unknown = parser.parse_known_args(flags)
    _refuse(unknown, [f"--{name.replace('_', '-')}" for name in Options.__annotations__])
    Options(**vars(given))  # a run that has nothing left to do opens no engine
    return vars(given)


def _refuse(unknown: Sequence[str], known: Iterable[str]) -> None:
    if unknown:
        raise InputError(
            f"the embedded runner does not take {' '.join(unknown)}. "
            f"It takes {', '.join(known)}; vLLM's other options need vLLM and a GPU"
        )

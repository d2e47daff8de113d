"""`triton.jit` for kernels whose sizes must never cause a compilation."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """Keep the values of annotated integers, and the named pointers' alignment, out of the key."""

    def decorate(function: Callable[..., None]) -> Any:
        types = inspect.get_annotations(function)
        integers = [name for name, kind in types.items() if kind is tl.int32 or kind is tl.int64]
        return triton.jit(function, do_not_specialize=[*integers, *unaligned.split()])

    return decorate

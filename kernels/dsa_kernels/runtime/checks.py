"""Argument checks. They never read a value, and format nothing unless they fail."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsa_kernels.runtime import overlap

INT32 = (torch.int32,)
INTEGERS = (torch.int32, torch.int64)
FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)

_MOST_PADDED = 1 << 20
_WHOLE, _REALS = (int, torch.SymInt), (float, int, torch.SymFloat)


def tensor(
    name: str,
    value: Tensor | None,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """Raise unless `value` has this shape (None is any size) and device, and one of the dtypes."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if not _fits(value.shape, shape):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(value.shape)}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other arguments are on {device}")


def leading(
    name: str, value: Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype]
) -> torch.device:
    """Check the argument that decides the device, and return that device."""
    device: Any = getattr(value, "device", None)
    tensor(name, value, shape, dtypes, device)
    return device


def at_least(name: str, value: int, least: int) -> None:
    if not isinstance(value, _WHOLE):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def real(name: str, value: float) -> float:
    if not isinstance(value, _REALS):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    return float(value)


def columns(name: str, value: int, least: int, keys: int) -> None:
    """A result may have more columns than there are keys, but not gigabytes of padding."""
    at_least(name, value, least)
    if value > _MOST_PADDED and value > keys:
        raise ValueError(
            f"{name} must be at most {_MOST_PADDED} or the number of keys, {keys}, not {value}"
        )


def output(
    name: str,
    given: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    *,
    any_row_stride: bool = False,
) -> Tensor:
    """Return the caller's buffer once it is checked, or a new one."""
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    tensor(name, given, shape, (dtype,), device)
    if given.is_contiguous():
        return given
    if not any_row_stride:
        raise ValueError(f"{name} must be contiguous, but has strides {given.stride()}")
    if (shape[1] > 1 and given.stride(1) != 1) or given.stride(0) < shape[1]:
        raise ValueError(f"{name} needs contiguous, separate rows, not strides {given.stride()}")
    return given


def out_and_lse(
    q: Tensor, out: Tensor | None = None, lse: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`output` for attention, whose result has the shape of `q`."""
    shape, device = tuple(q.shape), q.device
    out = output("out", out, shape, q.dtype, device)
    return out, output("lse", lse, shape[:2], statistics_dtype(q), device)


def disjoint(outputs: dict[str, Tensor | None], **inputs: Tensor | None) -> None:
    """Raise if an output shares a byte with an input, another output or itself.

    A trace has no addresses, so call this inside the `torch.library` operator, which runs eagerly.
    """
    if torch.compiler.is_compiling():
        return
    written: list[tuple[str, Tensor, int, int]] = []
    for is_output, tensors in ((True, outputs), (False, inputs)):
        for name, value in tensors.items():
            if value is None:
                continue
            start, end = overlap.bounds(value)
            for other_name, other, other_start, other_end in written:
                if start < other_end and other_start < end and overlap.shares_bytes(value, other):
                    raise ValueError(f"{other_name} overlaps {name}; give it memory of its own")
            if is_output and not value.is_meta:
                if overlap.repeats_bytes(value):
                    raise ValueError(f"{name} overlaps itself, with strides {value.stride()}")
                written.append((name, value, start, end))


def page_table(table: Tensor | None, requests: Tensor | None, q: Tensor) -> None:
    tensor("block_table", table, (None, None), INT32, device := q.device)
    tensor("requests", requests, (q.shape[0],), INT32, device)


def totals(name: str, value: Tensor, dtypes: Sequence[torch.dtype], device: torch.device) -> int:
    """Check running totals like `cu_seqlens`, and return the number of sequences."""
    tensor(name, value, (None,), dtypes, device)
    if value.shape[0] == 0:
        raise ValueError(f"the length of {name} must be at least 1, not 0")
    return value.shape[0] - 1


def statistics_dtype(q: Tensor) -> torch.dtype:
    """The type of the scores and LSEs that go with these queries."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def needs_gradient(*inputs: Tensor | None) -> bool:
    for value in inputs:  # as in `_fits`, a generator would be slower
        if value is not None and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def no_gradient(operator: str, *inputs: Tensor | None) -> None:
    if needs_gradient(*inputs):
        raise ValueError(f"{operator} has no gradient; call it under torch.no_grad()")


def _fits(actual: torch.Size, wanted: Sequence[int | None]) -> bool:
    if len(actual) != len(wanted):
        return False
    for axis, size in enumerate(wanted):  # noqa: SIM110 (a generator costs twice as much)
        if size is not None and actual[axis] != size:
            return False
    return True

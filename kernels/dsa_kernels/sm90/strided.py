"""Parameters for tensors with dense rows. The host calls `of`, and the kernels `at`."""

from typing import Any, NamedTuple

from torch import Tensor

from dsa_kernels.jit.parameters import Long, Pointer
from dsa_kernels.runtime.layout import chunked, from_row, strides


class ByRow(NamedTuple):
    address: Pointer
    stride: Long

    @classmethod
    def of(cls, tensor: Tensor) -> "ByRow":
        return cls(tensor, *strides(tensor, 1))

    def at(self, row: Any) -> Any:
        return self.address + row * self.stride


class ByHead(NamedTuple):
    """Of [tokens, heads, channels]. The host copies a tensor whose rows are not aligned."""

    address: Pointer
    token_stride: Long
    head_stride: Long

    @classmethod
    def of(cls, tensor: Tensor | None) -> "ByHead":
        if tensor is None:
            return cls(None, 0, 0)
        aligned = chunked(tensor)
        return cls(aligned, *strides(aligned, 2))

    def at(self, token: Any, head: Any) -> Any:
        return self.address + token * self.token_stride + head * self.head_stride


def from_token(parameter: Any, first: int) -> Any:
    """One of these, a tensor or None, without its first tokens."""
    if first and isinstance(parameter, ByRow | ByHead):
        return parameter._replace(address=from_row(parameter.address, first))
    return from_row(parameter, first)

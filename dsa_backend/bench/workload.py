"""What a benchmark case becomes once its inputs exist, and the limits that give its floor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PAGE = 64
TOP_K = 2048

# Measured on an H200, per microsecond.
MEMORY_BYTES = 4.2e6
BF16_FLOPS = 800e6
FP8_FLOPS = 1480e6
EMPTY_GRAPH_US = 4.0

# Returns the result, its rows in chunks, or a tuple of several results.
Call = Callable[[], Tensor | list[Tensor] | tuple[Tensor | None, ...]]


class WrongResultError(Exception):
    """A result failed its check."""


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[], Call]  # imports the library and does whatever is not timed
    capturable: bool = True  # in a CUDA graph
    check: Callable[[Any], None] | None = None  # for a dense peer, whose result differs


@dataclass(frozen=True)
class Workload:
    ours: Call
    peers: list[Peer]
    check: Callable[[Any], None]  # takes the whole result of any of the calls
    floor_us: float
    capturable: bool = True  # `ours`, in a CUDA graph


class Random:
    """Seeded inputs, made on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator)

    def block_table(self, requests: int, longest: int) -> Tensor:
        """Every request owns enough pages for the longest, scattered through the pool."""
        pages = requests * -(-longest // PAGE)
        order = torch.randperm(pages, device=self.device, generator=self._generator)
        return order.int().view(requests, -1)


def slots_of(table: Tensor, requests: Tensor, positions: Tensor) -> Tensor:
    """Lists of positions as rows of the whole pool, which is how the peers take them."""
    pages = table[requests[:, None], positions.clamp(min=0) // PAGE]
    return (pages * PAGE + positions % PAGE).where(positions >= 0, -1)


def sample_rows(count: int) -> list[int]:
    """The rows that a check recomputes: the first, the last and up to six between."""
    return sorted({step * (count - 1) // 7 for step in range(8)})


def probed_key(lists: Tensor, queries: int) -> int:
    """The key whose gradient a check recomputes: one that about this many queries list."""
    counts = torch.bincount(lists.flatten())
    return int((counts - queries).abs().masked_fill(counts == 0, 1 << 30).argmin())


def attention_options(q: Tensor, implementation: str | None, width: int = 0) -> dict[str, Any]:
    """What every attention operator takes. A row of `out` that it skips fails the check."""
    out = q.new_full((*q.shape[:2], width or q.shape[2]), torch.nan)
    lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    return {"out": out, "lse": lse, "implementation": implementation}


def check_output(out: Tensor, exact: Callable[[int], Tensor]) -> None:
    """All of `out` must be finite, and sampled queries' heads within BF16 rounding of FP64's."""
    check_finite("the output", out)
    for query in sample_rows(len(out)):
        check_near(f"query {query}", out[query], exact(query), 2**-7, dim=1)


def check_finite(name: str, result: Tensor) -> None:
    if not result.isfinite().all():
        raise WrongResultError(f"{name} is not finite")


def check_near(
    name: str, actual: Tensor, exact: Tensor, tolerance: float, dim: int | tuple[int, ...] | None
) -> None:
    """Bound the largest relative error, by norms over `dim`."""
    distances = (actual - exact).norm(dim=dim)
    errors = torch.where(distances == 0, 0, distances / exact.norm(dim=dim))
    if not (error := float(errors.max())) <= tolerance:  # NaN fails too
        raise WrongResultError(f"{name} has a relative error of {error:.3g}")

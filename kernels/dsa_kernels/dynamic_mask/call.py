"""What the operators hand to an implementation of dynamic mask attention, once it is checked."""

from dataclasses import dataclass

from torch import Tensor

from dsa_kernels.runtime import checks


@dataclass(frozen=True, slots=True)
class MaskCall:
    """Packed sequences have `bounds` and a bias per key. A dense batch has a bias per pair."""

    q: Tensor  # [T, heads, width]
    k: Tensor  # [N, key heads, width]
    v: Tensor
    bias: Tensor  # contiguous [key heads, N], or [key heads, N, queries per sequence]; -inf masks
    bounds: Tensor | None  # int64 [B + 1], rising from 0; tokens past the last are padding
    seed: Tensor | None  # int64 [2], with dropout
    keep: int
    causal: bool
    scale: float
    softcap: float  # 0 for none
    dropout: float

    @property
    def dense_shape(self) -> tuple[int, int, int]:
        """Sequences, and the queries and keys of each."""
        sequences = self.q.shape[0] // self.bias.shape[2]
        return sequences, self.bias.shape[2], self.k.shape[0] // sequences


@dataclass(frozen=True, slots=True)
class PagedCall:
    q: Tensor  # [T, heads, width]
    k: Tensor  # [P, page, key heads, width]
    v: Tensor
    importance: Tensor  # [P, page, key heads]
    block_table: Tensor  # int32 [R, max_pages]
    requests: Tensor  # int32 [T]
    ends: Tensor  # int32 [T]
    scale: float
    softcap: float

    @property
    def capacity(self) -> int:
        """The most positions that a request can have."""
        return self.block_table.shape[1] * self.k.shape[1]


def check_heads(q: Tensor, k: Tensor) -> None:
    checks.at_least("every head count and width", min(*q.shape[-2:], k.shape[-2]), 1)
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's {q.shape[-2]} heads are no multiple of k's {k.shape[-2]}")


def scale_and_softcap(q: Tensor, scale: float | None, softcap: float) -> tuple[float, float]:
    if not 0 <= softcap < float("inf"):
        raise ValueError(f"softcap must be positive and finite, or 0 for none, not {softcap}")
    return q.shape[-1] ** -0.5 if scale is None else float(scale), float(softcap)

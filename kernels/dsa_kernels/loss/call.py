"""What `ops.py` hands to the steps of the indexer's loss, once the arguments are checked."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_kernels.runtime import fixed_point
from dsa_kernels.verdict import Unsupported, Verdict

PROBABILITY_FLOOR = 1e-10


@dataclass(frozen=True, slots=True)
class Support:
    """The keys that each query's distributions cover: a list (sparse) or a range (dense).

    A matrix of scores has a column for each slot of the list, or else for each key.
    """

    keys: int
    indices: Tensor | None  # int32 [T, K]
    starts: Tensor | None  # int32 [T]
    ends: Tensor | None  # int32 [T]

    @property
    def columns(self) -> int:
        return self.keys if self.indices is None else self.indices.shape[1]

    @property
    def is_empty(self) -> bool:
        return self.keys == 0 or self.columns == 0

    def __getitem__(self, rows: slice) -> "Support":
        parts = (self.indices, self.starts, self.ends)
        return Support(self.keys, *(None if part is None else part[rows] for part in parts))

    def named(self, rows: slice, columns: slice = slice(None)) -> Tensor:
        """These queries' key in each column; -1 outside a range."""
        if self.indices is not None:
            return self.indices[rows, columns]
        assert self.starts is not None and self.ends is not None
        keys = torch.arange(*columns.indices(self.keys), device=self.ends.device)
        return keys.where((keys >= self.starts[rows, None]) & (keys < self.ends[rows, None]), -1)


@dataclass(frozen=True, slots=True)
class Student:
    """The indexer's inputs."""

    q: Tensor  # [T, heads, 128]
    keys: Tensor  # [N, 128]
    weights: Tensor  # [T, heads]

    def __getitem__(self, rows: slice) -> "Student":
        return Student(self.q[rows], self.keys, self.weights[rows])

    def can_implement(self, most_heads: int, most_keys: int) -> Verdict:
        """Whether BF16 kernels with these limits can take the inputs."""
        if self.q.dtype != torch.bfloat16 or self.weights.dtype == torch.float64:
            return Unsupported(
                f"the index queries are {self.q.dtype} and the weights {self.weights.dtype}"
            )
        if self.q.shape[1] > most_heads:
            return Unsupported(f"{self.q.shape[1]} index heads; at most {most_heads} fit")
        if len(self.keys) > most_keys:
            return Unsupported(f"{len(self.keys)} keys, above {most_keys}")
        return True

    def keys_grad_scales(self, support: Support, score_grad: Tensor) -> Tensor:
        """Each key's scale in fixed point."""
        lists = fixed_point.Lists(support.named, len(self.q), support.columns, support.keys)
        slope = (self.q.abs().amax(2).float() * self.weights.abs()).sum(1)
        return lists.scales(score_grad.abs().sum(1) * slope)


@dataclass(frozen=True, slots=True)
class Teacher:
    """Attention's inputs: latent, or grouped-query."""

    q: Tensor  # [T, heads, 512] or [T, heads, D]
    q_rope: Tensor | None  # [T, heads, 64]
    kv: Tensor  # [N, width] or [N, G, D]
    scale: float

    @property
    def is_grouped(self) -> bool:
        return self.kv.ndim == 3

    def kv_heads(self) -> list[tuple[slice, "Teacher"]]:
        """Each KV head as rows [N, D], with the query heads that share it."""
        if not self.is_grouped:
            return [(slice(None), self)]
        size = self.q.shape[1] // self.kv.shape[1]
        groups = [slice(first, first + size) for first in range(0, self.q.shape[1], size)]
        return [
            (heads, Teacher(self.q[:, heads], None, keys, self.scale))
            for heads, keys in zip(groups, self.kv.unbind(1), strict=True)
        ]

    def __getitem__(self, rows: slice) -> "Teacher":
        rope = None if self.q_rope is None else self.q_rope[rows]
        return Teacher(self.q[rows], rope, self.kv, self.scale)

"""What `ops.py` hands to the steps of the indexer's loss, once the arguments are checked."""

from dataclasses import dataclass

from torch import Tensor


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

    def __getitem__(self, rows: slice) -> "Support":
        parts = (self.indices, self.starts, self.ends)
        return Support(self.keys, *(None if part is None else part[rows] for part in parts))


@dataclass(frozen=True, slots=True)
class Student:
    """The indexer's inputs."""

    q: Tensor  # [T, heads, 128]
    keys: Tensor  # [N, 128]
    weights: Tensor  # [T, heads]

    def __getitem__(self, rows: slice) -> "Student":
        return Student(self.q[rows], self.keys, self.weights[rows])

    def bound_on_keys_grad(self, score_grad: Tensor) -> Tensor:
        """No sum of terms of the keys' gradient exceeds this. Rows of zeros hide their queries."""
        upstream = score_grad.abs().sum(1)
        slope = (self.q.abs().amax(2).float() * self.weights.abs()).sum(1)
        return (upstream * slope).where(upstream != 0, 0).sum()


@dataclass(frozen=True, slots=True)
class Teacher:
    """Attention's inputs."""

    q_latent: Tensor  # [T, heads, 512]
    q_rope: Tensor | None  # [T, heads, 64]
    kv: Tensor  # [N, width]
    scale: float

    def __getitem__(self, rows: slice) -> "Teacher":
        rope = None if self.q_rope is None else self.q_rope[rows]
        return Teacher(self.q_latent[rows], rope, self.kv, self.scale)

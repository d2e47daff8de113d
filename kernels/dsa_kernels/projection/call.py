"""The arguments and results of the operators that rotate and that fill caches."""

from typing import NamedTuple

from torch import Tensor

from dsa_kernels.formats import INDEX_DIM

NORM_EPSILON = 1e-6


class Rotation(NamedTuple):
    positions: Tensor  # [T], each token's row of `angles`
    angles: Tensor  # [positions, R]: R / 2 cosines, then their sines
    interleaved: bool
    start: int  # the first channel that turns
    backwards: bool


class IndexInputs(NamedTuple):
    """A converted model's indexer of H heads, for T tokens."""

    projected: Tensor  # [T, (H + 1) * 128 + H]: the queries, the key, then the head weights
    norm_weight: Tensor  # [128], of the key's LayerNorm
    norm_bias: Tensor
    angles: Tensor  # [positions, head width]: the model's own cosines, then its sines
    positions: Tensor  # [T], each token's row of `angles`
    pages: Tensor  # uint8 [P, page, 132], in the planar FP8 format
    slots: Tensor  # [T]

    @property
    def heads(self) -> int:
        return (self.projected.shape[1] - INDEX_DIM) // (INDEX_DIM + 1)


class KeyValues(NamedTuple):
    """The attention's new keys and values."""

    k: Tensor  # [T, G, D]
    v: Tensor
    k_pages: Tensor  # [P, page, G, D], of the keys' type or E4M3
    v_pages: Tensor
    slots: Tensor  # [T]
    k_scale: Tensor | None = None  # for E4M3 pages: FP32, one value or G, to divide by
    v_scale: Tensor | None = None


class IndexQueries(NamedTuple):
    """What `paged_indexer_topk` takes."""

    q: Tensor  # E4M3 [T, H, 128]
    weights: Tensor  # FP32 [T, H], with every scale folded in


class LatentQueries(NamedTuple):
    """What `project_latent` returns."""

    q: tuple[Tensor, Tensor]  # absorbed [T, H, 512] and rotated [T, H, 64]
    indexer: IndexQueries | None


class Destination(NamedTuple):
    pages: Tensor
    slots: Tensor  # [T]

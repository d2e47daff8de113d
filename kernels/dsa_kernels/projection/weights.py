"""The weights of a latent attention layer, as DeepSeek-V3.2 and GLM-5 have it."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.formats import GROUP_SIZE, INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.runtime import checks
from dsa_kernels.runtime.layout import ceil_div


class Linear(NamedTuple):
    """With E4M3 weights, the input is quantised too: by token, in groups of 128 channels."""

    weight: Tensor  # [outputs, inputs], of the activations' type or E4M3
    scales: Tensor | None = None  # for E4M3: an FP32 factor for each 128 x 128 block


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None  # only LayerNorm has one


class IndexerWeights(NamedTuple):
    key: Linear  # [128 + heads, hidden]: the key, then the head weights
    key_norm: Norm  # LayerNorm
    query: Linear  # [heads * 128, rank]
    interleaved: bool = False  # whether RoPE pairs adjacent channels, or the halves of 64

    @property
    def heads(self) -> int:
        return len(self.query.weight) // INDEX_DIM


class LatentWeights(NamedTuple):
    """One rank's share, for H heads whose keys are P + 64 wide and whose values V."""

    down: Linear  # [rank + 512 + 64, hidden]: the queries' latent, the cached one, the RoPE key
    q_norm: Norm  # RMSNorm, [rank]
    kv_norm: Norm  # RMSNorm, [512]
    query: Linear  # [H * (P + 64), rank]
    key: Tensor  # [H, P, 512], which the queries absorb
    value: Tensor  # [H, V, 512]
    output: Linear  # [hidden, H * V]
    angles: Tensor  # [positions, 64]: 32 cosines, then 32 sines
    indexer: IndexerWeights | None = None

    @property
    def rank(self) -> int:
        return len(self.q_norm.weight)

    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Raise unless the shapes agree with each other, and the types with the activations'."""
        checks.tensor("weights.key", self.key, (None, None, LATENT_DIM), (dtype,), device)
        heads, key_width, _ = self.key.shape
        checks.tensor("weights.value", self.value, (heads, None, LATENT_DIM), (dtype,), device)
        checks.tensor("weights.angles", self.angles, (None, ROPE_DIM), checks.FLOATS, device)
        checks.at_least("the number of heads", heads, 1)
        checks.at_least("the number of positions in weights.angles", len(self.angles), 1)
        _check_norm("q_norm", self.q_norm, None, False, device)
        _check_norm("kv_norm", self.kv_norm, LATENT_DIM, False, device)
        _check_linear("down", self.down, (self.rank + LATENT_DIM + ROPE_DIM, None), dtype, device)
        hidden = self.down.weight.shape[1]
        _check_linear(
            "query", self.query, (heads * (key_width + ROPE_DIM), self.rank), dtype, device
        )
        _check_linear("output", self.output, (hidden, heads * self.value.shape[1]), dtype, device)
        if (indexer := self.indexer) is not None:
            _check_norm("indexer.key_norm", indexer.key_norm, INDEX_DIM, True, device)
            rows = max(indexer.heads, 1) * INDEX_DIM
            _check_linear("indexer.query", indexer.query, (rows, self.rank), dtype, device)
            rows = INDEX_DIM + indexer.heads
            _check_linear("indexer.key", indexer.key, (rows, hidden), dtype, device)


def _check_norm(
    name: str, norm: Norm, width: int | None, biased: bool, device: torch.device
) -> None:
    checks.tensor(f"weights.{name}.weight", norm.weight, (width,), checks.FLOATS, device)
    checks.real(f"weights.{name}.epsilon", norm.epsilon)
    if (norm.bias is not None) != biased:
        raise ValueError(f"weights.{name} {'needs a' if biased else 'takes no'} bias")
    if norm.bias is not None:
        checks.tensor(f"weights.{name}.bias", norm.bias, (width,), (norm.weight.dtype,), device)


def _check_linear(
    name: str,
    linear: Linear,
    shape: tuple[int, int | None],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    dtype = dtype if linear.scales is None else torch.float8_e4m3fn
    checks.tensor(f"weights.{name}.weight", linear.weight, shape, (dtype,), device)
    if linear.scales is not None:
        blocks = [ceil_div(size, GROUP_SIZE) for size in linear.weight.shape]
        checks.tensor(f"weights.{name}.scales", linear.scales, blocks, (torch.float32,), device)
        if (inputs := linear.weight.shape[1]) % GROUP_SIZE:
            raise ValueError(f"weights.{name} has {inputs} inputs; E4M3 needs a multiple of 128")

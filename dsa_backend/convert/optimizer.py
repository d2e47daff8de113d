"""Muon for the indexers' projections and Adam for their norms, on FP32 copies of the weights.

Muon replaces a matrix's update by the nearest orthogonal one. The input of an indexer lies mostly
along one direction, which therefore takes up most of a gradient, and under Adam of the update too.

An orthogonal update of size s moves the output for an input x by at most s * |x|. Steps and initial
weights are therefore divided by each layer's typical |x|, and one learning rate then serves all
widths and all scales of the norm before it.

All indexers are stacked, so a step takes the same few launches whatever the number of layers.
"""

from typing import Any

import torch
from torch import Tensor

from dsa_backend.convert import ranks
from dsa_backend.convert.options import Options
from dsa_backend.models.converted.indexer import LightningIndexer

_INITIAL_DEVIATION = 0.22  # of a projection's outputs
_MOMENTUM = 0.9
_NORM_RATE = 0.02  # Adam's, as a share of the learning rate
_WARM_UP = 0.02  # of the steps
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Optimizer:
    def __init__(
        self, indexers: list[LightningIndexer], input_norms: Tensor, options: Options
    ) -> None:
        self._learning_rate, self._input_norms = options.learning_rate, input_norms[:, None, None]
        self._blocks = indexers[0].output_widths
        self._projections: list[Tensor] = [x.proj.weight for x in indexers]
        self._norms: list[Tensor] = [p for x in indexers for p in (x.k_norm.weight, x.k_norm.bias)]

        generator = torch.Generator().manual_seed(hash(options.seed))
        noise = torch.randn(len(indexers), *self._projections[0].shape, generator=generator)
        self._matrices = noise.to(input_norms.device) * (_INITIAL_DEVIATION / self._input_norms)
        self._momentum = torch.zeros_like(self._matrices)
        self._vectors = torch.stack(self._norms).detach().float()
        self._adam = torch.optim.Adam([self._vectors], betas=(_MOMENTUM, 0.95))
        self._update_model()

    @torch.no_grad()
    def step(self, number: int, steps: int) -> None:
        """Use and clear the gradients. The rate warms up, and falls to zero in the second half."""
        share = min((number + 1) / (_WARM_UP * steps), 1, 2 * (1 - number / steps))
        rate = share * self._learning_rate

        # In place of clipping: no sequence outweighs the others in the momentum.
        grads = _normalised(_take_gradients(self._projections))
        self._momentum.lerp_(grads, 1 - _MOMENTUM)
        nesterov = grads.lerp_(self._momentum, _MOMENTUM).to(self._projections[0].dtype)
        update = torch.cat([_orthogonalised(x) for x in nesterov.split(self._blocks, 1)], 1)
        self._matrices -= update * (rate / self._input_norms)

        self._vectors.grad = _take_gradients(self._norms)
        self._adam.param_groups[0]["lr"] = rate * _NORM_RATE
        self._adam.step()
        self._update_model()

    def state_dict(self) -> dict[str, Any]:
        tensors = [self._matrices, self._momentum, self._vectors]
        return {"tensors": tensors, "adam": self._adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            own.copy_(saved)
        self._adam.load_state_dict(state["adam"])
        self._update_model()

    @torch.no_grad()
    def _update_model(self) -> None:
        # An FP32 model gets the values that will be stored, too.
        masters = [*self._matrices.bfloat16(), *self._vectors.bfloat16()]
        for parameter, master in zip([*self._projections, *self._norms], masters, strict=True):
            parameter.copy_(master)


def _take_gradients(parameters: list[Any]) -> Tensor:
    grads = torch.stack([parameter.grad for parameter in parameters]).float()
    for parameter in parameters:
        parameter.grad = None
    return ranks.mean(grads)


def _normalised(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-20)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Muon's five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrices = _normalised(matrices)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices

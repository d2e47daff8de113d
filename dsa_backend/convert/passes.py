"""Ways to run a converted model densely on one sequence, without waiting for the device."""

from typing import Any

import torch
from torch import Tensor, nn

import dsa_kernels
from dsa_backend.models.converted.attention import Pass, SparseAttention
from dsa_backend.models.layout import Layout
from dsa_backend.models.projections import Angles
from dsa_backend.models.selection import IndexInputs


@torch.no_grad()
def run(decoder: Any, tokens: Tensor, how: Pass) -> Tensor:
    """Return the last hidden states, [length, width]."""
    return decoder(tokens[None], use_cache=False, dsa_pass=how)[0][0]


class DensePass:
    """The original model."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def attend(self, module: SparseAttention, hidden: Tensor, angles: Angles, cache: Any) -> Tensor:
        q, k, v = module.project(hidden, angles)
        self.observe(module, hidden, angles, q, k)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        out = nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=module.scaling, enable_gqa=True
        )
        return out[0].transpose(0, 1)

    def observe(
        self, module: SparseAttention, hidden: Tensor, angles: Angles, q: Tensor, k: Tensor
    ) -> None:
        pass


class CalibrationPass(DensePass):
    """Measures the mean length of each indexer's input vectors."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.norms: list[Tensor] = []

    def observe(
        self, module: SparseAttention, hidden: Tensor, angles: Angles, q: Tensor, k: Tensor
    ) -> None:
        if module.indexer is not None:
            self.norms.append(hidden.float().norm(dim=1).mean())


class DistillationPass(DensePass):
    """Adds to each indexer's gradients those of its KL divergence from dense attention.

    No layer's loss depends on another's, so each runs its backward pass at once and keeps nothing.
    A shared indexer learns from all the layers that use it.
    """

    def __init__(self, layout: Layout, rows: Tensor) -> None:
        super().__init__(layout)
        self.losses: list[Tensor] = []  # by layer, the mean over `rows`
        self._rows = rows
        self._starts, self._ends = layout.tokens.starts[rows], layout.tokens.ends[rows]
        self._inputs: IndexInputs

    @torch.enable_grad()
    def observe(
        self, module: SparseAttention, hidden: Tensor, angles: Angles, q: Tensor, k: Tensor
    ) -> None:
        if module.indexer is not None:
            self._inputs = module.indexer(hidden, angles, self._rows)
        teacher = (q.index_select(0, self._rows), k, module.scaling)
        loss = dsa_kernels.indexer_loss(
            *self._inputs, *teacher, starts=self._starts, ends=self._ends
        ).mean()
        loss.backward(retain_graph=module.is_shared_next)
        self.losses.append(loss.detach())

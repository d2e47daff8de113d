"""Tile the GEMM by shape and launch it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.jit import driver
from dsa_kernels.jit.compile_cache import Variant
from dsa_kernels.projection.sm90.parameters import (
    MOST_SPLITS,
    STAGE_BYTES,
    TILE,
    Activations,
    Gemm,
    Matrix,
)
from dsa_kernels.projection.weights import Linear
from dsa_kernels.runtime import workspace
from dsa_kernels.runtime.layout import ceil_div
from dsa_kernels.sm90 import policies

SMALL_BYTES = 40 << 20  # of weights, above which the time to start no longer matters


class Tiling(NamedTuple):
    tokens: int
    warpgroups: int
    depth: int

    @property
    def variant(self) -> Variant:
        return _variant(self)


# By tokens: with shallow rings, of which two blocks fit a multiprocessor, and with deep ones.
TILINGS = {
    8: (Tiling(8, 4, 3), Tiling(8, 4, 4)),
    16: (Tiling(16, 2, 5), Tiling(16, 4, 4)),
    32: (Tiling(32, 2, 4), Tiling(32, 4, 4)),
    64: (Tiling(64, 2, 3), Tiling(64, 4, 3)),
}


def variants() -> list[Variant]:
    return [tiling.variant for pair in TILINGS.values() for tiling in pair]


def multiply(layers: Sequence[Linear], x: Activations, *, shallow: bool = False) -> Tensor:
    """BF16 [tokens, the layers' outputs side by side]."""
    device, rows = x.values.device, [len(layer.weight) for layer in layers]
    blocks = sum(ceil_div(count, TILE) for count in rows) * ceil_div(x.tokens, TILE)
    is_deep = not shallow and blocks <= driver.multiprocessors(device)
    out = workspace.allocate((x.tokens, sum(rows)), torch.bfloat16, device)
    matrices = _matrices(layers, x, max(map(_stages, layers)))
    is_small = sum(layer.weight.nbytes for layer in layers) <= SMALL_BYTES
    _launch(_tilings(x.tokens)[is_deep], matrices, x, out, is_paced=is_small)
    return out


def multiply_split(layers: Sequence[Linear], x: Activations) -> tuple[Tensor, list[int]]:
    """As `multiply` for few outputs: FP32 partial sums, and how many of them each layer has."""
    device, tiling = x.values.device, _tilings(x.tokens)[x.tokens > 32]
    shapes = tuple((ceil_div(len(n.weight), TILE), _stages(n)) for n in layers)
    places = driver.multiprocessors(device) // ceil_div(x.tokens, TILE)
    matrices = _matrices(layers, x, _split_stages(shapes, places))
    splits = [matrix.splits for matrix in matrices]
    shape = max(splits), x.tokens, sum(matrix.rows for matrix in matrices)
    out = workspace.allocate(shape, torch.float32, device)
    _launch(tiling, matrices, x, out, is_paced=False)
    return out, splits


def _tilings(tokens: int) -> tuple[Tiling, Tiling]:
    return next(pair for most, pair in TILINGS.items() if min(tokens, TILE) <= most)


def _stages(layer: Linear) -> int:
    return layer.weight.shape[1] * layer.weight.element_size() // STAGE_BYTES


@functools.cache
def _split_stages(shapes: tuple[tuple[int, int], ...], places: int) -> int:
    """The shortest split with which tiles of these lengths take one wave, if any does."""
    longest = max(stages for _, stages in shapes)
    for span in range(1, longest):
        splits = [(tiles, min(ceil_div(stages, span), MOST_SPLITS)) for tiles, stages in shapes]
        if sum(tiles * count for tiles, count in splits) <= places:
            return span
    return longest


def _matrices(layers: Sequence[Linear], x: Activations, span: int) -> list[Matrix]:
    matrices, column = [], 0
    for layer in layers:
        stages, rows = _stages(layer), len(layer.weight)
        own = ceil_div(stages, min(ceil_div(stages, span), MOST_SPLITS))
        values, scales = (x.values, None) if layer.scales is None else (x.codes, x.scales)
        splits = ceil_div(stages, own)
        matrices.append(Matrix(*layer, values, scales, rows, stages, splits, own, column))
        column += rows
    return matrices


def _launch(
    tiling: Tiling, matrices: list[Matrix], x: Activations, out: Tensor, is_paced: bool
) -> None:
    blocks = [ceil_div(m.rows, TILE) * m.splits for m in matrices]
    grid = sum(blocks), ceil_div(x.tokens, tiling.tokens), 1
    policy = policies.READ_ONCE if grid[1] == 1 else policies.READ_AGAIN
    gemm = Gemm(
        first=matrices[0],
        second=matrices[-1],
        first_blocks=blocks[0],
        tokens=x.tokens,
        out=out,
        columns=out.shape[-1],
        is_partial=out.dtype == torch.float32,
        policy=policy,
        is_paced=is_paced,
    )
    driver.run(tiling.variant, out.device, grid, gemm)


@functools.cache
def _variant(tiling: Tiling) -> Variant:
    return Variant.of("projection.sm90.gemm", **tiling._asdict())

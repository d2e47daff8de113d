"""The steps of the indexer's loss in plain PyTorch: the specification.

Each step walks tiles of queries and columns, so it needs little memory beyond its result. They
compute in FP32, or in FP64 for FP64 inputs. On the CPU, where looking at a value is free, tiles
that the mask hides are skipped.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.loss.call import PROBABILITY_FLOOR, Student, Support, Teacher
from dsa_kernels.runtime import checks

CHUNK_GROWTH = 1  # steps that hold fewer matrices of scores at a time can take longer chunks

# A tile's most columns and bytes. A GPU's are large enough to hide the launches.
_CPU_TILE = (512, 16 << 20)
_GPU_TILE = (4096, 256 << 20)


class _Tile(NamedTuple):
    rows: slice
    columns: slice
    positions: Tensor | None  # [rows, columns]: the rows of the keys that a list names
    q: Tensor  # [rows, heads, width]
    keys: Tensor  # [rows, columns, width] for lists, [columns, width] for ranges
    hidden: Tensor  # bool [rows, 1, columns]

    def products(self, masked: float) -> Tensor:
        return (self.q @ self.keys.mT).masked_fill_(self.hidden, masked)


def attention_lse(teacher: Teacher, support: Support) -> Tensor:
    """Each head's log-sum-exp over the support: [T, heads]."""
    lse = _filled(teacher.q, teacher.q.shape[1], -math.inf)
    for heads, tile in _teacher_tiles(teacher, support):
        part = lse[tile.rows, heads]
        part.copy_(part.logaddexp(tile.products(-math.inf).logsumexp(2)))
    return lse


def attention_scores(teacher: Teacher, support: Support, lse: Tensor) -> Tensor:
    """The attention probabilities, summed over heads: [T, columns], 0 outside the support."""
    scores = _filled(teacher.q, support.columns, 0)
    for heads, tile in _teacher_tiles(teacher, support):
        summed = (tile.q @ tile.keys.mT).sub_(lse[tile.rows, heads, None]).exp_().sum(1)
        scores[tile.rows, tile.columns] += summed.masked_fill_(tile.hidden[:, 0], 0)
    return scores


def indexer_scores(student: Student, support: Support) -> Tensor:
    """The indexer's scores: [T, columns], -inf outside the support."""
    scores = _filled(student.q, support.columns, -math.inf)
    for tile in _tiles([student.q], student.keys, support):
        weights = student.weights[tile.rows, None].to(scores.dtype)
        summed = weights @ (tile.q @ tile.keys.mT).relu_()
        scores[tile.rows, tile.columns] = summed.masked_fill_(tile.hidden, -math.inf)[:, 0]
    return scores


def kl_divergence(
    support: Support,
    attention: Tensor,
    predicted: Tensor,
    *,
    is_softmax: bool,
    loss: Tensor | None,
    differentiate: bool,
) -> Tensor | None:
    """Fill `loss`, and return the gradient of the indexer's scores, where they are asked for.

    `predicted` holds those scores, or their softmax. `attention` and scores may be overwritten.
    """
    target = normalise(attention)
    if is_softmax:
        log_predicted = predicted.clamp(min=torch.finfo(predicted.dtype).tiny).log_()
    else:  # an empty row stays -inf
        log_predicted = predicted.log_softmax(1).masked_fill_(predicted == -math.inf, -math.inf)
    if loss is not None:
        terms = target.clamp(min=PROBABILITY_FLOOR).log_().sub_(log_predicted).mul_(target)
        loss.copy_(terms.masked_fill_(target == 0, 0).sum(1))
    if not differentiate:
        return None
    return log_predicted.exp_().mul_(target.sum(1, keepdim=True)).sub_(target)


def normalise(attention: Tensor) -> Tensor:
    return attention.div_(attention.sum(1, keepdim=True).clamp_(min=PROBABILITY_FLOOR))


def indexer_backward(
    student: Student, support: Support, score_grad: Tensor, q_grad: Tensor, keys_grad: Tensor
) -> Tensor:
    """Fill `q_grad`, add to the unrounded `keys_grad`, and return the weights' gradient."""
    q_sums = keys_grad.new_zeros(student.q.shape)
    weights_grad = keys_grad.new_zeros(student.weights.shape)
    for tile in _tiles([student.q], student.keys, support):
        upstream = score_grad[tile.rows, None, tile.columns].masked_fill(tile.hidden, 0)
        active = tile.products(0).relu_()
        weights_grad[tile.rows] += (active @ upstream.mT)[:, :, 0]
        product_grad = (student.weights[tile.rows, :, None] * upstream).to(keys_grad.dtype)
        product_grad.masked_fill_(active == 0, 0)
        # Hidden queries and keys meet only zeros here, but 0 * NaN would still spread. A NaN that
        # is not hidden is in `product_grad` already.
        q, keys = tile.q.nan_to_num(), tile.keys.nan_to_num()
        q_sums[tile.rows] += product_grad @ keys
        if tile.positions is None:
            keys_grad[tile.columns] += product_grad.flatten(0, 1).T @ q.flatten(0, 1)
        else:
            keys_grad.index_add_(0, tile.positions.flatten(), (product_grad.mT @ q).flatten(0, 1))
    q_grad.copy_(q_sums)
    return weights_grad


def _filled(q: Tensor, columns: int, value: float) -> Tensor:
    return q.new_full((len(q), columns), value, dtype=checks.statistics_dtype(q))


def _teacher_tiles(teacher: Teacher, support: Support) -> Iterator[tuple[slice, _Tile]]:
    for heads, group in teacher.kv_heads():
        parts = [part for part in (group.q, group.q_rope) if part is not None]
        for tile in _tiles(parts, group.kv, support, group.scale):
            yield heads, tile


def _tiles(
    q_parts: list[Tensor], keys: Tensor, support: Support, scale: float = 1.0
) -> Iterator[_Tile]:
    if support.is_empty:
        return
    (queries, heads, _), width = q_parts[0].shape, keys.shape[1]
    dtype = checks.statistics_dtype(keys)
    gathered = 0 if support.indices is None else width
    span, budget = _CPU_TILE if keys.is_cpu else _GPU_TILE
    values_per_row = 3 * (min(support.columns, span) * (heads + gathered) + heads * width)
    step = max(1, budget // (values_per_row * dtype.itemsize))
    for first_row in range(0, queries, step):
        rows = slice(first_row, first_row + step)
        q = torch.cat([part[rows] for part in q_parts], 2).to(dtype).mul_(scale)
        for first in range(0, support.columns, span):
            columns = slice(first, min(first + span, support.columns))
            named = support.named(rows, columns).long()
            hidden = (named < 0) | (named >= support.keys)
            if hidden.is_cpu and hidden.all():
                continue
            positions = None if support.indices is None else named.clamp(0, support.keys - 1)
            read = keys[columns if positions is None else positions].to(dtype)
            yield _Tile(rows, columns, positions, q, read, hidden[:, None])

"""Dynamic mask attention in plain PyTorch: the specification.

A key that one causal query drops is dropped by every later one. So a tile of queries chooses among
its own keys and those that the previous query kept, and memory grows with `keep`, not the length.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_kernels.dynamic_mask import dropout
from dsa_kernels.dynamic_mask.call import MaskCall, PagedCall
from dsa_kernels.runtime import checks, paging

_TILE = 64


class _Tile(NamedTuple):
    """Operands are [key heads, group, rows or keys, width], where keys have a group of 1."""

    rows: slice
    keys: Tensor  # [key heads, keys]
    q: Tensor
    k: Tensor
    v: Tensor
    capped: Tensor  # the logits before the bias
    logits: Tensor
    kept: Tensor  # [key heads, 1, rows, keys]
    retained: Tensor | float  # what dropout multiplies the probabilities by


@torch.no_grad()
def attend(call: MaskCall, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.fill_(-math.inf)
    for tile in _tiles(call):
        row_lse = tile.logits.logsumexp(3, keepdim=True)
        weights = _softmax(tile.logits, row_lse) * tile.retained
        out[tile.rows] = _by_token(_product(weights, tile.v, tile.kept))
        lse[tile.rows] = _by_token(row_lse).squeeze(2)


@torch.no_grad()
def backward(
    call: MaskCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the bias."""
    q_grad = call.q.new_zeros(call.q.shape)
    k_grad, v_grad, bias_grad = (lse.new_zeros(x.shape) for x in (call.k, call.v, call.bias))
    key_heads = call.k.shape[1]
    heads = torch.arange(key_heads, device=lse.device)[:, None]
    for tile in _tiles(call):
        row_lse, upstream, lse_upstream = (
            _by_head(x[tile.rows].to(lse.dtype), key_heads)
            for x in (lse[:, :, None], out_grad, lse_grad[:, :, None])
        )
        weights = _softmax(tile.logits, row_lse)
        weight_grad = (upstream @ tile.v.mT * tile.retained).where(tile.kept, 0)
        baseline = (weights * weight_grad).sum(3, keepdim=True) - lse_upstream
        logit_grad = (weights * (weight_grad - baseline)).where(tile.kept, 0)
        if call.bounds is None:
            first = tile.rows.start % call.bias.shape[2]
            columns = slice(first, first + tile.q.shape[2])
            bias_grad[:, :, columns][heads, tile.keys] = logit_grad.sum(1).mT
        else:
            bias_grad[heads, tile.keys] += logit_grad.sum((1, 2))
        logit_grad *= call.scale
        if call.softcap:
            logit_grad *= 1 - (tile.capped / call.softcap).square()
        q_grad[tile.rows] = _by_token(_product(logit_grad, tile.k, tile.kept))
        for grad, pairs, rows in (
            (k_grad, logit_grad, tile.q),
            (v_grad, weights * tile.retained, upstream),
        ):
            grad[tile.keys, heads] += _product(pairs.mT, rows, tile.kept.mT).sum(1)
    return q_grad, k_grad.to(call.k.dtype), v_grad.to(call.v.dtype), bias_grad


def gather_importance(call: PagedCall) -> Tensor:
    """Return [T, key heads, capacity], with NaN for keys that have no page or no weight."""
    positions = torch.arange(call.capacity, device=call.q.device)[None]
    page, slot, exists = paging.locate(call.importance, call.block_table, call.requests, positions)
    scores = call.importance[page, slot].to(checks.statistics_dtype(call.q))
    return scores.where(exists[:, :, None] & (scores != -math.inf), math.nan).mT.contiguous()


@torch.no_grad()
def attend_pages(call: PagedCall, positions: Tensor, out: Tensor, lse: Tensor) -> None:
    """Attend to `positions` [T, key heads, keep], in which -1 is padding."""
    heads = torch.arange(call.k.shape[2], device=out.device)[:, None]
    for row, chosen in enumerate(positions.long()):
        request = call.requests[row : row + 1]
        page, slot, exists = paging.locate(call.k, call.block_table, request, chosen)
        k, v = (x[page, slot, heads].where(exists[:, :, None], 0) for x in (call.k, call.v))
        q = call.q[row].unflatten(0, (len(heads), -1))
        logits = _capped(q.to(lse.dtype), k.to(lse.dtype), call.scale, call.softcap)
        logits += call.importance[page, slot, heads].where(exists, -math.inf)[:, None]
        row_lse = logits.logsumexp(2, keepdim=True)
        out[row] = (_softmax(logits, row_lse) @ v.to(lse.dtype)).flatten(0, 1)
        lse[row] = row_lse.flatten()


def _tiles(call: MaskCall) -> Iterator[_Tile]:
    dtype, device, key_heads = checks.statistics_dtype(call.q), call.q.device, call.k.shape[1]
    heads = torch.arange(key_heads, device=device)[:, None]
    row_numbers = torch.arange(call.q.shape[:2].numel(), device=device).view(*call.q.shape[:2], 1)
    choices = _dense_choices(call) if call.bounds is None else _choices(call, call.bounds)
    for rows, keys, bias in choices:
        kept = (bias != -math.inf)[:, None].expand(-1, -1, rows.stop - rows.start, -1)
        k, v = (x[keys, heads].to(dtype)[:, None] for x in (call.k, call.v))
        q = _by_head(call.q[rows].to(dtype), key_heads)
        capped = _capped(q, k, call.scale, call.softcap)
        logits = (capped + bias[:, None]).where(kept, -math.inf)
        retained: Tensor | float = 1.0
        if call.seed is not None:
            numbers = _by_head(row_numbers[rows], key_heads), keys[:, None, None]
            survivors = dropout.survives(call.seed, *numbers, call.dropout)
            retained = survivors.to(dtype) / (1 - call.dropout)
        yield _Tile(rows, keys, q, k, v, capped, logits, kept, retained)


def _choices(call: MaskCall, bounds: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield rows, their candidate keys, and the bias [key heads, rows, keys] or -inf if dropped."""
    tokens = torch.arange(call.q.shape[0], device=call.q.device).expand_as(call.bias)
    for start, end in itertools.pairwise(bounds.tolist()):
        keys = _best_first(call.bias, tokens[:, start : start if call.causal else end])
        for first in range(start, end, _TILE):
            rows = slice(first, min(first + _TILE, end))
            keys = keys[:, : call.keep]
            if not call.causal:
                yield rows, keys, call.bias.gather(1, keys)[:, None]
                continue
            keys = _best_first(call.bias, torch.cat([keys, tokens[:, rows]], 1))
            visible = keys[:, None] <= tokens[:, rows, None]
            kept = visible & (visible.cumsum(2) <= call.keep)
            yield rows, keys, call.bias.gather(1, keys)[:, None].where(kept, -math.inf)


def _dense_choices(call: MaskCall) -> Iterator[tuple[slice, Tensor, Tensor]]:
    sequences, queries, length = call.dense_shape
    keys = torch.arange(sequences * length, device=call.q.device).expand(call.bias.shape[:2])
    for sequence, first in itertools.product(range(sequences), range(0, queries, _TILE)):
        own, last = slice(sequence * length, (sequence + 1) * length), min(first + _TILE, queries)
        rows = slice(sequence * queries + first, sequence * queries + last)
        yield rows, keys[:, own], call.bias[:, own, first:last].mT


def _best_first(importance: Tensor, keys: Tensor) -> Tensor:
    """Equal keys stay in order. Adding 0 makes -0 equal to +0 for any sorting method."""
    order = (importance.gather(1, keys) + 0.0).argsort(dim=1, descending=True, stable=True)
    return keys.gather(1, order)


def _capped(q: Tensor, k: Tensor, scale: float, softcap: float) -> Tensor:
    logits = q @ k.mT * scale
    return softcap * (logits / softcap).tanh() if softcap else logits


def _product(pairs: Tensor, rows: Tensor, kept: Tensor) -> Tensor:
    """`pairs @ rows`, summed over the kept pairs alone, as 0 x infinity would be NaN."""
    faulty = (kept & ~rows.isfinite().all(3)[:, :, None]).any(3, keepdim=True)
    return (pairs.where(kept, 0) @ rows.nan_to_num()).masked_fill(faulty, math.nan)


def _softmax(logits: Tensor, lse: Tensor) -> Tensor:
    return (logits - lse.where(lse != -math.inf, 0)).exp()


def _by_head(rows: Tensor, key_heads: int) -> Tensor:
    return rows.transpose(0, 1).unflatten(0, (key_heads, -1))


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)

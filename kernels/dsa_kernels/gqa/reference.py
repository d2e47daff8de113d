"""Grouped-query sparse attention in plain PyTorch: the specification, and the backward pass.

Tiles of queries walk their lists with an online softmax, so memory depends on neither the batch
nor the lists' length. The forward pass works in FP64 and rounds once.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.runtime import checks, paging

_SLOT_TILE = 128
_TILE_BYTES = 32 << 20


class _KeyTile(NamedTuple):
    """Slots that do not count hold zeros, and logits of -inf."""

    pages: Tensor  # [rows, KV heads, slots]
    valid: Tensor  # [rows, KV heads, slots]
    k: Tensor  # [rows, KV heads, slots, width]
    v: Tensor
    logits: Tensor  # [rows, KV heads, group, slots]


@torch.no_grad()
def attend(call: GqaCall, out: Tensor, lse: Tensor) -> None:
    for rows, q in _query_tiles(call, torch.float64):
        peak = q.new_full((*q.shape[:3], 1), torch.finfo(q.dtype).min)
        total, mixed = torch.zeros_like(peak), torch.zeros_like(q)
        for tile in _key_tiles(call, rows, q):
            new_peak = torch.maximum(peak, tile.logits.amax(3, keepdim=True))
            decay, weights = (peak - new_peak).exp(), (tile.logits - new_peak).exp()
            total = total * decay + weights.sum(3, keepdim=True)
            mixed.mul_(decay).add_(weights @ tile.v)
            peak = new_peak
        out[rows] = mixed.div_(total.where(total != 0, 1)).flatten(1, 2)
        lse[rows] = (peak + total.log()).flatten(1)


@torch.no_grad()
def backward(
    call: GqaCall, out: Tensor, lse: Tensor, out_grad: Tensor, lse_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `q`, and the unrounded ones of `k` and `v` as [N, KV heads, D]."""
    dtype, (count, _, kv_heads, width) = checks.statistics_dtype(call.q), call.k.shape
    q_grad = call.q.new_empty(call.q.shape)
    k_grad, v_grad = (call.k.new_zeros((count, kv_heads, width), dtype=dtype) for _ in "kv")
    head = torch.arange(kv_heads, device=out.device)[:, None]
    for rows, q in _query_tiles(call, dtype):
        row_lse, row_lse_grad = (x[rows].reshape(*q.shape[:3], 1) for x in (lse, lse_grad))
        empty = row_lse == -math.inf
        upstream = out_grad[rows].reshape(q.shape).to(dtype).masked_fill(empty, 0)
        delta = (upstream * out[rows].reshape(q.shape)).sum(3, keepdim=True) - row_lse_grad
        row_lse, delta = row_lse.masked_fill(empty, 0), delta.masked_fill(empty, 0)
        row_grad = torch.zeros_like(q)
        for tile in _key_tiles(call, rows, q):
            weights = (tile.logits - row_lse).exp()
            logit_grad = weights * (upstream @ tile.v.mT - delta) * call.scale
            row_grad += logit_grad @ tile.k
            targets = (tile.pages * kv_heads + head).flatten()
            for grad, parts in ((k_grad, logit_grad.mT @ q), (v_grad, weights.mT @ upstream)):
                parts.masked_fill_(~tile.valid[..., None], 0)
                grad.view(-1, width).index_add_(0, targets, parts.flatten(0, 2))
        q_grad[rows] = row_grad.flatten(1, 2)
    return q_grad, k_grad, v_grad


def _query_tiles(call: GqaCall, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    queries, heads, width = call.q.shape
    step = max(1, _TILE_BYTES // (8 * width * (4 * _SLOT_TILE * call.kv_heads + 4 * heads)))
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        yield rows, call.q[rows].unflatten(1, (call.kv_heads, -1)).to(dtype)


def _key_tiles(call: GqaCall, rows: slice, q: Tensor) -> Iterator[_KeyTile]:
    head = torch.arange(call.kv_heads, device=q.device)[:, None]
    for first in range(0, call.slots, _SLOT_TILE):
        positions = call.positions(rows, first, min(first + _SLOT_TILE, call.slots))
        if call.batch_invariant:  # a narrower tile would be summed in another order
            positions = pad(positions, (0, _SLOT_TILE - positions.shape[2]), value=-1)
        if call.block_table is None or call.requests is None:
            page, slot = positions.clamp(0, len(call.k) - 1), torch.zeros_like(positions)
            valid = page == positions
        else:
            found = paging.locate(
                call.k, call.block_table, call.requests[rows], positions.flatten(1)
            )
            page, slot, valid = (part.view(positions.shape) for part in found)
        if valid.is_cpu and not valid.any():
            continue
        k, v = (
            _dequantised(pages[page, slot, head].to(q.dtype), scale).where(valid[..., None], 0)
            for pages, scale in ((call.k, call.k_scale), (call.v, call.v_scale))
        )
        logits = (q @ k.mT).mul_(call.scale).masked_fill_(~valid[:, :, None], -math.inf)
        yield _KeyTile(page, valid, k, v, logits)


def _dequantised(rows: Tensor, scale: Tensor | None) -> Tensor:
    return rows if scale is None else rows * scale[:, None, None]

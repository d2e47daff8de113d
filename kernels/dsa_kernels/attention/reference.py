"""Sparse attention in plain PyTorch: the specification, and the backward pass.

Tiles of queries walk their index lists with an online softmax, so memory depends on neither the
batch nor the lists' length. The forward pass gives each row its own matrix products, works in
FP64 and rounds once, which keeps a row's bits independent of its batch and of the cache's layout.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsa_kernels import formats
from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.runtime import checks, paging

_SLOT_TILE = 128
_TILE_BYTES = 32 << 20


@torch.no_grad()
def attend(call: AttentionCall, out: Tensor, lse: Tensor) -> None:
    for rows, q in _query_tiles(call, torch.float64):
        peak = q.new_full((*q.shape[:2], 1), torch.finfo(q.dtype).min)
        total = torch.zeros_like(peak)
        mixed = q.new_zeros((*q.shape[:2], LATENT_DIM))
        for _, kv, logits in _key_tiles(call, rows, q):
            new_peak = torch.maximum(peak, logits.amax(2, keepdim=True))
            decay, weights = (peak - new_peak).exp(), (logits - new_peak).exp()
            total = total * decay + weights.sum(2, keepdim=True)
            mixed.mul_(decay).add_(torch.bmm(weights, kv[:, :, :LATENT_DIM]))
            peak = new_peak
        row_lse = peak + total.log()
        out[rows] = mixed.mul_((_share_of_keys(call, row_lse) / total).where(total != 0, 0))
        lse[rows] = row_lse.squeeze(2)


@torch.no_grad()
def backward(
    call: AttentionCall, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the whole queries, of contiguous `kv` (empty if FP8) and the sink."""
    dtype = checks.statistics_dtype(call.q_latent)
    queries, heads, _ = call.q_latent.shape
    quantised = call.kv.dtype == torch.uint8
    dq = call.q_latent.new_zeros((queries, heads, call.width))
    dkv = call.kv.new_zeros((0,) if quantised else call.kv.shape, dtype=dtype)
    dsink = call.kv.new_zeros(heads, dtype=dtype)
    if call.kv.numel() == 0:
        return dq, dkv, dsink

    for rows, q in _query_tiles(call, dtype):
        empty = lse[rows, :, None] == -math.inf
        row_lse = lse[rows, :, None].masked_fill(empty, 0)
        share = _share_of_keys(call, row_lse)
        upstream = dout[rows].to(dtype).masked_fill(empty, 0)
        delta = (upstream * out[rows]).sum(2, keepdim=True)
        dsink -= ((1 - share) * delta).sum((0, 2))
        baseline = (share * delta - dlse[rows, :, None]).masked_fill(empty, 0)
        upstream *= share
        row_grad = torch.zeros_like(q)
        for positions, kv, logits in _key_tiles(call, rows, q):
            weights = (logits - row_lse).exp()
            logit_grad = weights * (upstream @ kv[:, :, :LATENT_DIM].mT - baseline) * call.scale
            row_grad += logit_grad @ kv
            if not quantised:
                slot_grad = logit_grad.mT @ q
                slot_grad[:, :, :LATENT_DIM] += weights.mT @ upstream
                slot_grad.masked_fill_(positions[:, :, None] < 0, 0)
                dkv.index_add_(0, positions.clamp(min=0).flatten(), slot_grad.flatten(0, 1))
        dq[rows] = row_grad
    return dq, dkv, dsink


def _share_of_keys(call: AttentionCall, lse: Tensor) -> Tensor:
    """The part of the softmax's mass that the sink leaves to the keys."""
    return torch.ones_like(lse) if call.sink is None else (lse - call.sink[:, None]).sigmoid()


def _query_tiles(call: AttentionCall, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    queries, heads, _ = call.q_latent.shape
    step = max(1, _TILE_BYTES // (8 * call.width * (2 * _SLOT_TILE + 4 * heads)))
    parts = [call.q_latent] if call.q_rope is None else [call.q_latent, call.q_rope]
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        yield rows, torch.cat([part[rows] for part in parts], 2).to(dtype)


def _key_tiles(
    call: AttentionCall, rows: slice, q: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield `(positions, kv, logits)`, which hold -1, zeros and -inf in slots that do not count."""
    for cache, table, positions in _position_tiles(call, rows):
        if call.batch_invariant:  # a narrower tile would be summed in another order
            positions = pad(positions, (0, _SLOT_TILE - positions.shape[1]), value=-1)
        if table is None or call.requests is None:
            address: tuple[Tensor, ...] = (positions.clamp(0, len(cache) - 1),)
            valid = address[0] == positions
        else:
            page, slot, valid = paging.locate(cache, table, call.requests[rows], positions)
            address = (page, slot)
        if valid.is_cpu and not valid.any():
            continue
        stored = formats.gather(cache, *address).masked_fill_(~valid[:, :, None], 0)
        kv = formats.dequantise(stored)[:, :, : q.shape[2]].to(q.dtype)
        logits = torch.bmm(q, kv.mT).mul_(call.scale).masked_fill_(~valid[:, None], -math.inf)
        yield positions.where(valid, -1), kv, logits


def _position_tiles(
    call: AttentionCall, rows: slice
) -> Iterator[tuple[Tensor, Tensor | None, Tensor]]:
    """Yield a cache, its block table and positions in it: the window's, then the lists'."""
    if (window := call.window) is not None:
        ends = window.ends[rows, None].long()
        starts = ends - min(window.size, 1 << 31)
        starts = starts.where(starts >= 0, -(-starts % _SLOT_TILE))  # without its empty tiles
        capacity = window.block_table.shape[1] * window.pages.shape[1] + _SLOT_TILE
        for slots in _slot_tiles(min(window.size, capacity), call.kv.device):
            positions = (starts + slots).where(starts + slots < ends, -1)
            yield window.pages, window.block_table, positions
    for slots in _slot_tiles(call.indices.shape[1], call.kv.device):
        positions = call.indices[rows][:, slots].long()
        if call.lengths is not None:
            positions.masked_fill_(slots >= call.lengths[rows, None], -1)
        yield call.kv, call.block_table, positions


def _slot_tiles(count: int, device: torch.device) -> Iterator[Tensor]:
    for first in range(0, count, _SLOT_TILE):
        yield torch.arange(first, min(first + _SLOT_TILE, count), device=device)

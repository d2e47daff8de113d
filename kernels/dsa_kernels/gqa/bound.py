"""A bound on dK and dV, which sets the scale of the deterministic mode's fixed-point sums."""

import math

import torch
from torch import Tensor

from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.runtime.layout import chunks

_CHUNK_SLOTS = 1 << 23


def bound_on_kv_grad(call: GqaCall, lse: Tensor, out_grad: Tensor, lse_grad: Tensor) -> Tensor:
    """Finite only if all inputs that count are. `attention/bound.py` has the derivation."""
    upstream = torch.linalg.vector_norm(out_grad, 1, -1, dtype=torch.float32)
    logits = abs(call.scale) * (2 * upstream * _largest_listed(call)[:, None] + lse_grad.abs())
    heads = logits * call.q.abs().amax(2) + upstream + 0 * lse
    return heads.masked_fill(lse == -math.inf, 0).sum()


def _largest_listed(call: GqaCall) -> Tensor:
    """Each query's largest value. Rows that it does not list may hold anything."""
    peaks = torch.linalg.vector_norm(call.v[:, 0], math.inf, -1, dtype=torch.float32)
    queries, lists, _ = call.indices.shape
    peaks, head = (
        peaks.view(len(peaks), lists, -1).amax(2),
        torch.arange(lists, device=peaks.device),
    )
    largest = peaks.new_empty(queries)
    for first, size in chunks(queries, max(1, _CHUNK_SLOTS // (lists * call.slots)), 1):
        rows = slice(first, first + size)
        positions = call.positions(rows, 0, call.slots)
        inside = positions.clamp(0, len(peaks) - 1)
        listed = peaks[inside, head[:, None]].masked_fill_(inside != positions, 0)
        largest[rows] = listed.amax((1, 2))
    return largest

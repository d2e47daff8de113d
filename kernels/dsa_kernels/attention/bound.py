"""A bound on the gradient of `kv`, which sets the scale of the deterministic mode's sums."""

import math

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall

_CHUNK_SLOTS = 1 << 23


def bound_on_dkv(call: AttentionCall, lse: Tensor, dout: Tensor, dlse: Tensor) -> Tensor:
    """No sum of the gradient's terms exceeds this. It is finite only if all inputs that count are.

    A head's probabilities add up to at most 1, and its output is a mean of its values. So its
    logits' gradients add up to at most scale * (2 |dout| |largest value| + |dlse|).
    """
    upstream = _norms(dout, 1)
    q = _norms(call.q_latent, math.inf)
    if call.q_rope is not None:
        q = q.maximum(_norms(call.q_rope, math.inf))
    logits = abs(call.scale) * (2 * upstream * _largest_listed(call)[:, None] + dlse.abs())
    heads = logits * q + upstream
    if call.sink is not None:
        heads = heads.masked_fill(call.sink.isnan(), math.nan)
    return heads.masked_fill(lse == -math.inf, 0).sum()


def _norms(tensor: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, -1, dtype=torch.float32)


def _largest_listed(call: AttentionCall) -> Tensor:
    """Each query's largest value. Rows that it does not list may hold anything."""
    peaks, (queries, slots) = _norms(call.kv, math.inf), call.indices.shape
    largest, step = peaks.new_empty(queries), max(1, _CHUNK_SLOTS // slots)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        inside = call.indices[rows].clamp(0, len(peaks) - 1)
        skipped = inside != call.indices[rows]
        if call.lengths is not None:
            skipped |= torch.arange(slots, device=peaks.device) >= call.lengths[rows, None]
        largest[rows] = peaks[inside].masked_fill_(skipped, 0).amax(1)
    return largest

"""A bound on the gradient of `kv`, which sets the scales of the deterministic mode's sums."""

import math

import torch
from torch import Tensor

from dsa_kernels.attention.call import AttentionCall
from dsa_kernels.formats import LATENT_DIM
from dsa_kernels.runtime import fixed_point


def dkv_scales(call: AttentionCall, lse: Tensor, dout: Tensor, dlse: Tensor) -> Tensor:
    """One for each row. A query's bound is finite only if its terms are.

    A head's probabilities add up to at most 1, and its output is a mean of its values. So its
    logits' gradients add up to at most scale * (2 |dout| |largest value| + |dlse|).
    """

    def read(queries: slice) -> Tensor:
        if call.lengths is None:
            return call.indices[queries]
        slots = torch.arange(call.indices.shape[1], device=lse.device)
        return call.indices[queries].where(slots < call.lengths[queries, None], -1)

    lists = fixed_point.Lists(read, len(lse), call.indices.shape[1], len(call.kv))
    largest = lists.largest(_norms(call.kv[:, :LATENT_DIM], math.inf))
    upstream, q = _norms(dout, 1), _norms(call.q_latent, math.inf)
    if call.q_rope is not None:
        q = q.maximum(_norms(call.q_rope, math.inf))
    logits = abs(call.scale) * (2 * upstream * largest[:, None] + dlse.abs())
    heads = logits * q + upstream + 0 * lse
    if call.sink is not None:
        heads = heads.masked_fill(call.sink.isnan(), math.nan)
    return lists.scales(heads.sum(1))


def _norms(tensor: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, -1, dtype=torch.float32)

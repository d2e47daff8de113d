"""A bound on dK and dV, which sets the scales of the deterministic mode's fixed-point sums."""

import math

import torch
from torch import Tensor

from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.runtime import fixed_point


def kv_grad_scales(call: GqaCall, lse: Tensor, out_grad: Tensor, lse_grad: Tensor) -> Tensor:
    """Contiguous [N, KV heads]. `attention/bound.py` has the derivation."""
    (tokens, count, _), rows = call.indices.shape, len(call.k)
    own = torch.arange(count, device=lse.device)[:, None]

    def read(queries: slice) -> Tensor:  # a row counts apart for each of a query's lists
        return call.positions(queries, 0, call.slots) * count + own

    lists = fixed_point.Lists(read, tokens, count * call.slots, rows * count)
    peaks = torch.linalg.vector_norm(call.v[:, 0], math.inf, -1, dtype=torch.float32)
    largest = lists.largest(peaks.reshape(rows * count, -1).amax(1))
    largest = largest.repeat_interleave(lse.shape[1] // count, 1)
    upstream = torch.linalg.vector_norm(out_grad, 1, -1, dtype=torch.float32)
    logits = abs(call.scale) * (2 * upstream * largest + lse_grad.abs())
    heads = logits * call.q.abs().amax(2) + upstream + 0 * lse
    scales = lists.scales(heads.unflatten(1, (count, -1)).sum(2))
    return scales.view(rows, count).expand(-1, call.kv_heads).contiguous()

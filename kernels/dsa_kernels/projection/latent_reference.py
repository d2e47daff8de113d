"""The decode step's projections in plain PyTorch: the specification of the Hopper kernels.

Results are rounded to the activations' type wherever vLLM's layer stores one, and nowhere else.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dsa_kernels import formats
from dsa_kernels.formats import GROUP_SIZE, INDEX_DIM, LATENT_DIM, ROPE_DIM
from dsa_kernels.projection.call import Destination, LatentQueries
from dsa_kernels.projection.reference import rotate
from dsa_kernels.projection.weights import LatentWeights, Linear, Norm


def project(
    x: Tensor,
    weights: LatentWeights,
    positions: Tensor,
    rows: Destination,
    keys: Destination | None,
    out: LatentQueries,
) -> None:
    angles = weights.angles[positions.clamp(0, len(weights.angles) - 1)]
    q_latent, latent, rope = _linear(x, weights.down).split([weights.rank, LATENT_DIM, ROPE_DIM], 1)
    cached = _norm(latent, weights.kv_norm), rotate(rope, angles, interleaved=True)
    formats.write(rows.pages, torch.cat(cached, 1), rows.slots)

    q_latent = _norm(q_latent, weights.q_norm).to(x.dtype)
    q = _linear(q_latent, weights.query).unflatten(1, (len(weights.key), -1))
    out.q[0].copy_(torch.einsum("thp,hpl->thl", q[..., :-ROPE_DIM].double(), weights.key.double()))
    out.q[1].copy_(rotate(q[..., -ROPE_DIM:], angles[:, None], interleaved=True))

    if (indexer := weights.indexer) is None or keys is None or out.indexer is None:
        return
    key, head_weights = _linear(x, indexer.key).tensor_split([INDEX_DIM], 1)
    key = rotate(_norm(key, indexer.key_norm), angles, indexer.interleaved)
    formats.write(keys.pages, key, keys.slots)
    q = _linear(q_latent, indexer.query).unflatten(1, (-1, INDEX_DIM))
    q = rotate(q, angles[:, None], indexer.interleaved)
    codes, scales = formats.quantize(q, formats.MIN_INDEX_SCALE)
    out.indexer.q.copy_(codes)
    out.indexer.weights.copy_(head_weights * scales * (indexer.heads * INDEX_DIM) ** -0.5)


def project_output(attended: Tensor, weights: LatentWeights) -> Tensor:
    values = torch.einsum("thl,hvl->thv", attended.double(), weights.value.double())
    return _linear(values.flatten(1).to(attended.dtype), weights.output)


def _linear(x: Tensor, linear: Linear) -> Tensor:
    inputs, weight = x.double(), linear.weight.double()
    if linear.scales is not None:
        groups = x.unflatten(1, (-1, GROUP_SIZE))
        codes, scales = formats.quantize(groups, formats.MIN_ACTIVATION_SCALE)
        inputs = (codes.double() * scales[..., None]).flatten(1)
        by_row = linear.scales.repeat_interleave(GROUP_SIZE, 0)[: len(weight), :, None]
        weight.unflatten(1, (-1, GROUP_SIZE)).mul_(by_row)
    return (inputs @ weight.T).to(x.dtype)


def _norm(x: Tensor, norm: Norm) -> Tensor:
    x, weight = x.double(), norm.weight.double()
    if norm.bias is None:
        return functional.rms_norm(x, weight.shape, weight, norm.epsilon)
    return functional.layer_norm(x, weight.shape, weight, norm.bias.double(), norm.epsilon)

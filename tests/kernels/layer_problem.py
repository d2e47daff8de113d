"""Random weights of a latent attention layer, and the layer as transformers would compute it."""

import dataclasses

import torch
from torch.nn import functional

from dsa_kernels import IndexerWeights, LatentWeights, Linear, Norm

POSITIONS = 500


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int = 7168
    rank: int = 1536
    heads: int = 16
    key_width: int = 128
    value_width: int = 128
    index_heads: int = 64
    interleaved: bool = False


V32 = Shape()
GLM = Shape(6144, 2048, 8, 192, 256, 32, True)


def linear(outputs, inputs, fp8):
    """Scales differ from block to block, and are not powers of two."""
    weight = torch.randn(outputs, inputs)
    if not fp8:
        return Linear((weight * inputs**-0.5).bfloat16())
    scales = (0.5 + torch.rand(-(-outputs // 128), inputs // 128)) * inputs**-0.5 / 16
    return Linear((16 * weight).to(torch.float8_e4m3fn), scales)


def random_weights(shape, fp8=True, angles_dtype=torch.bfloat16):
    def gains(width, dtype=torch.bfloat16):
        return (1 + 0.3 * torch.randn(width)).to(dtype)

    indexer = None
    if shape.index_heads:
        indexer = IndexerWeights(
            linear(128 + shape.index_heads, shape.hidden, False),
            Norm(gains(128, torch.float32), 1e-6, 0.3 * torch.randn(128)),
            linear(shape.index_heads * 128, shape.rank, fp8),
            shape.interleaved,
        )
    both = torch.randn(shape.heads, shape.key_width + shape.value_width, 512) * 512**-0.5
    key, value = both.bfloat16().split([shape.key_width, shape.value_width], 1)
    turns = torch.arange(POSITIONS)[:, None] * 1e4 ** -(torch.arange(32) / 32)
    return LatentWeights(
        down=linear(shape.rank + 576, shape.hidden, fp8),
        q_norm=Norm(gains(shape.rank), 1e-5),
        kv_norm=Norm(gains(512), 1e-2),
        query=linear(shape.heads * (shape.key_width + 64), shape.rank, fp8),
        key=key,
        value=value,
        output=linear(shape.hidden, shape.heads * shape.value_width, fp8),
        angles=torch.cat([turns.cos(), turns.sin()], 1).to(angles_dtype),
        indexer=indexer,
    )


def apply(layer, x):
    weight = layer.weight.double()
    if layer.scales is not None:
        weight *= torch.kron(layer.scales.double(), torch.ones(128, 128))[: len(weight)]
    return x.double() @ weight.T


def turned(x, angles, interleaved):
    """RoPE as a product of complex numbers."""
    x, angles = x.double().clone(), angles.double()
    real, imaginary = (x[..., 0:64:2], x[..., 1:64:2]) if interleaved else x[..., :64].chunk(2, -1)
    product = torch.complex(real, imaginary) * torch.complex(*angles.chunk(2, -1))
    real[:], imaginary[:] = product.real, product.imag
    return x


def unrounded(x, weights, positions):
    """What `project_latent` gives and stores, in FP64 with no quantisation."""

    def rms(values, norm):
        return values * (values.square().mean(1, True) + norm.epsilon).rsqrt() * norm.weight

    angles = weights.angles[positions]
    q_latent, latent, rope = apply(weights.down, x).split([weights.rank, 512, 64], 1)
    q_latent = rms(q_latent, weights.q_norm)
    q = apply(weights.query, q_latent).view(len(x), len(weights.key), -1)
    found = {
        "rows": torch.cat([rms(latent, weights.kv_norm), turned(rope, angles, True)], 1),
        "absorbed": (q[:, :, None, :-64] @ weights.key.double())[:, :, 0],
        "rotated": turned(q[..., -64:], angles[:, None], True),
    }
    if indexer := weights.indexer:
        key, head_weights = apply(indexer.key, x).tensor_split([128], 1)
        norm = indexer.key_norm
        key = functional.layer_norm(key, (128,), eps=norm.epsilon) * norm.weight + norm.bias
        found["keys"] = turned(key, angles, indexer.interleaved)
        q = apply(indexer.query, q_latent).view(len(x), -1, 128)
        factors = head_weights[..., None] * (indexer.heads * 128) ** -0.5
        found["weighted"] = turned(q, angles[:, None], indexer.interleaved) * factors
    return found

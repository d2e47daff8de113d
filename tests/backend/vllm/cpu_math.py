"""What the stand-ins for vLLM's GPU operators share."""

import torch


def rotate(x, cos_sin, interleaved):
    cos, sin = cos_sin.float()[:, None].chunk(2, dim=-1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)


def quantise_queries(q, weights):
    """E4M3 index queries, and the weights with each head's scale folded in."""
    scale = (q.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (q / scale[..., None]).to(torch.float8_e4m3fn), weights * scale

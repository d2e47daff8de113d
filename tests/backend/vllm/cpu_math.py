"""What the stand-ins for vLLM's GPU operators share."""

import functools

import torch
from torch.nn import functional


def rotate(x, cos_sin, interleaved):
    cos, sin = cos_sin.float()[:, None].chunk(2, dim=-1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, dim=-1)


def quantise_queries(q, weights):
    """E4M3 index queries, and the weights with each head's scale folded in."""
    scale = (q.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (q / scale[..., None]).to(torch.float8_e4m3fn), weights * scale


class WithoutBf16:
    """A module whose `bfloat16` is its `float32`, for code that insists on the former."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return getattr(self._module, "float32" if name == "bfloat16" else name)


def gemma_norm(x, weight, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (1 + weight)


def write_rows(cache, slots, k, v):
    """Into vLLM's grouped-query pages, [P, G, page, 2 * D]."""
    rows, slots = torch.cat((k, v), dim=2)[: len(slots)][slots >= 0], slots[slots >= 0]
    if cache.dtype == torch.uint8:
        rows = rows.to(torch.float8_e4m3fn).view(torch.uint8)
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows


def attend_to(q, cache, table, tokens):
    """One query, [H, D], over those tokens of its request in such pages."""
    rows = cache[table[tokens // cache.shape[2]], :, tokens % cache.shape[2]]
    rows = rows.view(torch.float8_e4m3fn) if rows.dtype == torch.uint8 else rows
    k, v = rows.float().transpose(0, 1).chunk(2, dim=2)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q.float()[:, None], k, v, enable_gqa=True)[:, 0]


def check_close(actual, wanted):
    assert (actual - wanted).norm() <= 1e-5 * wanted.norm()


def normalise(x, epsilon, weight=None):
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def normalise_both(q, kv, q_weight, kv_weight, epsilon):
    return normalise(q, epsilon, q_weight), normalise(kv, epsilon, kv_weight)


def read_streams(
    streams, mixer, scale, base, rms_eps, eps, _, gain, rounds, *, norm_weight, norm_eps, **unused
):
    count = streams.shape[1]
    sizes = (count, count, count * count)
    logits = normalise(streams.flatten(1), rms_eps) @ mixer.T
    logits = logits * scale.repeat_interleave(torch.tensor(sizes)) + base
    read, write, carry = logits.split(sizes, dim=1)
    carry = carry.view(-1, count, count).softmax(2) + eps
    for axis in [1] + [2, 1] * (rounds - 1):
        carry = carry / (carry.sum(axis, keepdim=True) + eps)
    x = torch.einsum("ts,tsh->th", read.sigmoid() + eps, streams)
    return gain * write.sigmoid(), carry, normalise(x, norm_eps, norm_weight)


def write_streams(x, streams, write, carry):
    return write[..., None] * x[:, None] + carry.mT @ streams


def hadamard(rows):
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 7)
    return rows @ matrix.to(rows) * 128**-0.5

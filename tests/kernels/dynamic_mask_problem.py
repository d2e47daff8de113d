"""Random inputs for dynamic mask attention, and its definition with dense matrices in FP64."""

import itertools
import math

import torch

from tests.kernels.compare import assert_within


def _special(tokens, heads):
    values = torch.tensor([0.0, -0.0, 0.0, -0.0, 1.0, -math.inf, math.nan])
    return values[torch.randint(len(values), (tokens, heads))]


IMPORTANCE = {
    "random": lambda tokens, heads: torch.rand(tokens, heads),
    "rising": lambda tokens, heads: torch.rand(tokens, heads).sort(0).values,
    "falling": lambda tokens, heads: -torch.rand(tokens, heads).sort(0).values,
    "drifting": lambda tokens, heads: torch.randn(tokens, heads).cumsum(0) / math.sqrt(tokens),
    "tied": lambda tokens, heads: torch.randint(3, (tokens, heads)) / 2,
    "special": _special,
}


def make_inputs(lengths, keep, *, heads=(2, 1), width=16, kind="random", padding=0, dtype):
    """Return the leading arguments of `dynamic_mask_attention`, by name."""
    tokens = sum(lengths) + padding
    return {
        "q": torch.randn(tokens, heads[0], width).to(dtype),
        "k": torch.randn(tokens, heads[1], width).to(dtype),
        "v": torch.randn(tokens, heads[1], width).to(dtype),
        "importance": IMPORTANCE[kind](tokens, heads[1]).to(
            torch.promote_types(dtype, torch.float)
        ),
        "keep": keep,
        "cu_seqlens": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
    }


def kept_keys(importance, keep, cu_seqlens, causal=True, **_):
    """[key heads, queries, keys]: each query sorts every key that it sees."""
    tokens = len(importance)
    visible = torch.zeros(tokens, tokens, dtype=torch.bool)
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        visible[start:end, start:end] = True
    visible = (visible.tril() if causal else visible) & (importance.T[:, None] > -math.inf)
    scores = (importance.detach().T[:, None] + 0.0).where(visible, -math.inf)
    best = scores.argsort(dim=2, descending=True, stable=True)[:, :, :keep]
    return torch.zeros_like(visible).scatter_(2, best, True) & visible


def masked_attention(q, k, v, bias, kept, scale=None, softcap=0, retained=1):
    """`bias` and `kept` are [key heads, queries, keys]; dropout's `retained` has every head."""
    group = q.shape[1] // k.shape[1]
    used = kept.any(1).T[:, :, None]
    q = q.double().where(kept.any(2).T.repeat_interleave(group, 1)[:, :, None], 0)
    k, v = (x.double().where(used, 0).repeat_interleave(group, 1) for x in (k, v))
    logits = torch.einsum("thd,jhd->htj", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    bias, kept = (x.repeat_interleave(group, 0) for x in (bias.double(), kept))
    empty = ~kept.any(2)
    logits = (logits + bias).where(kept, -math.inf).masked_fill(empty[:, :, None], 0)
    weights = logits.softmax(2) * kept * retained
    lse = logits.logsumexp(2).masked_fill(empty, -math.inf)
    return torch.einsum("htj,jhd->thd", weights, v), lse.T


def oracle(q, k, v, importance, keep, cu_seqlens, causal=True, **options):
    kept = kept_keys(importance, keep, cu_seqlens, causal)
    return masked_attention(q, k, v, importance.T[:, None], kept, **options)


def assert_rounded(name, actual, expected, dtype, slack=0):
    """Allow a few roundings to `dtype` of each row's largest entry, and of the tensor's average."""
    __tracebackhide__ = True
    size = expected.detach().abs()
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-13) * (size.amax(-1, True) + size.mean())
    assert_within(name, actual.detach(), expected.detach(), tolerance + slack)


def assert_results(results, expected):
    __tracebackhide__ = True
    (out, lse), (exact_out, exact_lse) = results, expected
    assert_rounded("out", out, exact_out, out.dtype)
    assert_within("lse", lse.detach(), exact_lse.detach(), 256 * torch.finfo(lse.dtype).eps)


def check_both_directions(run, define, inputs):
    """Compare `run(**inputs)` with `define`, and their gradients for every floating-point input."""
    names = [name for name in ("q", "k", "v", "importance", "zoh") if name in inputs]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    exact = {name: inputs[name].detach().double().requires_grad_() for name in names}
    results, expected = run(**inputs | leaves), define(**inputs | exact)
    assert_results(results, expected)
    upstream = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, upstream)
    torch.autograd.backward(expected, [part.double() for part in upstream], retain_graph=True)
    slacks = _slacks(expected, upstream[0], list(exact.values()))
    for name, slack in zip(names, slacks, strict=True):
        gradients = leaves[name].grad, exact[name].grad
        assert_rounded(f"{name}'s gradient", *gradients, inputs["q"].dtype, slack)


def _slacks(expected, dout, leaves, probes=12):
    """What rounding the saved output may add to each gradient, from the oracle alone.

    An error in the output acts like a gradient of the LSE, of `dout . error`. The output and the
    weights are each rounded once, independently and with a standard deviation of 0.42 half units
    in the last place, so that gradient's is 0.6 of `sizes`. Random signs carry it to the inputs,
    and 4 times their RMS is then over 6 standard deviations.
    """
    out, lse = expected
    sizes = torch.finfo(dout.dtype).eps / 2 * (out.detach() * dout).norm(dim=-1)
    sizes = sizes if sizes.ndim == 2 else sizes.mT
    options = {"retain_graph": True, "materialize_grads": True}
    signed = (sizes * torch.randn_like(sizes).sign() for _ in range(probes))
    samples = [torch.autograd.grad(lse, leaves, drift, **options) for drift in signed]
    return [4 * torch.stack(part).square().mean(0).sqrt() for part in zip(*samples, strict=True)]

"""Native Sparse Attention: three grouped-query attentions, and the gates that mix them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsa_kernels.gqa.blocks import choose_blocks
from dsa_kernels.gqa.call import GqaCall
from dsa_kernels.gqa.gates import gated_sum
from dsa_kernels.gqa.ops import gqa_sparse_attention
from dsa_kernels.gqa.selected import attend_to_blocks
from dsa_kernels.runtime import checks

Compressor = Callable[[Tensor], Tensor]

_RUN = 64  # compressed rows that one index names, which keeps their lists short


class _Aligned(NamedTuple):
    """Where items go so that each sequence starts at a multiple of `size`."""

    first: Tensor  # int32 [T]: the first run of `size` places in each item's sequence
    places: Tensor  # int32 [T]
    sequences: Tensor  # [T]
    starts: Tensor  # int32 [B + 1]: `first`, by sequence
    runs: int  # a bound that needs no value from the device
    size: int

    def spread(self, rows: Tensor) -> Tensor:
        spread = rows.new_zeros((self.runs * self.size, *rows.shape[1:]))
        return spread.index_copy(0, self.places.long(), rows)


def native_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    block: int = 64,
    blocks: int = 16,
    window: int = 512,
    compress: tuple[Compressor, Compressor] | None = None,
    implementation: str | None = None,
) -> Tensor:
    """Causal attention to compressed blocks, to the best blocks whole, and to the latest tokens.

    Returns [T, H, D], which is differentiable in `q`, `k`, `v`, `gates` and through `compress`.

    Args:
        q, k, v: [T, H, D] and twice [T, G, D], as in `gqa_sparse_attention`.
        gates: [T, H, 3], the factors of the compressed, selected and window results.
        cu_seqlens: int32 [B + 1], from 0. Rows past its end are padding, and give zeros.
        scale: multiplies the logits; `D ** -0.5` by default.
        block, blocks: each KV head selects this many blocks of this many tokens.
        window: how many of the latest tokens a query sees, its own included.
        compress: for keys and for values, a map from [N, block, G, D] to [N, G, D]. The default
            is the mean.
    """
    device = checks.leading("q", q, (None, None, None), checks.FLOATS)
    tokens, heads, width = q.shape
    checks.tensor("k", k, (tokens, None, width), (q.dtype,), device)
    checks.tensor("v", v, k.shape, (q.dtype,), device)
    checks.tensor("gates", gates, (tokens, heads, 3), checks.FLOATS, device)
    checks.totals("cu_seqlens", cu_seqlens, checks.INT32, device)
    for name, value, least in (("block", block, 1), ("blocks", blocks, 3), ("window", window, 0)):
        checks.at_least(name, value, least)
    scale = width**-0.5 if scale is None else checks.real("scale", scale)
    attend = functools.partial(gqa_sparse_attention, q, scale=scale, implementation=implementation)

    bounds = functional.pad(cu_seqlens[1:], (1, 0)).clamp(0, tokens).cummax(0).values
    rows = _aligned(bounds, tokens, block)
    is_real = rows.sequences < len(bounds) - 1
    seen = (rows.places - rows.first * block + 1) * is_real
    k_blocks, v_blocks = (rows.spread(x).unflatten(0, (-1, block)) for x in (k, v))

    summaries = _aligned(rows.starts, rows.runs, _RUN)
    k_short, v_short = (
        summaries.spread(x.mean(1) if compress is None else compress[n](x).to(x.dtype))
        for n, x in enumerate((k_blocks, v_blocks))
    )
    first_run = summaries.starts[rows.sequences]
    runs = first_run[:, None] + _count(tokens // block // _RUN + 1, device)
    ends, lengths = first_run * _RUN + seen // block, (seen // block + _RUN - 1) // _RUN
    compressed, lse = attend(k_short, v_short, runs, lengths=lengths, block=_RUN, ends=ends)

    scored = q.detach(), k_short.detach(), lse.detach(), first_run * _RUN
    chosen = choose_blocks(*scored, (seen + block - 1) // block, scale, blocks, implementation)
    chosen = torch.where(chosen < 0, -1, chosen + rows.first[:, None, None])
    k_whole, v_whole = (x.view(rows.runs * block, 1, *k.shape[1:]) for x in (k_blocks, v_blocks))
    call = GqaCall(q, k_whole, v_whole, chosen, scale, block=block, ends=rows.places + 1)
    selected = attend_to_blocks(call, implementation)

    latest = _count(tokens, device)[:, None] - _count(min(window, tokens), device)
    recent, _ = attend(k, v, latest, lengths=seen.clamp(max=window))

    gates = gates.masked_fill(~is_real[:, None, None], 0)
    return gated_sum(compressed, selected, recent, gates, implementation)


def _aligned(bounds: Tensor, count: int, size: int) -> _Aligned:
    """Items past the last bound make one more sequence."""
    items = _count(count, bounds.device)
    sequences = torch.searchsorted(bounds[1:], items, right=True)
    starts = functional.pad(((bounds.diff() + size - 1) // size).cumsum(0), (1, 0)).int()
    first = starts[sequences]
    places = first * size + items - bounds[sequences]
    return _Aligned(first, places, sequences, starts, count // size + len(bounds), size)


def _count(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=device)

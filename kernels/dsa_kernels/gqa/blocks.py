"""Native Sparse Attention's choice of blocks, from the compressed attention's probabilities."""

from typing import Any

import torch
from torch import Tensor

from dsa_kernels.runtime import dispatch
from dsa_kernels.verdict import Unsupported, Verdict

_REFERENCE_VALUES = 1 << 24
_MOST_BLOCKS = _MOST_HEADS = 128


def runs_in_triton(q: Tensor, implementation: str | None, verdict: Verdict = True) -> bool:
    """Whether a step of Native Sparse Attention takes its Triton kernels, which serve all GPUs."""
    if q.dtype not in (torch.bfloat16, torch.float16):
        verdict = Unsupported(f"the queries are {q.dtype}, not BF16 or FP16")
    kernels = dict.fromkeys(("sm90", "portable"), lambda: verdict)
    chosen = dispatch.choose("native_sparse_attention", q.device, implementation, **kernels)
    return chosen != "reference" and q.numel() > 0


@torch.library.custom_op("dsa::choose_blocks", mutates_args=())
def choose_blocks(
    q: Tensor,
    keys: Tensor,
    lse: Tensor,
    starts: Tensor,
    counts: Tensor,
    scale: float,
    blocks: int,
    implementation: str | None,
) -> Tensor:
    """int32 [T, G, blocks]: the best of `counts[t]` blocks, whose keys begin at `starts[t]`.

    The first block and the last two always win. Any other scores its probabilities' sum over the
    KV head's query heads, with NaN as 0. Ties go to the lower index, and -1 pads.
    """
    out = q.new_full((len(q), keys.shape[1], blocks), -1, dtype=torch.int32)
    fits = blocks <= _MOST_BLOCKS and q.shape[1] <= _MOST_HEADS * keys.shape[1]
    verdict = fits or Unsupported("a KV head may have up to 128 blocks and 128 query heads")
    if runs_in_triton(q, implementation, verdict):
        kernels = dispatch.module("gqa", "portable.blocks")
        kernels.choose_blocks(q, keys, lse, starts, counts, scale, out)
    elif q.numel():
        _reference(q, keys, lse, starts, counts, scale, out)
    return out


@choose_blocks.register_fake
def _fake(*inputs: Any) -> Tensor:
    q, keys, *_, blocks, _ = inputs
    return q.new_empty((len(q), keys.shape[1], blocks), dtype=torch.int32)


def _reference(
    q: Tensor, keys: Tensor, lse: Tensor, starts: Tensor, counts: Tensor, scale: float, out: Tensor
) -> None:
    step, keys = max(_REFERENCE_VALUES // (len(keys) * q.shape[1]), 1), keys.double()
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        groups, lses = (x[rows].double().unflatten(1, (keys.shape[1], -1)) for x in (q, lse))
        logits = torch.einsum("tghd,ngd->tghn", groups, keys) * scale
        scores = (logits - lses[..., None]).exp_().sum(2).nan_to_num_(0)
        index = torch.arange(len(keys), device=q.device) - starts[rows, None, None]
        count = counts[rows, None, None]
        scores.masked_fill_((index == 0) | (index >= count - 2), torch.inf)
        scores.masked_fill_((index < 0) | (index >= count), -1)
        best, places = (x[..., : out.shape[2]] for x in scores.sort(descending=True, stable=True))
        out[rows, :, : best.shape[2]] = torch.where(best < 0, -1, places - starts[rows, None, None])

"""Lists each decoded token's best blocks in one launch, from scores that an engine computed.

Latency is the limit, so nothing is sorted: a block's place is the number of better ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_OWN, _STEP = 16, 256  # blocks that a program places, and that it compares them with at a time


def best_blocks(scores: Tensor, lengths: Tensor, each: int, block: int, out: Tensor) -> None:
    """`scores` is [G, T, blocks] and `out` [G, T, k]. A request has `each` of the T tokens.

    The best block comes first, and the earlier of two equal ones. NaN ranks last, and -1 pads.
    """
    (heads, tokens, blocks), k = scores.shape, out.shape[2]
    overlaps = scores.is_cuda and torch.cuda.get_device_capability(scores.device)[0] >= 9
    with torch.cuda.device_of(scores):
        dsa_best_blocks[tokens, heads, triton.cdiv(max(blocks, k), _OWN)](
            *(scores, *scores.stride()[:2], lengths, each, out, *out.stride()[:2]),
            *(block, k, _OWN, _STEP, overlaps),
            launch_pdl=overlaps,
        )


# Nothing is specialised on, so that this compiles once.
@triton.jit(do_not_specialize=list(range(8)))
def dsa_best_blocks(
    scores: tl.tensor, head_stride: int, token_stride: int, lengths: tl.tensor, each: int,
    out: tl.tensor, out_head_stride: int, out_token_stride: int,
    BLOCK: tl.constexpr, K: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, first = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2) * OWN
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    count = tl.cdiv(tl.load(lengths + token // each) - each + token % each + 1, BLOCK)
    row = scores + head * head_stride + token.to(tl.int64) * token_stride
    own = first + tl.arange(0, OWN)[:, None]
    score, ahead = _load(row, own, count), tl.zeros((OWN, STEP), tl.int32)
    for at in range(0, tl.where(first < count, count, 0), STEP):
        other = at + tl.arange(0, STEP)[None, :]
        rival = _load(row, other, count)
        ahead += ((rival > score) | (rival == score) & (other < own)).to(tl.int32)
    place = tl.where(own < count, tl.sum(ahead, 1, keep_dims=True), own)
    targets = out + head * out_head_stride + token * out_token_stride + place
    tl.store(targets, tl.where(own < count, own, -1), place < K)


@triton.jit
def _load(row: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    score = tl.load(row + index, index < count, -float("inf"))
    return tl.where(score == score, score, -float("inf"))

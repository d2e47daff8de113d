"""The online softmax over logits `[rows, keys]` in base 2, and the attention sink."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.0e38)  # a finite first peak keeps NaN out of rows without keys
NO_KEYS = tl.constexpr(float("-inf"))  # a masked logit, and the LSE of a row of them


@triton.jit
def online_softmax(logits: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """One step: the weights, the old sums' decay `[rows, 1]`, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(logits - new_peak[:, None])
    return weights, decay[:, None], new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def normalised(mixed: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The output, and the LSE as a natural logarithm."""
    return mixed * tl.where(total == 0, 0.0, 1 / total)[:, None], (peak + tl.log2(total)) * LN_2


@triton.jit
def share_of_keys(lse: tl.tensor, sink: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The part of the softmax's mass that the sink, which may be None, leaves to the keys."""
    share = tl.full(lse.shape, 1.0, tl.float32)
    if sink is not None:
        share = tl.where(lse == NO_KEYS, 0.0, tl.sigmoid(lse - tl.load(sink + head)))
    return share

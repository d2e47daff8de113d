"""The gradients of keys, values and the bias: a block takes keys with similar runs and walks them.

Every sum stays in one block, which makes the gradients the same on every run. Keys that no query
keeps end their sequence, and their blocks only write zeros. A query whose peak is not finite
is read as zeros, since it also meets keys that it drops.
"""

import triton.language as tl

from dsa_kernels.dynamic_mask.portable import common
from dsa_kernels.dynamic_mask.portable.plan import Plan
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads
from dsa_kernels.portable.softmax import LOG2_E, NO_KEYS

_NEVER = tl.constexpr(2**31 - 1)


@kernel(unaligned="")
def dsa_mask_backward_dkv(
    q: Heads, k: Heads, v: Heads, bias: tl.tensor, plan: Plan,
    keys: tl.int64, dense_queries: tl.int32, rule: tl.tuple, drop: tl.tuple,
    order: tl.tensor, spans: tl.tensor,
    out_grad: Heads, peaks: tl.tensor, baselines: tl.tensor, tokens: tl.int64,
    k_grad: tl.tensor, v_grad: tl.tensor, bias_grad: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr, SPAN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    PARTS: tl.constexpr = SPAN // KEYS
    key_head, tile = tl.program_id(0) % KEY_HEADS, tl.program_id(0) // KEY_HEADS
    span = spans + 4 * (tile // PARTS)
    slot = tl.load(span) + tile % PARTS * KEYS + tl.arange(0, KEYS)
    exists = slot < tl.load(span + 1)
    key = tl.load(order + key_head * keys + slot, exists, 0)
    entry = key_head * keys + key
    starts = tl.load(plan.run_starts + entry, exists, 0)
    ends = tl.load(plan.run_ends + entry, exists, 0)
    is_used = starts < ends
    key_rows = common.load_rows(common.locate(k, key, key_head), is_used, WIDTH, PADDED)
    values = common.load_rows(common.locate(v, key, key_head), is_used, WIDTH, PADDED)
    if not DENSE:
        offsets = tl.load(bias + entry, is_used, NO_KEYS)[:, None]

    key_sum = tl.zeros([KEYS, PADDED], tl.float32)
    value_sum = tl.zeros([KEYS, PADDED], tl.float32)
    bias_sum = tl.zeros([KEYS], tl.float32)
    # Each pass covers the runs that are open at `first`, so gaps between runs cost nothing.
    first = tl.min(tl.where(is_used, starts, _NEVER), 0)
    while first != _NEVER:
        stop = tl.max(tl.where(is_used & (starts <= first), ends, 0), 0)
        for step in tl.range(0, tl.cdiv(stop - first, QUERIES) * GROUP):
            head = key_head * GROUP + step % GROUP
            token = first + step // GROUP * QUERIES + tl.arange(0, QUERIES)
            inside = token < stop
            peak = tl.load(peaks + head * tokens + token, inside, 0.0)
            sound = inside & common.is_finite(peak)
            query = common.load_rows(common.locate(q, token, head), sound, WIDTH, PADDED)
            upstream = common.load_rows(common.locate(out_grad, token, head), sound, WIDTH, PADDED)
            baseline = tl.load(baselines + head * tokens + token, inside, 0.0)
            kept = (starts[:, None] <= token[None, :]) & (token[None, :] < ends[:, None])
            kept &= inside[None, :]
            if DENSE:
                pairs = entry[:, None] * dense_queries + token[None, :] % dense_queries
                offsets = tl.load(bias + pairs, kept, NO_KEYS).to(tl.float32)
                kept &= offsets != NO_KEYS

            logits, slope = common.capped(tl.dot(key_rows, tl.trans(query)), rule)
            weights = tl.where(kept, tl.exp2(logits + offsets * LOG2_E - peak[None, :]), 0.0)
            row = token[None, :].to(tl.int64) * HEADS + head
            retained = common.after_dropout(weights, drop, row, key[:, None])
            value_sum = tl.dot(retained.to(upstream.dtype), upstream, value_sum)
            weight_grad = tl.dot(values, tl.trans(upstream))
            logit_grad = tl.where(kept, retained * weight_grad - weights * baseline[None, :], 0.0)
            product_grad = tl.where(kept, logit_grad * slope, 0.0)
            key_sum = tl.dot(product_grad.to(query.dtype), query, key_sum)
            if DENSE:
                # One thread adds the group's heads in order.
                tl.atomic_add(bias_grad + pairs, logit_grad, kept, sem="relaxed")
            else:
                bias_sum += tl.sum(logit_grad, 1)
        first = tl.min(tl.where(is_used & (ends > stop), tl.maximum(starts, stop), _NEVER), 0)

    row_start = (key.to(tl.int64) * KEY_HEADS + key_head) * WIDTH
    common.store_rows(k_grad + row_start, key_sum * rule[0], exists, WIDTH)
    common.store_rows(v_grad + row_start, value_sum, exists, WIDTH)
    if not DENSE:
        tl.store(bias_grad + entry, bias_sum, exists)

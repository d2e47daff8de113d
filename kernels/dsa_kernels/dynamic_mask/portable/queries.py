"""The kernels in which a block takes one head of some queries and walks their span's list of keys.

A causal list holds at most `keep + SPAN` keys, the most important first. All but its last few are
kept by every query of the span, so the first loop is dense attention on gathered rows, without a
mask. Neighbouring blocks are the heads of a group, which find each other's rows in L2.

The second loop's keys meet zeros where a query drops them, and 0 x infinity is NaN. So there a
value that is not finite becomes 0, and the logits of the queries that keep its key become NaN.
"""

import triton
import triton.language as tl

from dsa_kernels.dynamic_mask.portable import common
from dsa_kernels.dynamic_mask.portable.plan import Plan
from dsa_kernels.portable.jit import kernel
from dsa_kernels.portable.rows import Heads
from dsa_kernels.portable.softmax import LOG2_E, LOWEST, NO_KEYS, normalised, online_softmax


@kernel(unaligned="")
def dsa_mask_attend(
    q: Heads, k: Heads, v: Heads, bias: tl.tensor, plan: Plan,
    keys: tl.int64, dense_queries: tl.int32, rule: tl.tuple, drop: tl.tuple,
    out: tl.tensor, lse: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr, SPAN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    head, token, exists, walk = _place(plan, HEADS, GROUP, SPAN, QUERIES)
    row = token.to(tl.int64) * HEADS + head
    query = common.load_rows(common.locate(q, token, head), exists, WIDTH, PADDED)
    source = (k, v, bias, plan, keys, dense_queries, head // GROUP, walk)

    peak = tl.full([QUERIES], LOWEST, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, PADDED], tl.float32)
    for masked in tl.static_range(2):
        first, last = _stretch(walk, masked, KEYS)
        for slot in tl.range(first, last, KEYS, num_stages=1 if masked else None):
            key, _, values, logits, _ = _score(
                query, token, exists, source, slot, rule, masked, WIDTH, DENSE, KEYS
            )
            if masked:
                values, logits = _without_faults(values, logits)
            weights, decay, peak, total = online_softmax(logits, peak, total)
            weights = common.after_dropout(weights, drop, row[:, None], key[None, :])
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay)

    mixed, row_lse = normalised(mixed, peak, total)
    common.store_rows(out + row * WIDTH, mixed, exists, WIDTH)
    tl.store(lse + row, row_lse, exists)


@kernel(unaligned="lse_grad")
def dsa_mask_backward_dq(
    q: Heads, k: Heads, v: Heads, bias: tl.tensor, plan: Plan,
    keys: tl.int64, dense_queries: tl.int32, rule: tl.tuple, drop: tl.tuple,
    out: tl.tensor, lse: tl.tensor, out_grad: Heads, lse_grad: tl.tensor,
    q_grad: tl.tensor, peaks: tl.tensor, baselines: tl.tensor, tokens: tl.int64,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    DENSE: tl.constexpr, SPAN: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves `peaks` and `baselines`, both [heads, tokens], for the keys' gradients.

    The peak is infinite for a query without keys, and NaN for one whose inputs are not finite.
    """
    head, token, exists, walk = _place(plan, HEADS, GROUP, SPAN, QUERIES)
    row = token.to(tl.int64) * HEADS + head
    row_lse = tl.load(lse + row, exists, NO_KEYS)
    has_keys = row_lse != NO_KEYS
    query = common.load_rows(common.locate(q, token, head), has_keys, WIDTH, PADDED)
    upstream = common.load_rows(common.locate(out_grad, token, head), has_keys, WIDTH, PADDED)
    result = common.load_rows(out + row * WIDTH, has_keys, WIDTH, PADDED)
    baseline = tl.sum(upstream.to(tl.float32) * result, 1) - tl.load(lse_grad + row, has_keys, 0.0)
    probe = 0 * baseline + tl.sum(0 * query.to(tl.float32), 1)
    peak = tl.where(has_keys, row_lse * LOG2_E + probe, float("inf"))
    tl.store(peaks + head * tokens + token, peak, exists)
    tl.store(baselines + head * tokens + token, baseline, exists)
    source = (k, v, bias, plan, keys, dense_queries, head // GROUP, walk)

    gradient = tl.zeros([QUERIES, PADDED], tl.float32)
    for masked in tl.static_range(2):
        first, last = _stretch(walk, masked, KEYS)
        for slot in tl.range(first, last, KEYS, num_stages=1 if masked else None):
            key, key_rows, values, logits, slope = _score(
                query, token, exists, source, slot, rule, masked, WIDTH, DENSE, KEYS
            )
            weight_grad = tl.dot(upstream, tl.trans(values))
            weight_grad = common.after_dropout(weight_grad, drop, row[:, None], key[None, :])
            logit_grad = tl.exp2(logits - peak[:, None]) * (weight_grad - baseline[:, None])
            logit_grad *= slope
            if masked or DENSE:
                logit_grad = tl.where(logits == NO_KEYS, 0.0, logit_grad)
            if masked:
                key_rows = tl.where(common.is_finite(key_rows), key_rows, tl.zeros_like(key_rows))
            gradient = tl.dot(logit_grad.to(key_rows.dtype), key_rows, gradient)
    common.store_rows(q_grad + row * WIDTH, gradient * rule[0], exists, WIDTH)


@triton.jit
def _without_faults(values: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """Repairing every tile, with no branch, makes the kernel 3% slower."""
    finite = common.is_finite(values)
    if tl.min(finite.to(tl.int32)) == 0:
        values = tl.where(finite, values, tl.zeros_like(values))
        faulty = tl.min(finite.to(tl.int32), 1) == 0
        logits = tl.where(faulty[None, :] & (logits != NO_KEYS), float("nan"), logits)
    return values, logits


@triton.jit
def _place(
    plan: Plan, HEADS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The block's head, queries and walk. Late spans have the longest lists, so they go first."""
    PARTS: tl.constexpr = SPAN // QUERIES
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    head, part, span = block % HEADS, block // HEADS % PARTS, block // (HEADS * PARTS)
    first = tl.load(plan.spans + 4 * span) + part * QUERIES
    stop = tl.load(plan.spans + 4 * span + 1)
    walk = plan.walks + 3 * (head // GROUP * (tl.num_programs(0) // (HEADS * PARTS)) + span)
    length = tl.where(first < stop, tl.load(walk + 2).to(tl.int32), 0)
    unmasked = tl.minimum(tl.load(walk + 1).to(tl.int32), length)
    token = first + tl.arange(0, QUERIES)
    return head, token, token < stop, (plan.lists + tl.load(walk), unmasked, length)


@triton.jit
def _stretch(walk: tl.tuple, MASKED: tl.constexpr, KEYS: tl.constexpr) -> tl.tuple:
    """The slots of the whole tiles that need no mask, or the rest."""
    middle = walk[1] // KEYS * KEYS
    return (middle, walk[2]) if MASKED else (0, middle)


@triton.jit
def _score(
    query: tl.tensor, token: tl.tensor, exists: tl.tensor, source: tl.tuple, first_slot: tl.tensor,
    rule: tl.tuple, MASKED: tl.constexpr, WIDTH: tl.constexpr, DENSE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Gather a tile of keys; return them, their rows, their values, the logits and their slope."""
    k, v, bias, plan = source[0], source[1], source[2], source[3]
    keys, dense_queries, key_head, walk = source[4], source[5], source[6], source[7]
    slot = first_slot + tl.arange(0, KEYS)
    listed = slot < walk[2] if MASKED else tl.full([KEYS], True, tl.int1)
    key = tl.load(walk[0] + slot, listed, 0)
    key_rows = common.load_rows(common.locate(k, key, key_head), listed, WIDTH, query.shape[1])
    values = common.load_rows(common.locate(v, key, key_head), listed, WIDTH, query.shape[1])
    entry = key_head * keys + key
    if DENSE:
        pairs = bias + entry[None, :] * dense_queries + token[:, None] % dense_queries
        offsets = tl.load(pairs, exists[:, None] & listed[None, :], NO_KEYS).to(tl.float32)
    else:
        offsets = tl.load(bias + entry, listed, NO_KEYS)[None, :]
    logits, slope = common.capped(tl.dot(query, tl.trans(key_rows)), rule)
    logits += offsets * LOG2_E
    if DENSE:
        logits = tl.where(offsets == NO_KEYS, NO_KEYS, logits)
    elif MASKED:
        starts = tl.load(plan.run_starts + entry, listed, 0)
        ends = tl.load(plan.run_ends + entry, listed, 0)
        kept = (starts[None, :] <= token[:, None]) & (token[:, None] < ends[None, :])
        logits = tl.where(kept, logits, NO_KEYS)
    return key, key_rows, values, logits, slope

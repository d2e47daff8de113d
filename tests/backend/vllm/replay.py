"""A converted model in transformers, made to round to FP8 the way that an engine did.

A value on the edge between two FP8 codes may go either way, and change a selection and all that
follows. So the oracle checks that each of the engine's selections and cached rows is one that
rounding allows, and then goes on with it. Every token must then agree closely.
"""

import contextlib
import pickle
from unittest import mock

import torch

from dsa_backend.models.converted.attention import SparsePass
from dsa_kv_cache import quantize_index_queries

_NOISE = 1e-5  # of FP32 arithmetic, relative to a row's largest value


def read_trace(*paths):
    """The positions, queries, selections, keys and values that `cpu_converted` noted."""
    records = []
    for path in paths:
        with path.open("rb") as trace, contextlib.suppress(EOFError):
            while True:
                records.append(map(torch.from_numpy, pickle.load(trace)))
    return [torch.cat(field) for field in zip(*records, strict=True)]


@contextlib.contextmanager
def replaying(trace, fp8_cache=False):
    """Yield a list that gains the layer and position of each selection that is not a top-k."""
    positions, queries, selections, keys, values = trace
    wrong, latest = [], {}

    def attend(_, module, hidden, angles, cache):
        q, k, v = module.project(hidden, angles)
        tokens = torch.arange(len(q))
        # Of the rows at a token's position, in any layer and request, its own has its query.
        distances = torch.cdist(q[:, 0].double(), queries.double())
        rows = distances.masked_fill(positions != tokens[:, None], torch.inf).argmin(1)
        seen = (selections[rows, :, None] == tokens).sum(1)
        if module.indexer is not None:
            inputs = module.indexer(hidden, angles)
            latest["bounds"] = score_bounds(inputs.q, inputs.keys, inputs.weights)
        is_right = is_top_k(
            seen, tokens <= tokens[:, None], *latest["bounds"], module.config.index_topk
        )
        wrong.extend((module.layer_idx, int(token)) for token in tokens[~is_right])
        if fp8_cache:
            k, v = _checked_codes(keys[rows], k), _checked_codes(values[rows], v)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen.bool(), scale=module.scaling, enable_gqa=True
        ).transpose(0, 1)

    with mock.patch.object(SparsePass, "attend", attend):
        yield wrong


def nudged(rows):
    nudge = _NOISE * rows.abs().amax(-1, keepdim=True)
    return rows - nudge, rows + nudge


def _index_values(rows, first_rounding=torch.clone):
    """The middle of what each value may be quantised to, and how far it may be from that."""
    pairs = (quantize_index_queries(first_rounding(x)) for x in nudged(rows))
    low, high = (codes.double() * scales[..., None] for codes, scales in pairs)
    return (low + high) / 2, (high - low).abs() / 2


def score_bounds(q, keys, weights, round_keys=torch.clone):
    """The least and the most that each score may be, once queries and keys are in FP8."""
    (q, q_doubt), (keys, key_doubt) = _index_values(q), _index_values(keys[:, None], round_keys)
    keys, key_doubt, weights = keys[:, 0].T, key_doubt[:, 0].T, weights.double()[..., None]
    scores = ((q @ keys).relu() * weights).sum(1)
    doubt = ((q_doubt @ (keys.abs() + key_doubt) + q.abs() @ key_doubt) * weights.abs()).sum(1)
    doubt += _NOISE * scores.abs().amax(1, keepdim=True)
    return scores - doubt, scores + doubt


def is_top_k(seen, visible, low, high, k):
    """`seen` counts how often each query selected each key."""
    is_whole = (seen <= visible).all(1) & (seen.sum(1) == visible.sum(1).clamp(max=k))
    worst_kept = high.masked_fill(seen == 0, torch.inf).amin(1)
    best_dropped = low.masked_fill((seen > 0) | ~visible, -torch.inf).amax(1)
    return is_whole & (worst_kept >= best_dropped)


def _checked_codes(cached, exact):
    low, high = (x.to(torch.float8_e4m3fn).float() for x in nudged(exact))
    assert ((low <= cached) & (cached <= high)).all(), "the cache holds other values"
    return cached

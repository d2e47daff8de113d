"""The smallest faults that the comparison with transformers must notice, each as a patch."""

from unittest import mock

import dsa_kernels
from dsa_backend import serving
from dsa_kernels import formats


def one_key():
    """The first query that has a choice takes one key that it should have dropped."""
    stock, pending = dsa_kernels.paged_indexer_topk, [True]

    def select(q, pages, weights, table, requests, ends, k, **options):
        selection = stock(q, pages, weights, table, requests, ends, k, **options)
        if ends[-1] > k and pending and pending.pop():
            selection.indices[-1, 0] = min(
                set(range(ends[-1])) - set(selection.indices[-1].tolist())
            )
        return selection

    return mock.patch.object(dsa_kernels, "paged_indexer_topk", select)


def one_code():
    """One layer caches one value of the first token as the next FP8 code."""
    stock, pending = serving.attend_latent, [True]

    def attend(segments, q, pages, *rest, **options):
        if pending and pending.pop():
            cache, table = pages, segments[0].block_table
            if windows := options.get("windows"):
                cache, table = windows[0].pages, windows[0].block_table
            formats.planes(cache)[0][table[0, 0], 0, 0] ^= 1
        return stock(segments, q, pages, *rest, **options)

    return mock.patch.object(serving, "attend_latent", attend)


def one_token():
    """One layer's attention for one token is 1% too large."""
    stock, pending = dsa_kernels.paged_sparse_attention, [True]

    def attend(*arguments, **options):
        out, lse = stock(*arguments, **options)
        if pending and pending.pop():
            out[5] *= 1.01
        return out, lse

    return mock.patch.object(dsa_kernels, "paged_sparse_attention", attend)


def scale():
    """The softmax's scale is 0.1% too large."""
    stock = dsa_kernels.paged_sparse_attention

    def attend(q, pages, indices, scale, *rest, **options):
        return stock(q, pages, indices, scale * 1.001, *rest, **options)

    return mock.patch.object(dsa_kernels, "paged_sparse_attention", attend)

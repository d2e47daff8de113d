"""Random indexer inputs, their layouts in memory, and an FP64 oracle that sorts whole rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_kernels import indexer_topk, paged_indexer_topk
from tests.kernels.compare import assert_same, assert_within
from tests.kernels.pools import after_rows, as_bytes, int32, pad_to_pages, scatter_pages

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
DTYPE_NAMES = {FP8: "fp8", BF16: "bf16"}


def sorted_top_k(scores, k):
    """The definition: a stable full sort, in which NaN marks what cannot be selected."""
    scores = torch.nn.functional.pad(scores.double(), (0, k), value=math.nan)
    # Adding 0 makes -0 into +0. An ascending sort puts NaN last, provided its sign is clear.
    values, order = (0.0 - scores).where(~scores.isnan(), math.nan).add(0.0).sort(stable=True)
    beyond = scores.shape[1]
    chosen = order[:, :k].where(~values[:, :k].isnan(), beyond).sort().values
    return int32(chosen.where(chosen < beyond, -1))


@dataclass
class Layout:
    operator: Callable
    arguments: dict
    origins: Tensor | int = 0  # the index of each query's position 0

    def as_positions(self, selection):
        indices = selection.indices
        return selection._replace(indices=(indices - self.origins).where(indices >= 0, indices))


@dataclass
class IndexerProblem:
    q: Tensor  # [T, heads, 128]
    weights: Tensor  # [T, heads]
    keys: Tensor  # [R, L, 128]; keys past a query's end are real, so that reading them shows
    scales: Tensor | None  # [R, L]
    requests: Tensor  # [T]
    ends: Tensor  # [T]
    exact: bool

    @classmethod
    def random(cls, ends, requests=None, *, heads=64, dtype=FP8, exact=True, length=None):
        """By default each query has a request of its own.

        Exact problems hold small integers times powers of two. Their scores need no rounding in
        any order of summation, even in the 13 bits of an FP8 tensor core, and often tie.
        """
        ends = int32(ends)
        requests = int32(torch.arange(len(ends)) if requests is None else requests)
        cache = int(requests.max()) + 1, length or int(ends.max()) + 3

        def values(*shape):
            if exact:
                return torch.randint(-2, 3, shape, dtype=torch.float32).to(dtype)
            return torch.randn(shape).to(dtype)

        if exact:
            weights = torch.randint(-4, 5, (len(ends), heads)) / 256
            scales = (1 << torch.randint(0, 3, cache)) / 2
        else:
            weights, scales = torch.randn(len(ends), heads) / 64, torch.rand(cache) + 0.5
        q, keys = values(len(ends), heads, 128), values(*cache, 128)
        return cls(q, weights, keys, scales if dtype == FP8 else None, requests, ends, exact)

    def rows(self, which):
        q = as_bytes(self.q)[which].view(self.q.dtype)
        parts = {name: getattr(self, name)[which] for name in ("weights", "requests", "ends")}
        return replace(self, q=q, **{name: part.clone() for name, part in parts.items()})

    def layout(self, name, **options):
        return getattr(self, name)(**options)

    def contiguous(self, offset=0):
        skipped = offset // (128 * self.keys.element_size())
        keys = after_rows(as_bytes(self.keys).flatten(0, 1), skipped).view(self.keys.dtype)
        starts = self.requests * self.keys.shape[1] + skipped
        arguments = {"q": self.q, "keys": keys, "weights": self.weights, "starts": starts}
        arguments |= {"ends": starts + self.ends, "max_keys": self.keys.shape[1]}
        if self.scales is not None:
            arguments["key_scales"] = after_rows(self.scales.flatten(), skipped)
        return Layout(indexer_topk, arguments, starts[:, None])

    def paged(self, page=64, gap=0, offset=0):
        pages, dtype = pad_to_pages(as_bytes(self.keys), page), self.keys.dtype
        if dtype == FP8:
            scales = pad_to_pages(as_bytes(self.scales[:, :, None]), page)
            planar = torch.cat([pages.flatten(2), scales.flatten(2)], 2)
            pages, dtype = planar.unflatten(2, (page, 132)), torch.uint8
        pool, table = scatter_pages(pages, dtype, gap=gap, offset=offset)
        arguments = {"q": self.q, "pages": pool, "weights": self.weights, "block_table": table}
        arguments |= {"requests": self.requests.clone(), "ends": self.ends.clone()}
        return Layout(paged_indexer_topk, arguments)

    def oracle(self):
        """Return FP64 scores [T, L], NaN where hidden, and the size of the numbers behind each."""
        length, heads = self.keys.shape[1], self.q.shape[1]
        q, weights = self.q.double(), self.weights.double()
        scores = torch.empty(len(q), length, dtype=torch.float64)
        sizes = torch.empty_like(scores)
        query_sizes = (q.norm(dim=2) * weights).norm(dim=1, keepdim=True)
        step = max(1, (1 << (27 if q.is_cuda else 22)) // (heads * length))
        for request in self.requests.unique().tolist():
            keys = self.keys[request].double()
            scales = 1.0 if self.scales is None else self.scales[request].double()
            key_sizes = keys.norm(dim=1) * scales
            for rows in (self.requests == request).nonzero().flatten().split(step):
                products = (q[rows] @ keys.T).relu_()
                scores[rows] = (weights[rows, None] @ products)[:, 0] * scales
                sizes[rows] = query_sizes[rows] * key_sizes
        return scores.where(torch.arange(length) < self.ends[:, None], math.nan), sizes

    def check(self, selection, target, hidden=None):
        """Compare with the oracle. `hidden` [T, L] marks further keys that must not be seen."""
        __tracebackhide__ = True
        scores, sizes = self.oracle()
        if hidden is not None:
            scores = scores.masked_fill(hidden, math.nan)
        best = sorted_top_k(scores, selection.indices.shape[1])
        if self.exact:
            assert_same("indices", selection.indices, best)
            tolerance = torch.zeros_like(scores)
        else:
            tolerance = _allowance(self.q.dtype, target, scores, sizes).nan_to_num(0)
            _check_near_best(selection.indices, best, scores, tolerance)
        if selection.scores is not None:
            _check_statistics(selection, scores, tolerance)


def _allowance(dtype, target, scores, sizes):
    """Each of a product's 128 terms can lose one last place of the sum that takes it.

    Independent losses stay under 8 places of |q| |k|. The reference sums in FP64 and rounds once.
    Only Ada's and Hopper's tensor cores sum FP8 products in 13 bits; the others keep FP32's, less
    truncation, and so do the emulator and the interpreter.
    """
    if target.name == "reference":
        return 8 * 2**-51 * sizes + (dtype != torch.float64) * 2**-24 * scores.abs()
    short_sums = target.name == "sm90" or (
        target.name == "portable" and torch.cuda.get_device_capability() in ((8, 9), (9, 0))
    )
    return 8 * (2**-13 if short_sums and dtype == FP8 else 2**-22) * sizes


def _check_near_best(indices, best, scores, tolerance):
    __tracebackhide__ = True
    length, used = scores.shape[1], best >= 0
    assert_same("padding", indices.clamp(max=0), best.clamp(max=0))
    assert_same("indices in range", indices, indices.clamp(max=length - 1))
    assert_same("ascending order", (indices.diff() > 0) & used[:, 1:], used[:, 1:])
    slots = indices.long().where(used, length)
    chosen = torch.zeros(len(scores), length + 1, dtype=torch.bool).scatter_(1, slots, True)[:, :-1]
    assert_same("hidden keys chosen", chosen & scores.isnan(), torch.zeros_like(chosen))
    worst_chosen = (scores + tolerance).where(chosen, math.inf).amin(1, keepdim=True)
    missed = (scores - tolerance - worst_chosen).where(~chosen, 0).nan_to_num(0).clamp(min=0)
    assert_within("lead of a dropped key over a chosen one", missed, torch.zeros_like(missed), 0)


def _check_statistics(selection, scores, tolerance):
    __tracebackhide__ = True
    used, slots = selection.indices >= 0, selection.indices.long().clamp(min=0)
    chosen = scores.gather(1, slots).where(used, -math.inf)
    assert_within("scores", selection.scores, chosen, tolerance.gather(1, slots))

    # FP32 sums of many terms, and exponents that carry the rounding of the largest score.
    rounding = 2**-16 + 2**-21 * scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    softmax = selection.scores.double().softmax(1).where(used, 0)
    assert_within("softmax", selection.softmax, softmax, softmax * rounding + 2**-126 * used)
    lse = scores.where(~scores.isnan(), -math.inf).logsumexp(1)
    assert_within("lse", selection.lse, lse, tolerance.amax(1) + rounding[:, 0])

"""Random attention inputs, their layouts in memory, and an FP64 oracle with a plain softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsa_kernels import Window, paged_sparse_attention, sparse_attention
from tests.kernels.compare import assert_within
from tests.kernels.pools import after_rows, as_bytes, int32, pad_to_pages, scatter_pages


@dataclass
class Layout:
    operator: Callable
    arguments: dict


def fp8_rows(codes, scales, rope):
    """Return 656-byte rows, and the BF16 rows that they stand for."""
    latent = codes.float() * scales.repeat_interleave(128, -1)
    stored = torch.cat([as_bytes(part) for part in (codes, scales, rope)], -1)
    return stored, torch.cat([latent.bfloat16(), rope], -1)


def planar_rows(codes, exponents, rope):
    """Return 584-byte rows, with their scales still beside them, and the BF16 rows."""
    latent = codes.float() * powers_of_two(exponents).repeat_interleave(64, -1)
    scales = torch.nn.functional.pad(exponents + 127, (0, 1), value=0xFF).to(torch.uint8)
    stored = torch.cat([as_bytes(part) for part in (codes, rope, scales)], -1)
    return stored, torch.cat([latent.bfloat16(), rope], -1)


def random_rows(*shape, cache, width=576, dtype=torch.bfloat16, exponents=(-7, -5)):
    """`cache` is "fp8", "planar", which is always 512 wide, or anything else for plain rows."""
    if cache not in ("fp8", "planar"):
        rows = torch.randn(*shape, width).to(dtype)
        return rows, rows
    codes = (torch.randn(*shape, 512) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    if cache == "planar":
        powers = torch.randint(exponents[0], exponents[1] + 1, (*shape, 7))
        return planar_rows(codes[..., :448], powers, torch.randn(*shape, 64).bfloat16())
    scales = powers_of_two(torch.randint(exponents[0], exponents[1] + 1, (*shape, 4)))
    rope = torch.randn(*shape, 64) if width == 576 else torch.full((*shape, 64), math.nan)
    stored, rows = fp8_rows(codes, scales, rope.bfloat16())
    return stored, rows[..., :width]


def powers_of_two(exponents):
    return int32((exponents + 127) << 23).view(torch.float32)


def random_lists(queries, length, k, pattern="uniform"):
    """Ascending lists: independent, about 80% shared between neighbours, or disjoint from them."""
    scores = torch.randn(queries, length)
    if pattern == "shared":
        scores += 6 * torch.randn(queries // 50 + 1, length)[torch.arange(queries) // 50]
    elif pattern == "disjoint":
        groups = length // k
        scores -= 99 * (torch.arange(length) % groups != torch.arange(queries)[:, None] % groups)
    return int32(scores.topk(k).indices.sort().values)


@dataclass
class AttentionProblem:
    q: Tensor  # [T, heads, width]
    stored: Tensor  # [R, L, width, 656 or 584]
    rows: Tensor  # [R, L, width]: the values of `stored`
    requests: Tensor  # [T]
    indices: Tensor  # [T, K] positions within the request
    lengths: Tensor | None = None
    sink: Tensor | None = None
    scale: float = 0.07

    @classmethod
    def random(cls, requests, heads, k, *, length=None, pattern="uniform", **row_options):
        """`requests` is each query's request, or a number of queries with one request each."""
        requests = int32(torch.arange(requests) if isinstance(requests, int) else requests)
        length = length or (k // 128 + 1) * 256
        stored, rows = random_rows(int(requests.max()) + 1, length, **row_options)
        q = torch.randn(len(requests), heads, rows.shape[2]).to(rows.dtype)
        return cls(q, stored, rows, requests, random_lists(len(requests), length, k, pattern))

    def queries(self, which):
        lengths = None if self.lengths is None else self.lengths[which].clone()
        parts = {name: getattr(self, name)[which].clone() for name in ("q", "requests", "indices")}
        return replace(self, lengths=lengths, **parts)

    def counted(self):
        """Return which slots count, and their rows in the flattened cache."""
        length = self.rows.shape[1]
        counts = (self.indices >= 0) & (self.indices < length)
        if self.lengths is not None:
            counts &= torch.arange(self.indices.shape[1]) < self.lengths[:, None]
        return counts, (self.indices.long() + self.requests[:, None] * length).where(counts, 0)

    def poisoned_bytes(self):
        """The cache with 0xFF in every byte of every row that no index names."""
        counts, rows = self.counted()
        unused = torch.ones(self.rows.shape[:2], dtype=torch.bool)
        unused.view(-1)[rows[counts]] = False
        return as_bytes(self.stored).masked_fill(unused[:, :, None], 0xFF)

    def layout(self, name, **options):
        return getattr(self, name)(**options)

    def contiguous(self, offset=0):
        memory, length = self.poisoned_bytes().flatten(0, 1), self.rows.shape[1]
        skipped = offset // memory.shape[1]
        kv = after_rows(memory, skipped).view(self.stored.dtype)
        positions = self.indices.long()
        inside = positions + self.requests[:, None] * length + skipped
        outside = (positions - length + len(kv)).clamp(max=2**31 - 1)
        indices = positions.where(positions < 0, inside.where(positions < length, outside))
        return Layout(sparse_attention, self._arguments(kv=kv, indices=int32(indices)))

    def paged(self, page=64, gap=0, offset=0):
        assert self.rows.shape[1] % page == 0
        pages = pad_to_pages(self.poisoned_bytes(), page)
        if self.stored.shape[2] == 584:
            planes = [plane.flatten(2) for plane in pages.split([576, 8], 3)]
            pages = torch.cat(planes, 2).view(pages.shape)
        pool, table = scatter_pages(pages, self.stored.dtype, gap=gap, offset=offset)
        lists = {"indices": self.indices.clone(), "requests": self.requests.clone()}
        arguments = self._arguments(pages=pool, block_table=table, **lists)
        return Layout(paged_sparse_attention, arguments)

    def _arguments(self, **more):
        return {"q": self.q, "scale": self.scale, "lengths": self.lengths, "sink": self.sink} | more

    def oracle(self, which=slice(None)):
        """Return FP64 `(out, lse, weights, keys)`, differentiable in `q`, `rows` and `sink`."""
        counts, rows = (part[which] for part in self.counted())
        keys = self.rows.flatten(0, 1)[rows].double().where(counts[:, :, None], 0)
        empty = ~counts.any(1)[:, None, None]
        logits = self.scale * torch.einsum("thd,tkd->thk", self.q[which].double(), keys)
        logits = logits.where(counts[:, None] | empty, -math.inf)
        lse = logits.logsumexp(2, keepdim=True)
        total = lse if self.sink is None else torch.logaddexp(lse, self.sink.double()[:, None])
        weights = (logits - total).exp()
        return weights @ keys[:, :, :512], lse.where(~empty, -math.inf)[:, :, 0], weights, keys

    def check(self, result):
        __tracebackhide__ = True
        step = max(1, (1 << (17 if self.q.is_cuda else 12)) // self.indices.shape[1])
        parts = [self._bounds(slice(at, at + step)) for at in range(0, len(self.q), step)]
        out, out_tolerance, lse, lse_tolerance = map(torch.cat, zip(*parts, strict=True))
        assert_within("lse [query, head]", result[1], lse, lse_tolerance)
        assert_within("out [query, head, channel]", result[0], out, out_tolerance)

    def _bounds(self, which):
        out, lse, weights, keys = self.oracle(which)
        rounding = torch.finfo(self.q.dtype).eps / 2
        accumulation = 2**-53 if self.q.dtype == torch.float64 else 2**-24
        # A logit is 36 truncating tensor-core additions, each smaller than the sum of |terms|.
        terms = (self.q[which].double().abs() @ keys.abs().mT).amax(2) * abs(self.scale)
        lse_tolerance = accumulation * (36 * terms + 8 * lse.abs().nan_to_num(0, 0) + 128)
        # The result is rounded, and so is each weight before it meets its value. The weights'
        # errors are independent, with a standard deviation under half of `rounding`.
        values = keys[:, :, :512]
        spread = (weights.square() @ values.square()).sqrt()
        out_tolerance = rounding * (2 * out.abs() + 4 * spread) + 2**-100
        out_tolerance += 2 * lse_tolerance[:, :, None] * (weights @ values.abs())
        return out, out_tolerance, lse, lse_tolerance


@dataclass
class WindowProblem:
    """DeepSeek-V4's attention. To the oracle, the window is more rows and more indices."""

    selected: AttentionProblem
    stored: Tensor  # [R, L, ...]: the window's cache
    rows: Tensor
    ends: Tensor  # [T]
    size: int

    @classmethod
    def random(cls, requests, heads, k, size=128, *, length=None, pattern="uniform", **row_options):
        """The arguments of `AttentionProblem.random`, with a sink; `k` may be 0."""
        row_options = {"width": 512} | row_options
        lists = {"length": length, "pattern": pattern}
        selected = AttentionProblem.random(requests, heads, k, **lists, **row_options)
        selected.sink = torch.randn(heads) + 4
        stored, rows = random_rows(len(selected.rows), (size // 128 + 1) * 256, **row_options)
        ends = int32(torch.randint(rows.shape[1] + 1, selected.requests.shape))
        return cls(selected, stored, rows, ends, size)

    def recent(self):
        """The window alone, as lists."""
        positions = self.ends.long()[:, None] - self.size + torch.arange(self.size)
        indices = int32(positions.clamp(min=-1))
        return replace(
            self.selected, stored=self.stored, rows=self.rows, indices=indices, lengths=None
        )

    def paged(self, page=64, window_page=64, **pool_options):
        layout = self.selected.paged(page, **pool_options)
        second = self.recent().paged(window_page, **pool_options).arguments
        window = Window(second["pages"], second["block_table"], self.ends.clone(), self.size)
        return Layout(layout.operator, layout.arguments | {"window": window})

    def check(self, result):
        __tracebackhide__ = True
        first, second = self.selected, self.recent()
        lists = [
            first.indices.where(first.counted()[0], -1),
            (second.indices + first.rows.shape[1]).where(second.counted()[0], -1),
        ]
        rows = torch.cat([first.rows, second.rows], 1)
        replace(first, rows=rows, indices=torch.cat(lists, 1), lengths=None).check(result)

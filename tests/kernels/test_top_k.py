"""`top_k` against a stable full sort."""

import math

import pytest
import torch
from hypothesis import strategies as st

from dsa_kernels import top_k
from dsa_kernels.jit import driver
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import sorted_top_k
from tests.kernels.pools import every_other, int32, misaligned, with_row_stride
from tests.properties import for_all, sizes

K = 2048
small, large, memcheck = pytest.mark.small, pytest.mark.large, pytest.mark.memcheck
interpreted = pytest.mark.interpreted


def expected(scores, lengths, k):
    visible = torch.arange(scores.shape[1]) < lengths[:, None]
    return sorted_top_k(scores.double().where(visible, math.nan), k)


def check(target, scores, lengths=None, k=K):
    __tracebackhide__ = True
    lengths = int32([scores.shape[1]] * len(scores) if lengths is None else lengths)
    indices = target.top_k(scores, lengths, k)
    assert_same("indices [row, slot]", indices, expected(scores, lengths, k))
    return indices


def pick(values, width):
    return torch.tensor(values)[torch.randint(len(values), (width,))]


def from_bits(low, high, width):
    return int32(torch.randint(low, high, (width,))).view(torch.float32)


def sprinkled(value, count, background):
    return background.index_fill(0, torch.randperm(len(background))[:count], value)


AWKWARD_ROWS = {
    "normal": torch.randn,
    "rising": lambda n: torch.arange(n) - n / 2,
    "falling": lambda n: n / 2 - torch.arange(n),
    "constant": lambda n: torch.full((n,), -3.5),
    "crowded": lambda n: 1 + 0.245 * torch.rand(n),
    "differing in the last bits": lambda n: from_bits(0x3F800000, 0x3F800010, n),
    "any bit pattern": lambda n: from_bits(-(2**31), 2**31, n),
    "denormal": lambda n: from_bits(0, 4000, n) * pick([-1.0, 1.0], n),
    "few values": lambda n: pick([-1.0, -0.0, 0.0, 2.0], n),
    "rising steps": lambda n: (torch.arange(n) // 1500).float(),
    "periodic peaks": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 256 == 0),
    "a peak in every 8": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 8 == 3),
    "a peak in every 64": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 64 == 3),
    "periodic troughs": lambda n: torch.randn(n) - 9 * (torch.arange(n) % 4 == 0),
    "high in even columns": lambda n: torch.randn(n) + 9 * (torch.arange(n) % 2 == 0),
    "one burst": lambda n: torch.randn(n) + 9 * ((torch.arange(n) - n // 3).abs() < 1100),
    "one outlier": lambda n: sprinkled(3e38, 1, 1e-3 * torch.randn(n)),
    "some +inf": lambda n: sprinkled(math.inf, 100, torch.randn(n)),
    "many +inf": lambda n: sprinkled(math.inf, 3000, torch.randn(n)),
    "mostly -inf": lambda n: sprinkled(1.0, 100, pick([-math.inf, math.nan], n)),
    "half NaN": lambda n: torch.randn(n) + pick([0.0, math.nan], n),
    "negative NaN": lambda n: sprinkled(-7.0, 30, from_bits(-(2**23) + 1, 0, n)),
    "only NaN": lambda n: torch.full((n,), math.nan),
}


@pytest.mark.parametrize(
    "width",
    [
        pytest.param(4096, marks=[small, memcheck]),
        pytest.param(16384, marks=interpreted),
        pytest.param(40000, marks=[small, memcheck]),
        131072,
        pytest.param(300000, marks=large),
        pytest.param(2**20, marks=large),
        pytest.param(2**20 + 4096, marks=large),
    ],
)
def test_awkward_distributions(target, width):
    scores = torch.stack([make(width) for make in AWKWARD_ROWS.values()])
    lengths = int32([width] * len(scores))
    wrong = (target.top_k(scores, lengths, K) != expected(scores, lengths, K)).sum(1).tolist()
    wrong_slots = {name: count for name, count in zip(AWKWARD_ROWS, wrong, strict=True) if count}
    assert not wrong_slots, f"wrong slots by row: {wrong_slots}"


@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize(
    ("blocks", "width"),
    [pytest.param(8, 36000, marks=[small, memcheck]), (8, 131072), (8, 140000), (4, 50000)],
)
def test_rows_that_a_cluster_shares(target, monkeypatch, blocks, width):
    makers = [lambda n: (torch.randn(n) * 40).round(), *AWKWARD_ROWS.values()]
    scores = torch.stack([make(width) for make in makers[: target.sized(gpu=99, cpu=5)]])
    monkeypatch.setattr(driver, "multiprocessors", lambda device: blocks * len(scores))
    check(target, scores)
    lengths = torch.linspace(0, width - 1, len(scores))
    check(target, scores[:1].expand_as(scores), lengths, k=500)


@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize("width", [pytest.param(20000, marks=[small, memcheck]), 32768, 131072])
def test_best_scores_spread_evenly_among_a_clusters_threads(target, monkeypatch, width):
    """Then fewer than k scores may reach the least of the threads' maxima."""
    peaks = torch.stack([torch.arange(width) % period == 3 for period in (8, 16, 64)])
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 8 * len(peaks))
    check(target, torch.rand(peaks.shape) + 2 * peaks)


@pytest.mark.only("emulated", "sm90")
@pytest.mark.parametrize("width", [pytest.param(20000, marks=[small, memcheck]), 32768, 200000])
@pytest.mark.parametrize("resolution", [1e6, 300, 30, 5])
@pytest.mark.parametrize("k", [512, K])
def test_best_scores_in_any_number_of_groups(target, width, resolution, k):
    """The selector guesses that number. From row to row, the best share their groups less."""
    rows, group = target.sized(gpu=64, cpu=12), 8 if width <= 131072 else 64
    leaders = torch.arange(width) % group == 3
    scores = torch.randn(rows, width) + torch.linspace(0, 3, rows)[:, None] * leaders
    check(target, (scores * resolution).round(), k=k)


@small
@pytest.mark.parametrize("tied_groups", [40, 200, 400])
def test_ties_between_group_maxima_and_other_scores(target, tied_groups):
    """A tie may lead a group that the first round drops, and come second in one that it keeps."""
    peaks = torch.arange(1000, K, 50)[:, None]
    ranks = torch.rand(len(peaks), 2500).argsort()
    groups = torch.rand(*ranks.shape, 8) / 2
    groups[..., 2] += 2 * (ranks < peaks)
    groups[..., 5].masked_fill_(ranks < peaks + tied_groups, 1)
    check(target, groups.flatten(1))


@small
def test_scores_that_crowd_one_histogram_bin(target):
    check(target, 1 + 0.245 * torch.rand(33, 16512))


def test_many_long_rows(target):
    check(target, torch.randn(target.sized(gpu=64, cpu=8), 262144))


@small
@interpreted
def test_zeros_of_either_sign_tie_and_the_lowest_win(target):
    scores = pick([0.0, -0.0], 8192)
    positive = torch.randperm(8192)[:1000]
    scores[positive] = torch.rand(1000) + 0.1
    wanted = torch.cat([positive, (scores == 0).nonzero().flatten()[:1048]]).sort().values
    for run in range(target.sized(gpu=100, cpu=3, emulated=1)):
        assert_same(f"run {run}", target.top_k(scores[None], int32([8192]), K)[0], int32(wanted))


@small
@interpreted
def test_nan_is_never_chosen(target):
    scores = torch.full((1, 4096), math.nan)
    real = torch.randperm(4096)[:500].sort().values
    scores[0, real] = torch.randn(500)
    indices = check(target, scores)
    assert indices[0].tolist() == real.tolist() + [-1] * (K - 500)


@pytest.mark.parametrize(
    "longest",
    [
        pytest.param(4096, marks=[small, memcheck, interpreted]),
        16384,
        131072,
        pytest.param(2**20, marks=large),
    ],
)
@pytest.mark.parametrize("spare_columns", [0, 8])
def test_lengths_around_every_change_of_path(target, longest, spare_columns):
    edges = [2**power for power in range(5, 21) if 2**power <= longest]
    lengths = int32([0, 1] + [edge + step for edge in edges for step in (-1, 0, 1)])
    scores = torch.randn(len(lengths), longest + spare_columns)
    scores[torch.arange(scores.shape[1]) >= lengths[:, None]] = math.inf
    check(target, scores, lengths)


@small
@memcheck
@pytest.mark.parametrize("width", [16384, 16392, 131072, 131080, 2**20, 2**20 + 8])
def test_one_row_at_each_end_of_a_size_class(target, width):
    check(target, torch.randn(1, width).mul(64).round())


@small
@interpreted
def test_lengths_are_clamped(target):
    check(target, torch.randn(4, 512), [-(2**31), -1, 513, 2**31 - 1], k=100)


@small
@memcheck
@pytest.mark.parametrize("k", [1, 7, 100, 512, 2047])
def test_any_k(target, k):
    check(target, torch.randn(3, 3000), [3000, k, 2500], k)


@pytest.mark.only("reference", "interpreted", "portable")
@interpreted
@pytest.mark.parametrize("k", [3, 2049, 9000])
def test_long_rows_with_any_k(target, k):
    check(target, torch.randn(2, 13000).mul(100).round(), [13000, 8193], k)


@small
@memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@interpreted
def test_half_precision_scores(target, dtype):
    any_bits = torch.randint(-(2**15), 2**15, (6000,), dtype=torch.int16).view(dtype)
    check(target, torch.stack([torch.randn(6000).to(dtype), any_bits]), [5001, 6000])


@pytest.mark.parametrize("width", [20000, 200000, pytest.param(2**20 + 8, marks=large)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_long_half_precision_rows(target, dtype, width):
    check(target, torch.randn(2, width).to(dtype), [width, width - 77])


@pytest.mark.parametrize(
    "rows", [pytest.param(150, marks=[small, memcheck]), pytest.param(70000, marks=large)]
)
def test_many_short_rows(target, rows):
    check(target, torch.randn(rows, 32), torch.randint(33, (rows,)), k=8)


@small
@interpreted
def test_strided_rows_in_and_out(target):
    scores, lengths = with_row_stride(torch.randn(3, 1000), 24, math.inf), int32([1000, 9, 700])
    wide = torch.full((3, 131), -7, dtype=torch.int32)
    target.call(top_k, scores, lengths, 100, out=wide[:, :100])
    assert_same("indices", wide[:, :100], expected(scores, lengths, 100))
    assert (wide[:, 100:] == -7).all()


@small
@interpreted
def test_rows_beyond_32_bit_offsets(target):
    rows = target.sized(gpu=3, cpu=2)
    scores = torch.empty((rows - 1) * (2**30 + 64) + 4096).as_strided((rows, 4096), (2**30 + 64, 1))
    check(target, scores.copy_(torch.randn(rows, 4096)))


UNUSUAL_CALLS = {
    "odd width": lambda scores, lengths: (scores[:, :2999].contiguous(), lengths, 100),
    "misaligned": lambda scores, lengths: (misaligned(scores), misaligned(lengths), 100),
    "strided columns": lambda scores, lengths: (every_other(scores), lengths, 100),
    "strided lengths": lambda scores, lengths: (scores, every_other(lengths), 100),
    "broadcast rows": lambda scores, lengths: (scores[:1].expand(3, -1), lengths, 100),
    "fp64": lambda scores, lengths: (1 + 1e-12 * scores.double(), lengths, 100),
    "large k": lambda scores, lengths: (scores, lengths, 2500),
}


@small
@pytest.mark.parametrize("name", UNUSUAL_CALLS)
@interpreted
def test_unusual_calls_are_right_or_refused(target, name):
    with target.may_refuse():
        check(target, *UNUSUAL_CALLS[name](torch.randn(3, 3000), int32([3000, 50, 2777])))


@small
@for_all(9, rows=st.integers(1, 39), k=st.integers(1, K), width=sizes(1 << 15))
def test_random_shapes(target, rows, k, width):
    scores = (torch.randn(rows, width) * 10 ** (4 * torch.rand(rows, 1))).round()
    check(target, scores, torch.randint(width + 1, (rows,)), k)

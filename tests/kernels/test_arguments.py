"""Bad arguments name their fault, empty ones work, and `causal_ranges` follows its formula."""

import math

import pytest
import torch

from dsa_kernels import (
    Selection,
    causal_ranges,
    indexer_scores,
    paged_sparse_attention,
    sparse_attention,
    top_k,
)
from tests.kernels.attention_problem import AttentionProblem, WindowProblem
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import IndexerProblem
from tests.kernels.pools import every_other, int32

pytestmark = pytest.mark.usefixtures("seeded")


def valid_call(name):
    if name == "top_k":
        return top_k, {"scores": torch.randn(2, 9), "lengths": int32([9, 3]), "k": 4}
    kind, _, layout = name.partition("/")
    if kind == "indexer":
        layout = IndexerProblem.random([9, 3], heads=4).layout(layout)
        return layout.operator, layout.arguments | {"k": 4}
    if kind == "window":
        layout = WindowProblem.random(2, 4, 8, cache=layout).paged()
        return layout.operator, layout.arguments
    layout = AttentionProblem.random(2, 4, 8, cache="bf16").layout(layout)
    return layout.operator, layout.arguments


def changed(**spoilers):
    return lambda old: old._replace(**{n: spoil(getattr(old, n)) for n, spoil in spoilers.items()})


BAD_ARGUMENTS = [
    ("top_k", "scores", lambda x: x.int(), "scores must be torch.bfloat16 or .*, not torch.int32"),
    ("top_k", "scores", lambda x: x.tolist(), "scores must be a tensor, not list"),
    ("top_k", "lengths", lambda x: x.long(), "lengths must be torch.int32, not torch.int64"),
    ("top_k", "lengths", lambda x: x[:1], r"lengths must have shape \[2\], not \[1\]"),
    ("top_k", "lengths", lambda x: x.to("meta"), "lengths is on meta, but .* on cpu"),
    ("top_k", "k", lambda _: 0, "k must be at least 1"),
    ("top_k", "k", lambda _: 10**9, "k must be at most 1048576 or the number of keys, 9, not 1000"),
    ("indexer/contiguous", "k", lambda _: 10**9, "k must be at most"),
    ("indexer/paged", "k", lambda _: 10**30, "k must be at most"),
    ("top_k", "k", lambda _: 4.0, "k must be an int"),
    ("top_k", "out", lambda _: int32([[0] * 4]).expand(2, 4), "separate rows"),
    ("top_k", "out", lambda _: every_other(int32([[0] * 4] * 2)), "contiguous, separate rows"),
    (
        "top_k",
        "implementation",
        lambda _: "cuda",
        "'cuda'; choose one of reference, portable, sm90",
    ),
    ("indexer/contiguous", "q", lambda x: x[..., :64], r"q must have shape \[\*, \*, 128\]"),
    ("indexer/contiguous", "keys", lambda x: x.bfloat16(), "keys must be torch.float8_e4m3fn"),
    ("indexer/contiguous", "weights", lambda x: x.T, r"weights must have shape \[2, 4\]"),
    ("indexer/contiguous", "key_scales", lambda x: x[1:], "key_scales must have shape"),
    ("indexer/contiguous", "max_keys", lambda _: -1, "max_keys must be at least 0"),
    ("indexer/contiguous", "out", lambda _: int32([[0] * 4] * 2), "out must be a Selection"),
    ("indexer/paged", "out", lambda _: Selection(int32([[0]])), "out.indices must have shape"),
    ("indexer/paged", "pages", lambda x: x[:, :, :128], r"FP8 queries.* \[\*, \*, 132\]"),
    ("indexer/paged", "pages", lambda x: x[:, ::2], "each FP8 page must be contiguous"),
    ("indexer/paged", "block_table", lambda x: x[0], "block_table must have shape"),
    ("indexer/paged", "tokens_per_request", lambda _: 0, "tokens_per_request must be at least 1"),
    ("attention/contiguous", "q", lambda x: x[..., :192], "576 or 512 wide, not 192"),
    ("attention/contiguous", "q", lambda x: (x, x, x), "pair"),
    ("attention/contiguous", "q", lambda x: (x[..., :512], x[:1, :, 512:]), r"q\[1\] must have"),
    ("attention/contiguous", "kv", lambda x: x[:, :512], r"kv must have shape \[\*, 576\]"),
    ("attention/contiguous", "kv", lambda x: x.float(), "kv must be torch.bfloat16 or torch.uint8"),
    ("attention/contiguous", "indices", lambda x: x.long(), "indices must be torch.int32"),
    ("attention/contiguous", "scale", torch.tensor, "scale must be a float"),
    ("attention/contiguous", "sink", lambda _: torch.zeros(5), r"sink must have shape \[4\]"),
    ("attention/contiguous", "lse", lambda _: torch.zeros(4, 2).T, "lse must be contiguous"),
    ("attention/paged", "pages", lambda x: x.view(torch.uint8), r"\[\*, \*, 656\]"),
    ("attention/paged", "requests", lambda x: x[:1], "requests must have shape"),
    ("attention/paged", "q", lambda x: x.requires_grad_(), "has no gradient"),
    ("window/planar", "q", lambda x: (x, x[..., :64]), "planar, so q must be 512 wide"),
    ("window/planar", "pages", lambda x: x[:, ::2], "each planar page of pages must be contiguous"),
    ("window/planar", "pages", lambda x: x.bfloat16(), "pages must be torch.uint8"),
    ("window/planar", "window", tuple, "window must be a Window, not tuple"),
    ("window/planar", "window", changed(pages=lambda x: x[:, ::2]), "page of window.pages must"),
    ("window/bf16", "window", changed(pages=torch.Tensor.float), "window.pages must be torch.bf"),
    ("window/bf16", "window", changed(pages=torch.Tensor.requires_grad_), "has no gradient"),
    ("window/bf16", "window", changed(block_table=lambda x: x[0]), "window.block_table must have"),
    ("window/bf16", "window", changed(ends=lambda x: x[:1]), r"window.ends must have shape \[2\]"),
    ("window/bf16", "window", changed(size=lambda _: -1), "window.size must be at least 0"),
]


@pytest.mark.parametrize(("call", "name", "spoil", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(call, name, spoil, message):
    operator, arguments = valid_call(call)
    with pytest.raises((TypeError, ValueError), match=message):
        operator(**arguments | {name: spoil(arguments.get(name))})


def test_absurd_sizes_are_refused_by_name_or_cost_nothing():
    with pytest.raises(ValueError, match="max_keys must be at most"):
        indexer_scores(**IndexerProblem.random([9]).contiguous().arguments | {"max_keys": 10**9})
    problem = WindowProblem.random(2, 4, 8, size=100, cache="bf16")
    problem.ends = int32([100, 7])
    arguments = problem.paged().arguments
    arguments["window"] = arguments["window"]._replace(size=10**9)
    problem.check(paged_sparse_attention(**arguments))


def test_buffers_cannot_take_a_differentiable_result():
    _, arguments = valid_call("attention/contiguous")
    arguments["q"].requires_grad_()
    with pytest.raises(ValueError, match="requires a gradient"):
        sparse_attention(**arguments, lse=torch.empty(2, 4))


@pytest.mark.small
def test_nothing_to_select_from(target):
    assert target.top_k(torch.empty(2, 0), int32([5, 0]), 3).tolist() == [[-1] * 3] * 2
    assert target.top_k(torch.empty(0, 8), int32([]), 3).shape == (0, 3)
    problem = IndexerProblem.random([9, 3])
    assert target.select(problem.rows(slice(0)).paged(), 4).indices.shape == (0, 4)
    layout = problem.paged()
    table, pool = layout.arguments["block_table"], layout.arguments["pages"]
    for nothing in ({"max_keys": 0}, {"block_table": table[:0]}, {"pages": pool[:0]}):
        selection = target.select(layout, 4, statistics=True, **nothing)
        problem.check(selection, target, hidden=torch.tensor(True))


@pytest.mark.small
def test_nothing_to_attend_to(target):
    problem = AttentionProblem.random(2, 8, 4, cache="bf16")
    assert target.attend(problem.queries(slice(0)).paged())[0].shape == (0, 8, 512)
    layout = problem.paged()
    for name, cut in (("indices", (..., slice(0))), ("pages", slice(0)), ("block_table", slice(0))):
        out, lse = target.attend(layout, **{name: layout.arguments[name][cut]})
        assert (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.parametrize("ratio", [1, 4, 128])
@pytest.mark.parametrize("with_offsets", [False, True])
def test_causal_ranges(target, ratio, with_offsets):
    queries, keys = [0, 5, 300, 0, 1, 17], [4, 5, 40, 0, 900, 0]
    offsets = [3, 0, 7, 0, 899, 2] if with_offsets else [0] * 6
    expected = [
        (sum(keys[:b]), sum(keys[:b]) + min((offsets[b] + i + 1) // ratio, keys[b]))
        for b in range(6)
        for i in range(queries[b])
    ] + [(sum(keys), sum(keys))] * 2
    totals = [int32(int32([0, *counts]).cumsum(0)) for counts in (queries, keys)]
    options = {"query_offsets": int32(offsets)} if with_offsets else {}
    with target.as_a_user():
        starts, ends = causal_ranges(*totals, len(expected), ratio=ratio, **options)
    assert starts.dtype == ends.dtype == torch.int32
    assert_same("ranges", torch.stack([starts, ends], 1), int32(expected))


def test_causal_ranges_never_reads_a_value():
    totals = int32([0, 3, 9]).to("meta")
    assert causal_ranges(totals, totals, 9, query_offsets=totals[1:])[1].shape == (9,)

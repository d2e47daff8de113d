"""`indexer_topk` and `paged_indexer_topk` against the FP64 oracle."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from dsa_kernels import Selection, causal_ranges
from dsa_kernels.runtime import workspace
from tests import triton_host
from tests.kernels.compare import assert_same
from tests.kernels.indexer_problem import BF16, DTYPE_NAMES, FP8, IndexerProblem
from tests.kernels.pools import (
    BEYOND_32_BITS,
    as_bytes,
    every_other,
    int32,
    misaligned,
    with_row_stride,
)
from tests.properties import for_all, one_of, sizes

K = 2048
small, large, memcheck = pytest.mark.small, pytest.mark.large, pytest.mark.memcheck
interpreted = pytest.mark.interpreted
layouts = pytest.mark.parametrize("layout", ["contiguous", "paged"])
dtypes = pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=DTYPE_NAMES.get)


def prefill(*chunks, **options):
    """Each chunk is (queries, context): the last queries of one request."""
    ends = torch.cat([torch.arange(context - count, context) + 1 for count, context in chunks])
    requests = [request for request, (count, _) in enumerate(chunks) for _ in range(count)]
    return IndexerProblem.random(ends, requests, **options)


def decode(contexts, tokens=1, **options):
    ends = (int32(contexts)[:, None] + torch.arange(1 - tokens, 1)).clamp(min=0).flatten()
    return IndexerProblem.random(ends, torch.arange(len(ends)) // tokens, **options)


def assert_same_selection(name, actual, expected):
    __tracebackhide__ = True
    for field, left, right in zip(Selection._fields, actual, expected, strict=True):
        if right is not None:
            assert_same(f"{field} of {name}", left, right)


def joined(selections):
    return Selection(
        *(None if f[0] is None else torch.cat(f) for f in zip(*selections, strict=True))
    )


def some_rows(selection, which):
    return Selection(*(None if field is None else field[which] for field in selection))


@memcheck
@layouts
@dtypes
@pytest.mark.parametrize(
    "heads", [pytest.param(8, marks=small), 16, 32, pytest.param(64, marks=small)]
)
def test_prefill(target, heads, dtype, layout):
    problem = prefill((5, 5), (9, 517), (3, 258), heads=heads, dtype=dtype)
    problem.check(target.select(problem.layout(layout), 128, statistics=True), target)


@memcheck
@dtypes
@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
@pytest.mark.parametrize("heads", [16, 32, 64])
def test_decode(target, heads, tokens, dtype):
    problem = decode([700, 2, 257], tokens, heads=heads, dtype=dtype)
    selection = target.select(problem.paged(), 128, tokens_per_request=tokens, statistics=True)
    problem.check(selection, target)


@small
@pytest.mark.parametrize(("heads", "tokens"), [(64, 1), (32, 2)])
def test_decode_without_statistics(target, heads, tokens):
    problem = decode([2600, 0, 65], tokens, heads=heads)
    problem.check(target.select(problem.paged(), K, tokens_per_request=tokens), target)


@layouts
@dtypes
@pytest.mark.parametrize("heads", [8, 32, 64])
def test_real_valued_inputs_at_model_sizes(target, heads, dtype, layout):
    count, context = target.sized(gpu=(300, 20000), cpu=(6, 4000))
    chunks = (count, context), (7, K + 3), (count // 3, context // 2)
    problem = prefill(*chunks, heads=heads, dtype=dtype, exact=False)
    problem.check(target.select(problem.layout(layout), K, statistics=True), target)


@layouts
@pytest.mark.parametrize(
    ("heads", "k"),
    [(1, 1), pytest.param(5, 77, marks=[small, interpreted]), (8, 513), (24, 1000), (63, 2047)],
)
def test_any_heads_and_k(target, heads, k, layout):
    problem = prefill((3, 2 * k + 9), (2, k + 1), heads=heads)
    problem.check(target.select(problem.layout(layout), k, statistics=True), target)


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(
    "longest",
    [4096, *(pytest.param(n, marks=large) for n in (16384, 131072, 2**20))],
)
def test_lengths_around_every_change_of_path(target, longest, hint):
    edges = [2**power for power in range(6, 21) if 2**power <= longest]
    ends = [0, 1] + [edge + step for edge in edges for step in (-1, 0, 1)]
    for problem in (
        IndexerProblem.random(ends, [0] * len(ends), heads=32),
        IndexerProblem.random(ends[:-1], [0] * len(ends[:-1]), heads=32, length=longest),
    ):
        selection = target.select(problem.paged(), K, tokens_per_request=hint, statistics=True)
        problem.check(selection, target)


@memcheck
@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(
    "context",
    [
        pytest.param(17000, marks=[small, interpreted]),
        *(pytest.param(n, marks=large) for n in (140000, 2**20 + 300)),
    ],
)
def test_one_long_row(target, context, hint):
    problem = decode([context])
    problem.check(target.select(problem.paged(), K, tokens_per_request=hint), target)


@large
@layouts
@dtypes
def test_prefill_beyond_a_million_keys(target, dtype, layout):
    problem = prefill((70, 2**20 + 5000), heads=32, dtype=dtype)
    problem.check(target.select(problem.layout(layout), K, statistics=True), target)


@large
@pytest.mark.parametrize(("batch", "longest", "tokens"), [(16, 40000, 4), (150, 20000, 1)])
def test_ragged_decode_batch(target, batch, longest, tokens):
    problem = decode(torch.randint(longest, (batch,)), tokens)
    problem.check(target.select(problem.paged(), K, tokens_per_request=tokens), target)


@large
def test_decode_batch_larger_than_the_workspace(target):
    ends = torch.randint(250000, 300000, (130,))
    problem = IndexerProblem.random(ends, torch.arange(130) % 2, heads=32)
    problem.check(target.select(problem.paged(), K, tokens_per_request=1), target)


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize("trend", ["rising", "falling", "constant", "zero"])
@small
def test_scores_that_follow_position(target, trend, hint):
    count, context = target.sized(gpu=(40, 70000), cpu=(2, 9000))
    problem = prefill((count, context))
    # Every key scores 1 times its scale.
    problem.q = torch.ones(problem.q.shape).to(FP8)
    problem.keys = torch.ones(problem.keys.shape).to(FP8)
    problem.weights = torch.full_like(problem.weights, 0.0 if trend == "zero" else 2**-13)
    slope = {"rising": 1.0, "falling": -1.0}.get(trend, 0.0)
    problem.scales = 2**17 + slope * torch.arange(problem.keys.shape[1])[None]
    problem.check(target.select(problem.paged(), K, tokens_per_request=hint), target)


@small
@layouts
@interpreted
def test_nan_keys_and_queries_are_never_chosen_or_counted(target, layout):
    problem = prefill((4, 400))
    problem.keys.view(torch.uint8)[0, ::3, 17] = 0x7F
    problem.scales[0, 1::7] = math.nan
    problem.q.view(torch.uint8)[2, 40, 5] = 0xFF
    selection = target.select(problem.layout(layout), 300, statistics=True)
    problem.check(selection, target)
    assert (selection.indices[2] == -1).all()


@small
@pytest.mark.parametrize("k", [20, 390])
@interpreted
def test_infinite_scores(target, k):
    problem = prefill((4, 400))
    problem.scales[0, ::4] = math.inf
    problem.check(target.select(problem.paged(), k), target)


@pytest.mark.only("reference", "interpreted", "portable")
@interpreted
def test_an_infinite_key_is_not_spoilt_by_padding_heads(target):
    problem = prefill((2, 40), heads=3, dtype=BF16)
    problem.q[:, :, 0], problem.weights[:], problem.keys[0, 7, 0] = 1, 1, math.inf
    assert target.select(problem.paged(), 1).indices.tolist() == [[7], [7]]


@small
def test_denormal_scores(target):
    problem = prefill((4, 400))
    problem.scales *= 2.0**-70
    problem.scales *= 2.0**-70
    problem.check(target.select(problem.paged(), 100), target)


@dtypes
@pytest.mark.parametrize("heads", [7, 32, 64])
@small
def test_a_row_has_the_same_bits_however_it_is_computed(target, heads, dtype):
    count, context = target.sized(gpu=(96, 18000), cpu=(12, 2500))
    problem = prefill((7, 300), (count, context), heads=heads, dtype=dtype, exact=False)
    rows = slice(7, None)
    packed = some_rows(target.select(problem.contiguous(), K, statistics=True), rows)
    problem = problem.rows(rows)

    def paged(part, page=64, **options):
        return target.select(part.paged(page), K, statistics=True, **options)

    problem.check(packed, target)
    chunks = [paged(problem.rows(part)) for part in (slice(0, 5), slice(5, None))]
    assert_same_selection("chunked prefill", joined(chunks), packed)
    for tokens in (1, 2, 4):
        selection = paged(problem, tokens_per_request=tokens)
        assert_same_selection(f"{tokens}-token decode", selection, packed)
    alone = paged(problem.rows(slice(-1, None)), page=256, tokens_per_request=1)
    assert_same_selection("a batch of one", alone, some_rows(packed, slice(-1, None)))
    assert_same("indices alone", target.select(problem.paged(), K).indices, packed.indices)


@small
def test_a_loose_bound_on_the_context_changes_no_bit(target):
    problem = prefill((4, 5000), exact=False)
    layout = problem.paged()
    tight = target.select(layout, K, statistics=True)
    for longest in (100000, 2**20, 2**21):
        table = layout.arguments["block_table"]
        table = torch.nn.functional.pad(table, (0, longest // 64 - table.shape[1]))
        loose = target.select(layout, K, statistics=True, block_table=table)
        assert_same_selection(f"a table for {longest} keys", loose, tight)


@pytest.mark.parametrize("tokens", range(1, 7))
@small
def test_speculative_tokens_equal_one_token_at_a_time(target, tokens):
    problem = decode(range(2046, 2053), tokens, heads=target.sized(gpu=64, cpu=8), exact=False)
    together = target.select(problem.paged(), K, tokens_per_request=tokens)
    problem.check(together, target)
    for token in range(tokens):
        rows = slice(token, None, tokens)
        alone = target.select(problem.rows(rows).paged(), K, tokens_per_request=1)
        assert_same(f"token {token}", together.indices[rows], alone.indices)


@pytest.mark.parametrize(
    "hint", [None, pytest.param(1, marks=small), 2, pytest.param(4, marks=interpreted), 100]
)
def test_the_hint_never_changes_the_result(target, hint):
    problem = IndexerProblem.random([300, 17, 290, 0, 555, 256, 301], [2, 0, 2, 1, 1, 0, 2])
    problem.check(target.select(problem.paged(), 64, tokens_per_request=hint), target)


@layouts
def test_many_queries_equal_split_calls(target, layout):
    count, k, heads = target.sized(gpu=(16384, K, 32), cpu=(600, 64, 8))
    problem = prefill((count, count), heads=heads, exact=False)
    whole = target.select(problem.layout(layout), k)
    step = count // 4 + 1
    parts = [problem.rows(slice(at, at + step)) for at in range(0, count, step)]
    assert_same_selection(
        "one call", whole, joined(target.select(p.layout(layout), k) for p in parts)
    )
    sample = slice(None, None, 61)
    problem.rows(sample).check(some_rows(whole, sample), target)


@pytest.mark.only("interpreted", "portable")
@interpreted
@layouts
def test_a_workspace_for_three_rows_changes_no_bit(target, layout, monkeypatch):
    problem = prefill((5, 140), (2, 50), heads=8, exact=False)
    layout = problem.layout(layout)
    whole = target.select(layout, 32, statistics=True)
    problem.check(whole, target)
    decoded = target.select(problem.paged(), 32, statistics=True, tokens_per_request=1)
    assert_same_selection("decode", decoded, whole)
    monkeypatch.setattr(workspace, "BYTES", 120 << 10)
    assert_same_selection("chunks", target.select(layout, 32, statistics=True), whole)


@pytest.mark.only("emulated", "sm90")
@small
@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("fitting", [3, 50])
def test_chunks_below_or_above_a_tile_change_no_bit(target, heads, fitting, monkeypatch):
    problem = prefill((fitting + 7, fitting + 90), (2, 50), heads=heads, exact=False)
    whole = target.select(problem.paged(), 32, statistics=True)
    problem.check(whole, target)
    monkeypatch.setattr(workspace, "BYTES", fitting * 19_000)  # a row of up to 4,096 keys
    assert_same_selection("chunks", target.select(problem.paged(), 32, statistics=True), whole)


@pytest.mark.only("interpreted")
@interpreted
@pytest.mark.parametrize("hint", [None, 1])
def test_cards_that_multiply_fp8_without_widening_it(target, hint):
    problem = prefill((2, 150), (1, 9))
    with triton_host.interpreted(89):
        selection = target.select(problem.paged(gap=192), 32, tokens_per_request=hint)
    problem.check(selection, target)


@large
def test_queries_beyond_32_bit_offsets(target):
    block = prefill((300, 300))
    rows = torch.arange(270000) % 300
    whole, expected = target.select(block.rows(rows).paged(), K), target.select(block.paged(), K)
    block.check(expected, target)
    assert_same("indices", whole.indices, expected.indices[rows])


@small
@layouts
@dtypes
@interpreted
def test_keys_beyond_32_bit_offsets(target, dtype, layout):
    problem = prefill((3, 300), (2, 200), dtype=dtype)
    problem.check(target.select(problem.layout(layout, offset=BEYOND_32_BITS), 64), target)


@dtypes
@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(
    ("page", "gap"),
    [pytest.param(64, 192, marks=[memcheck, interpreted]), (64, 73728), (128, 0), (256, 16)],
)
def test_page_sizes_and_strides(target, page, gap, hint, dtype):
    problem = prefill((3, 700), (2, 200), dtype=dtype)
    problem.check(target.select(problem.paged(page, gap), 64, tokens_per_request=hint), target)


@memcheck
@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize("dtype", [pytest.param(FP8, marks=small), BF16], ids=DTYPE_NAMES.get)
@interpreted
def test_memory_past_the_context_has_no_effect(target, dtype, hint):
    problem = decode([1, 65, 300, 0], dtype=dtype, length=1024)
    unused = torch.arange(1024) >= problem.ends[:, None]
    problem.keys.view(torch.uint8)[unused] = 0xFF
    if dtype == FP8:
        problem.scales.view(torch.int32)[unused] = -1
    layout = problem.paged(gap=64)
    layout.arguments["block_table"][unused[:, ::64]] = 2**31 - 1
    problem.check(target.select(layout, 64, tokens_per_request=hint, statistics=True), target)


@small
@memcheck
@pytest.mark.parametrize("hint", [None, 1])
@interpreted
def test_missing_pages_and_requests_hold_no_keys(target, hint):
    problem = IndexerProblem.random([640] * 6, [0, 0, 1, 1, 2, 2], length=640)
    layout = problem.paged()
    table, pool = layout.arguments["block_table"], layout.arguments["pages"]
    table[0, 0], table[0, 5], table[1, 9], table[2] = -1, len(pool), 2**31 - 1, -(2**31)
    layout.arguments["requests"][1], layout.arguments["requests"][3] = -1, 3
    hidden = ((table < 0) | (table >= len(pool))).repeat_interleave(64, 1)[problem.requests.long()]
    hidden[1], hidden[3] = True, True
    for k in (100, 600, 1000):
        selection = target.select(layout, k, tokens_per_request=hint, statistics=True)
        problem.check(selection, target, hidden)


@small
@memcheck
@interpreted
def test_any_ranges_and_their_clamping(target):
    starts = int32([0, 3, 255, 401, -5, -(2**31), 600, 90, 700, 2**31 - 1, 599, 5])
    ends = int32([600, 4, 513, 600, 90, 2**31 - 1, 600, 20, 900, -(2**31), 601, -1])
    problem = IndexerProblem.random(ends.clamp(0, 600), [0] * len(ends), length=600)
    layout = problem.contiguous()
    selection = target.select(layout, 100, starts=starts, ends=ends, max_keys=None, statistics=True)
    problem.check(selection, target, hidden=torch.arange(600) < starts[:, None])


@small
@memcheck
@interpreted
def test_paged_ends_are_clamped(target):
    problem = IndexerProblem.random([0, 0, 320, 320], length=320)
    selection = target.select(problem.paged(), 100, ends=int32([-(2**31), -1, 321, 2**31 - 1]))
    problem.check(selection, target)


@small
@layouts
@interpreted
def test_keys_past_max_keys_are_not_seen(target, layout):
    problem = decode([600, 200, 302])
    selection = target.select(problem.layout(layout), 100, max_keys=301, statistics=True)
    replace(problem, ends=problem.ends.clamp(max=301)).check(selection, target)


def test_compressed_keys_with_query_offsets(target):
    # At ratio 4, a new request's first three queries see nothing.
    ends = [0, 0, 0, 1, 1, 1, 249, 250, 250, 250, 250, 251]
    problem = IndexerProblem.random(ends, [0] * 6 + [1] * 6, length=251)
    ranges = causal_ranges(
        int32([0, 6, 12]), int32([0, 251, 502]), 12, ratio=4, query_offsets=int32([0, 998])
    )
    selection = target.select(problem.contiguous(), 32, starts=ranges[0], ends=ranges[1])
    problem.check(selection, target)


def test_fp8_keys_without_scales(target):
    problem = replace(prefill((3, 400)), scales=None)
    problem.check(target.select(problem.contiguous(), 64), target)


@small
@interpreted
def test_strided_table_and_indices(target):
    problem = prefill((2, 300), (3, 200))
    layout = problem.paged()
    arguments = layout.arguments
    arguments["block_table"] = with_row_stride(arguments["block_table"], 3, 0)
    wide = torch.full((5, 131), -7, dtype=torch.int32)
    problem.check(
        target.call(layout.operator, **arguments, k=100, out=Selection(wide[:, :100])), target
    )
    assert (wide[:, 100:] == -7).all()


@small
@pytest.mark.parametrize("field", ["scores", "softmax", "lse"])
def test_each_statistic_alone(target, field):
    layout = prefill((3, 300)).paged()
    everything = target.select(layout, 64, statistics=True)
    alone = target.call(layout.operator, **layout.arguments, k=64, **{f"return_{field}": True})
    assert {name for name, x in alone._asdict().items() if x is not None} == {"indices", field}
    assert_same_selection(f"{field} alone", everything, alone)


def padded_rows(tensor):
    rows = with_row_stride(as_bytes(tensor).view(len(tensor), -1), 16, 0xFF)
    return rows.view(tensor.dtype).view(tensor.shape)


@layouts
@pytest.mark.parametrize("move", [misaligned, every_other, padded_rows], ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtype", [pytest.param(FP8, marks=small), BF16], ids=DTYPE_NAMES.get)
def test_unusual_strides_are_right_or_refused(target, dtype, move, layout):
    problem = prefill((2, 130), (1, 70), dtype=dtype)
    layout = problem.layout(layout)
    for name, value in layout.arguments.items():
        planar = name == "pages" and dtype == FP8 and move is every_other
        if isinstance(value, torch.Tensor) and not planar:
            with target.may_refuse():
                print("moved", name)
                problem.check(target.select(layout, 32, **{name: move(value)}), target)


@pytest.mark.parametrize("page", [1, 16, 32, pytest.param(48, marks=interpreted)])
def test_unusual_page_sizes_are_right_or_refused(target, page):
    problem = prefill((3, 300), (2, 200))
    with target.may_refuse():
        problem.check(target.select(problem.paged(page), 64), target)


@layouts
@pytest.mark.parametrize(
    ("heads", "k", "dtype"),
    [
        (100, 64, FP8),
        (16, 3000, BF16),
        (4, 64, torch.float16),
        (4, 64, torch.float32),
        (4, 64, torch.float64),
    ],
    ids=str,
)
def test_sizes_and_types_beyond_the_tuned_ones_are_right_or_refused(
    target, heads, k, dtype, layout
):
    problem = prefill((3, 2 * k), heads=heads, dtype=dtype, exact=False)
    with target.may_refuse():
        problem.check(target.select(problem.layout(layout), k, statistics=True), target)


@for_all(10, data=st.data(), heads=st.integers(1, 64), k=sizes(K), dtype=one_of(FP8, BF16))
def test_random_batches(target, data, heads, k, dtype):
    most_queries, longest = target.sized(gpu=(200, 30000), cpu=(8, 1500))
    request = st.tuples(st.integers(1, most_queries), sizes(longest))
    drawn = data.draw(st.lists(request, min_size=1, max_size=5))
    problem = prefill(*((count, count + past) for count, past in drawn), heads=heads, dtype=dtype)
    layout = problem.layout(data.draw(one_of("contiguous", "paged")))
    problem.check(target.select(layout, k, statistics=True), target)

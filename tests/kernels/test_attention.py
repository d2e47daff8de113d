"""`sparse_attention` and `paged_sparse_attention` against the FP64 oracle.

Every layout fills the cache rows that no index names, and all of page 0, with 0xFF.
"""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from tests.kernels.attention_problem import AttentionProblem, fp8_rows, powers_of_two
from tests.kernels.compare import assert_same
from tests.kernels.pools import BEYOND_32_BITS, every_other, int32, misaligned, with_row_stride
from tests.properties import for_all, one_of, sizes

K = 2048
small, large, memcheck = pytest.mark.small, pytest.mark.large, pytest.mark.memcheck
interpreted = pytest.mark.interpreted
layouts = pytest.mark.parametrize("layout", ["contiguous", "paged"])
caches = pytest.mark.parametrize("cache", ["bf16", "fp8"])
few_and_many_heads = pytest.mark.parametrize(
    "heads", [pytest.param(16, marks=[small, interpreted]), 128]
)
random = AttentionProblem.random


def check(target, problem, layout="paged", **layout_options):
    __tracebackhide__ = True
    result = target.attend(problem.layout(layout, **layout_options))
    problem.check(result)
    return result


def chunks(*counts):
    """The requests of a prefill batch. About 600 queries reach Hopper's prefill kernels."""
    return [request for request, count in enumerate(counts) for _ in range(count)]


@memcheck
@layouts
@caches
@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
def test_decode(target, heads, width, cache, layout):
    problem = random(3, heads, 320, cache=cache, width=width)
    problem.lengths, problem.sink = int32([320, 1, 131]), torch.randn(heads) + 5
    check(target, problem, layout)


@small
@memcheck
@pytest.mark.parametrize(
    ("heads", "width", "cache"), [(8, 512, "fp8"), (64, 576, "fp8"), (128, 576, "bf16")]
)
def test_a_batch_of_one(target, heads, width, cache):
    check(target, random(1, heads, K, cache=cache, width=width))


@small
@memcheck
@pytest.mark.parametrize(("heads", "width"), [(8, 576), (5, 512), (16, 576), (13, 512)])
@pytest.mark.parametrize("fills_the_gpu", [False, True])
def test_few_head_fp8_decode_of_long_lists_with_gaps(target, fills_the_gpu, heads, width):
    batch = target.sized(gpu=132, cpu=4) // (1 if fills_the_gpu else 2)
    problem = random(torch.arange(batch) % 5, heads, 1700, cache="fp8", width=width)
    problem.indices[torch.rand(batch, 1700) < 0.1] = -1
    problem.indices[:, 128:300] = -1
    problem.lengths, problem.sink = int32(torch.randint(1700, (batch,))), torch.randn(heads) + 5
    problem.lengths[0] = 1700
    check(target, problem)


@caches
@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
@pytest.mark.parametrize(
    "batch", [2, *(pytest.param(n, marks=large) for n in (7, 16, 40, 128, 200))]
)
def test_decode_at_model_sizes(target, batch, heads, cache):
    problem = random(torch.arange(batch) % 5, heads, K, cache=cache)
    problem.lengths = int32(torch.randint(2 * K, (batch,))).clamp(max=K)
    check(target, problem)


@memcheck
@caches
@pytest.mark.parametrize("width", [576, 512])
@pytest.mark.parametrize("heads", [8, *(pytest.param(n, marks=large) for n in (16, 32, 64, 128))])
def test_prefill(target, heads, width, cache):
    problem = random(chunks(301, 1, 297), heads, 96, cache=cache, width=width, pattern="shared")
    problem.lengths = int32(torch.randint(200, (599,))).clamp(max=96)
    problem.sink = torch.randn(heads) + 4
    check(target, problem)


@small
def test_few_head_prefill_of_short_lists(target):
    check(target, random(chunks(59, 54), 8, 24, cache="fp8", length=64, pattern="shared"))


@small
@memcheck
@pytest.mark.parametrize("width", [576, 512])
def test_many_head_prefill_that_rereads_a_few_fp8_pages(target, width):
    count = target.sized(gpu=150, cpu=32)
    check(target, random(chunks(count, count), 40, 96, cache="fp8", length=128, width=width))


@large
@layouts
@caches
@pytest.mark.parametrize("pattern", ["shared", "disjoint"])
@pytest.mark.parametrize("heads", [8, 16, 128])
def test_prefill_at_model_sizes(target, heads, pattern, cache, layout):
    problem = random(chunks(333, 3, 263), heads, K, cache=cache, length=16384, pattern=pattern)
    check(target, problem, layout)


@large
@pytest.mark.parametrize(("heads", "cache"), [(8, "bf16"), (16, "fp8"), (64, "fp8")])
@pytest.mark.parametrize("length", [140032, 2**20 + 64])
def test_prefill_in_a_long_context(target, length, heads, cache):
    check(target, random(chunks(595), heads, 256, cache=cache, length=length, pattern="shared"))


@caches
@pytest.mark.parametrize("heads", [8, pytest.param(64, marks=large)])
def test_causal_prefill_from_the_first_token(target, heads, cache):
    count, k = target.sized(gpu=(700, 512), cpu=(200, 64))
    problem = random(chunks(count), heads, k, cache=cache, length=768)
    window = torch.arange(k) + (torch.arange(count)[:, None] + 1 - k).clamp(min=0)
    problem.indices = int32(window.where(window <= torch.arange(count)[:, None], -1))
    check(target, problem)


@memcheck
@layouts
@pytest.mark.parametrize(("heads", "cache"), [(8, "bf16"), (13, "fp8")])
def test_prefill_with_untidy_lists(target, heads, cache, layout):
    problem = random(chunks(295, 302), heads, 75, cache=cache, pattern="shared")
    lists, dice = problem.indices, torch.rand(problem.indices.shape)
    lists[::2] = lists[::2].flip(1)
    lists[::3, 70:] = lists[::3, :5]
    lists[dice < 0.1], lists[dice > 0.95], lists[dice > 0.98], lists[100:120] = (
        -1,
        256,
        2**31 - 1,
        -1,
    )
    check(target, problem, layout)


@caches
@pytest.mark.parametrize(
    ("heads", "k"),
    [
        pytest.param(1, 1, marks=interpreted),
        pytest.param(13, 77, marks=[small, memcheck]),
        (24, 63),
        pytest.param(40, 65, marks=interpreted),
        (96, 2176),
        (127, 129),
    ],
)
def test_any_heads_and_k(target, heads, k, cache):
    problem = random(3, heads, k, cache=cache)
    problem.sink = torch.randn(heads)
    check(target, problem)


@caches
@pytest.mark.parametrize("heads", [8, 16, 24, 32])
def test_fewer_heads_give_a_slice_of_the_64_head_result(target, heads, cache):
    problem = random(2, 64, 512, cache=cache)
    out, lse = target.attend(problem.paged())
    part = replace(problem, q=problem.q[:, 8 : 8 + heads])
    part.check((out[:, 8 : 8 + heads], lse[:, 8 : 8 + heads]))
    check(target, part)


@memcheck
@layouts
@caches
@few_and_many_heads
def test_invalid_entries_contribute_nothing(target, heads, cache, layout):
    problem = random(5, heads, 128, cache=cache)
    problem.indices[0, :64], problem.indices[1], problem.indices[2, 64:] = -1, -1, -1
    problem.indices[3, ::2] = int32([-2, 512, 2**31 - 1, -(2**31)]).repeat(16)
    problem.indices[4, :-1] = 512
    out, lse = check(target, problem, layout)
    assert (out[1] == 0).all() and (lse[1] == -math.inf).all()


@memcheck
@caches
@few_and_many_heads
def test_only_the_first_lengths_entries_count(target, heads, cache):
    problem = random(8, heads, 192, cache=cache)
    problem.lengths = int32([100, 100, 0, -3, 64, 65, 193, 2**31 - 1])
    problem.indices[1, 100:] = 2**31 - 1
    check(target, problem)


@memcheck
@caches
@pytest.mark.parametrize(
    ("per_request", "heads"),
    [pytest.param(2, 16, marks=interpreted), (2, 64), (150, 8), pytest.param(150, 64, marks=large)],
)
def test_missing_pages_and_requests_hold_no_keys(target, per_request, heads, cache):
    problem = random(chunks(*[per_request] * 4), heads, 40, cache=cache, pattern="shared")
    layout = problem.paged()
    table, pool = layout.arguments["block_table"], layout.arguments["pages"]
    table[0, 0], table[0, 2], table[1, 3], table[2] = -1, len(pool), 2**31 - 1, -(2**31)
    layout.arguments["requests"][1], layout.arguments["requests"][-1] = -1, 4
    pages = table[problem.requests.long()].gather(1, problem.indices.long() // 64)
    problem.indices[(pages < 0) | (pages >= len(pool))] = -1
    problem.indices[1], problem.indices[-1] = -1, -1
    problem.check(target.attend(layout))


@caches
@few_and_many_heads
def test_duplicates_count_twice(target, heads, cache):
    problem = random(2, heads, 128, cache=cache)
    problem.indices[0, 100:], problem.indices[1] = problem.indices[0, :28].clone(), 5
    check(target, problem)


@few_and_many_heads
def test_sinks_including_infinite_ones(target, heads):
    problem = random(3, heads, 192, cache="bf16")
    problem.sink = torch.tensor([-math.inf, math.inf, 0, 6, -1e4, 1e4, 30, -30]).repeat(heads // 8)
    problem.lengths = int32([192, 0, 1])
    out, _ = check(target, problem)
    assert (out[:, 1::8] == 0).all()


@caches
@few_and_many_heads
@pytest.mark.parametrize("scale", [1.5, 0.0, -0.07])
def test_logits_far_from_zero_and_any_scale(target, scale, heads, cache):
    problem = replace(random(2, heads, 200, cache=cache), scale=scale)
    may_refuse = scale <= 0 and target.implementation == "sm90"
    with target.may_refuse() if may_refuse else contextlib.nullcontext():
        check(target, problem)


@few_and_many_heads
@pytest.mark.parametrize("ends", [(-300, 100), (100, -300), (-500, -400)], ids=str)
def test_logits_that_follow_position(target, ends, heads):
    problem = random(1, heads, target.sized(gpu=K, cpu=K, emulated=256), cache="bf16")
    problem.q[:, :, 575] = 16
    problem.rows[0, :, 575] = torch.linspace(*ends, problem.rows.shape[1])
    check(target, problem)


@few_and_many_heads
@pytest.mark.parametrize("exponents", [(-13, -13), (7, 9), (18, 20)], ids=str)
def test_fp8_scales_small_and_large(target, exponents, heads):
    problem = random(2, heads, 128, cache="fp8", exponents=exponents)
    problem.q[:, :, :512] *= 2.0 ** (-6 - exponents[1])
    check(target, problem)


@pytest.mark.parametrize("heads", [pytest.param(16, marks=[small, interpreted]), 64])
@pytest.mark.parametrize("repeats", [1, pytest.param(16, marks=large)])
def test_every_fp8_code_is_dequantised_exactly(target, repeats, heads):
    codes = torch.arange(512) % 256
    codes = codes.where(codes % 128 != 127, 0).to(torch.uint8).repeat(1, 64, 1)
    scales = powers_of_two(torch.arange(256).view(1, 64, 4) % 34 - 13)
    cache = fp8_rows(codes.view(torch.float8_e4m3fn), scales, torch.randn(1, 64, 64).bfloat16())
    indices = int32(torch.arange(target.sized(gpu=34 * repeats, cpu=9))[:, None] % 64)
    q = torch.zeros(len(indices), heads, 576, dtype=torch.bfloat16)
    problem = AttentionProblem(q, *cache, int32([0] * len(q)), indices)
    out, _ = target.attend(problem.paged())
    assert_same("out", out, problem.rows[0, indices.long(), :512].expand_as(out))


@memcheck
@caches
@few_and_many_heads
def test_query_pairs_and_strided_inputs(target, heads, cache):
    problem = random(3, heads, 100, cache=cache)
    layout = problem.paged(gap=64 * 656)
    # vLLM's latent half comes from a product batched over heads, and its RoPE half is a slice.
    latent = problem.q[:, :, :512].transpose(0, 1).contiguous().transpose(0, 1)
    rope = problem.q[:, :, -192:].contiguous()[:, :, 128:]
    indices = with_row_stride(layout.arguments["indices"], 31, 0)
    table = with_row_stride(layout.arguments["block_table"], 3, 0)
    problem.check(target.attend(layout, q=(latent, rope), indices=indices, block_table=table))


@caches
@pytest.mark.parametrize("queries", [2, pytest.param(602, marks=large)])
@pytest.mark.parametrize(("page", "gap"), [(64, 8448), (128, 0), (256, 16)])
def test_page_sizes_and_strides(target, page, gap, queries, cache):
    problem = random(chunks(queries // 2, queries // 2), 16, 200, cache=cache, pattern="shared")
    check(target, problem, page=page, gap=gap)


@layouts
@caches
@few_and_many_heads
@pytest.mark.parametrize("queries", [2, pytest.param(602, marks=large)])
def test_rows_beyond_32_bit_offsets(target, queries, heads, cache, layout):
    problem = random(chunks(queries // 2, queries // 2), heads, 64, cache=cache)
    check(target, problem, layout, offset=BEYOND_32_BITS)


@large
@pytest.mark.parametrize(("queries", "heads"), [(33000, 128), (270000, 16)])
def test_queries_beyond_32_bit_offsets(target, queries, heads):
    block = random(chunks(500), heads, 64, cache="bf16", pattern="shared")
    out, lse = target.attend(block.queries(torch.arange(queries) % 500).paged())
    for first in (0, queries // 2, queries - 500):
        block.check((out[first : first + 500], lse[first : first + 500]))


@large
@pytest.mark.parametrize(("heads", "cache"), [(8, "fp8"), (16, "bf16")])
def test_many_queries_equal_split_calls(target, heads, cache):
    problem = random(chunks(9001, 7383), heads, 128, cache=cache, length=4096, pattern="shared")
    check(target, problem)
    parts = [problem.queries(slice(at, at + 4001)) for at in range(0, 16384, 4001)]
    results = [target.attend(part.paged()) for part in parts]
    problem.check([torch.cat(field) for field in zip(*results, strict=True)])


def test_partial_results_merge_by_their_lse(target):
    problem = random(2, 16, 256, cache="bf16")
    problem.indices[1, 128:] = -1
    halves = [replace(problem, indices=half.contiguous()) for half in problem.indices.split(128, 1)]
    outs, lses = map(torch.stack, zip(*(target.attend(h.paged()) for h in halves), strict=True))
    problem.check(((lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)))


@caches
@pytest.mark.parametrize("move", [misaligned, every_other], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    "layout", ["contiguous", pytest.param("paged", marks=[small, interpreted])]
)
def test_unusual_strides_are_right_or_refused(target, layout, move, cache):
    problem = random(2, 16, 40, cache=cache)
    problem.lengths, problem.sink = int32([40, 9]), torch.randn(16) + 3
    layout = problem.layout(layout)
    for name, value in layout.arguments.items():
        if isinstance(value, torch.Tensor):
            with target.may_refuse():
                print("moved", name)
                problem.check(target.attend(layout, **{name: move(value)}))


@pytest.mark.parametrize(
    ("heads", "dtype", "page"),
    [
        *(pytest.param(16, torch.bfloat16, page, marks=interpreted) for page in (1, 16, 48)),
        *((4, dtype, 64) for dtype in (torch.float16, torch.float32, torch.float64)),
        (200, torch.bfloat16, 64),
    ],
    ids=str,
)
def test_sizes_and_types_beyond_the_tuned_ones_are_right_or_refused(target, heads, dtype, page):
    must_run = target.implementation == "portable" and dtype == torch.bfloat16
    with contextlib.nullcontext() if must_run else target.may_refuse():
        check(target, random(2, heads, 150, cache="plain", dtype=dtype, length=192), page=page)


@small
@interpreted
@caches
@for_all(5, data=st.data(), heads=sizes(128), width=one_of(576, 512))
def test_random_batches(target, cache, data, heads, width):
    most_queries, longest = target.sized(gpu=(400, K), cpu=(4, 500), interpreted=(2, 150))
    requests = chunks(*data.draw(st.lists(st.integers(1, most_queries), min_size=1, max_size=3)))
    k = data.draw(st.integers(1, longest))
    problem = random(requests, heads, k, pattern="shared", cache=cache, width=width)
    problem.lengths = int32(torch.randint(k + 1, (len(requests),)))
    check(target, problem, data.draw(one_of("contiguous", "paged")))

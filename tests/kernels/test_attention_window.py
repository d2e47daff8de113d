"""DeepSeek-V4's attention against the FP64 oracle: selected rows, a window and a sink.

Both caches hold 0xFF in page 0 and in every row, scales included, that no query sees.
"""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from tests.kernels.attention_problem import AttentionProblem, WindowProblem, planar_rows
from tests.kernels.compare import assert_same
from tests.kernels.pools import BEYOND_32_BITS, every_other, int32, misaligned, with_row_stride
from tests.properties import for_all, one_of, sizes

large, memcheck = pytest.mark.large, pytest.mark.memcheck
small, interpreted = pytest.mark.small, pytest.mark.interpreted
caches = pytest.mark.parametrize("cache", ["bf16", "planar"])
random = WindowProblem.random


def check(target, problem, **layout_options):
    __tracebackhide__ = True
    result = target.attend(problem.paged(**layout_options))
    problem.check(result)
    return result


@memcheck
@caches
@pytest.mark.parametrize(
    "heads", [pytest.param(8, marks=small), 16, pytest.param(64, marks=small), 128]
)
def test_decode(target, heads, cache):
    problem = random(3, heads, 512, cache=cache)
    problem.selected.lengths, problem.ends = int32([512, 0, 77]), int32([300, 1, 128])
    check(target, problem)


@small
@memcheck
@pytest.mark.parametrize(("heads", "k", "size"), [(7, 190, 128), (16, 60, 50)])
def test_few_heads_and_a_few_tiles(target, heads, k, size):
    problem = random(torch.arange(target.sized(gpu=132, cpu=4)) % 4, heads, k, size, cache="planar")
    problem.selected.indices[:, 3::7] = -1
    check(target, problem)


@caches
@pytest.mark.parametrize("heads", [8, pytest.param(64, marks=large)])
@small
@interpreted
def test_prefill_from_the_first_token(target, heads, cache):
    count, k, size = target.sized(
        gpu=(500, 96, 128), cpu=(70, 24, 48), emulated=(40, 8, 16), interpreted=(6, 8, 4)
    )
    problem = random([0] * count + [1] * count, heads, k, size, cache=cache, pattern="shared")
    problem.ends = int32(torch.arange(count) + 1).repeat(2)
    problem.selected.lengths = problem.ends // 4
    check(target, problem)


@large
@caches
@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize("batch", [1, 16, 128])
def test_decode_at_model_sizes(target, batch, heads, cache):
    check(target, random(torch.arange(batch) % 5, heads, 512, cache=cache, length=8192))


@memcheck
@caches
@small
@interpreted
def test_ratio_128_has_one_list_for_all_and_pages_of_two_rows(target, cache):
    problem = random(2, 8, 16, cache=cache, length=16)
    everything = int32(torch.arange(700)).expand(2, 700)
    problem.selected.indices, problem.selected.lengths = everything, int32([16, 3])
    problem.check(target.attend(problem.paged(page=2, gap=560), indices=everything))


@memcheck
@caches
@small
@interpreted
def test_windows_at_the_edges_of_a_request(target, cache):
    ends = [0, 1, 39, 40, 41, 256, 270, 296, -5, 2**31 - 1, -(2**31)]
    problem = random([0] * len(ends), 8, 5, 40, cache=cache)
    problem.ends = int32(ends)
    problem.selected.indices[0] = -1
    out, lse = check(target, problem, window_page=16)
    assert (out[0] == 0).all() and (lse[0] == -math.inf).all()


@caches
@small
@interpreted
def test_a_window_alone(target, cache):
    problem = random(2, 8, 0, 50, cache=cache)
    layout = problem.paged()
    problem.check(target.attend(layout))
    for name in ("pages", "block_table"):
        nothing = {name: layout.arguments[name][:0], "indices": int32([[0], [1]])}
        problem.check(target.attend(layout, **nothing))


@caches
def test_an_empty_window_changes_nothing(target, cache):
    problem = random(2, 8, 20, cache=cache)
    layout = problem.paged()
    window = layout.arguments["window"]
    for part in ({"size": 0}, {"pages": window.pages[:0]}, {"block_table": window.block_table[:0]}):
        problem.selected.check(target.attend(layout, window=window._replace(**part)))


@memcheck
@caches
@small
@interpreted
def test_freed_pages_and_missing_requests_hold_no_keys(target, cache):
    problem = random(4, 8, 20, 100, cache=cache)
    problem.ends.fill_(100)
    layout = problem.paged()
    window = layout.arguments["window"]
    window.block_table[0, 1], window.block_table[1, 1] = -1, len(window.pages)
    layout.arguments["requests"][3] = -1
    problem.ends, problem.selected.indices[3] = int32([64, 64, 0, 0]), -1
    problem.check(target.attend(layout, window=window._replace(block_table=window.block_table[:2])))


@pytest.mark.parametrize("repeats", [1, pytest.param(16, marks=large)])
@small
@interpreted
def test_every_code_and_scale_is_dequantised_exactly(target, repeats):
    codes = (torch.arange(448) + torch.arange(64)[:, None]) % 256
    codes = codes.where(codes % 128 != 127, 0).to(torch.uint8).view(torch.float8_e4m3fn)
    exponents = torch.arange(64 * 7).view(1, 64, 7) % 43 - 22
    cache = planar_rows(codes[None], exponents, torch.randn(1, 64, 64).bfloat16())
    indices = int32(torch.arange(target.sized(gpu=43 * repeats, cpu=7))[:, None] % 64)
    q = torch.zeros(len(indices), 8, 512, dtype=torch.bfloat16)
    problem = AttentionProblem(q, *cache, int32([0] * len(q)), indices)
    out, _ = target.attend(problem.paged())
    assert_same("out", out, problem.rows[0, indices.long()].expand_as(out))


@caches
@small
@interpreted
def test_rows_beyond_32_bit_offsets(target, cache):
    check(target, random(2, 8, 20, 30, cache=cache), offset=BEYOND_32_BITS)


@caches
@small
@interpreted
def test_unusual_strides_are_right_or_refused(target, cache):
    problem = random(2, 8, 20, 30, cache=cache)
    layout = problem.paged()
    window = layout.arguments["window"]
    wide = window._replace(block_table=with_row_stride(window.block_table, 3, 0))
    problem.check(target.attend(layout, window=wide))
    moves = [("pages", misaligned), ("block_table", every_other), ("ends", every_other)]
    for name, move in moves:
        with target.may_refuse():
            moved = window._replace(**{name: move(getattr(window, name))})
            problem.check(target.attend(layout, window=moved))


@pytest.mark.parametrize(
    ("options", "page"),
    [
        ({"cache": "bf16", "width": 576}, 64),
        ({"cache": "fp8", "width": 576}, 64),
        ({"cache": "plain", "dtype": torch.float32}, 64),
        ({"cache": "planar"}, 1),
    ],
    ids=str,
)
@small
@interpreted
def test_formats_beyond_v4s_are_right_or_refused(target, options, page):
    with target.may_refuse():
        check(target, random(2, 4, 20, 30, **options), page=page, window_page=page)


def test_torch_compile_traces_a_window_whole(target):
    problem = random(2, 8, 20, 30, cache="planar")
    layout = problem.paged()
    torch.compiler.reset()
    compiled = torch.compile(layout.operator, backend="aot_eager", fullgraph=True)
    problem.check(target.attend(replace(layout, operator=compiled)))


@small
@interpreted
@for_all(7, data=st.data(), heads=sizes(128), cache=one_of("bf16", "planar"))
def test_random_batches(target, data, heads, cache):
    most_queries, longest = target.sized(gpu=(400, 1024), cpu=(3, 200))
    requests = torch.randint(3, (data.draw(st.integers(1, most_queries)),)).sort().values
    k, size = (data.draw(st.integers(1, longest)) for _ in range(2))
    page, window_page = (2 ** data.draw(st.integers(1, 8)) for _ in range(2))
    problem = random(requests, heads, k, size, cache=cache)
    problem.selected.lengths = int32(torch.randint(k + 1, (len(requests),)))
    check(target, problem, page=page, window_page=window_page)

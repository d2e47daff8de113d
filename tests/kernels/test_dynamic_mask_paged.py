"""Decoding with a dynamic mask over pages gives the rows of the packed, causal operator."""

import math

import pytest
import torch

from dsa_kernels import paged_dynamic_mask_attention
from tests.kernels.dynamic_mask_problem import assert_results, make_inputs, oracle
from tests.kernels.pools import BEYOND_32_BITS, int32
from tests.kernels.target import guarded

pytestmark = [pytest.mark.only("reference", "interpreted", "portable"), pytest.mark.interpreted]


def paged(inputs, tokens, page=16, gap=8):
    """Arguments for these tokens' queries. Pages are shuffled, and unused slots would win."""
    bounds = inputs["cu_seqlens"].long()
    request = torch.repeat_interleave(bounds.diff())
    position = torch.arange(len(request)) - bounds[request]
    shape = (len(bounds) - 1, -(-int(bounds.diff().max()) // page))
    table = torch.randperm(math.prod(shape)).view(shape)
    arguments = {"q": inputs["q"][tokens], "keep": inputs["keep"], "block_table": int32(table)}
    for name, poison in ("k", math.nan), ("v", math.nan), ("importance", 9.0):
        rows = inputs[name]
        size = page * rows[0].numel()
        memory = torch.empty(table.numel(), size + gap // rows.element_size(), dtype=rows.dtype)
        pool = memory[:, :size].unflatten(1, (page, *rows.shape[1:])).fill_(poison)
        pool[table[request, position // page], position % page] = rows
        arguments[f"{name}_pages"] = pool
    return arguments | {"requests": int32(request[tokens]), "ends": int32(position[tokens] + 1)}


def attend(target, arguments):
    q = arguments["q"]
    with guarded() as new:
        out, lse = new(q.shape, q.dtype), new(q.shape[:2], torch.float32)
        target.call(paged_dynamic_mask_attention, **arguments, out=out, lse=lse)
    return out, lse


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kind", "tokens", "sizes", "page", "options"),
    [
        ("random", [299], {"heads": (4, 1), "width": 128}, 64, {}),
        ("tied", [0, 298], {"heads": (2, 2), "width": 24}, 16, {"softcap": 2.0}),
        ("special", [149, 150, 299, 300, 305], {"heads": (6, 3)}, 7, {"scale": 0.2}),
        ("rising", [280], {"heads": (20, 1), "width": 256, "dtype": torch.float16}, 1, {}),
    ],
)
def test_pages_give_the_packed_result(target, kind, tokens, sizes, page, options):
    inputs = make_inputs([300, 6], 150, kind=kind, **{"dtype": torch.bfloat16} | sizes)
    for name in "k", "v":
        inputs[name][~(inputs["importance"] > -math.inf)] = math.nan
    results = attend(target, paged(inputs, tokens, page) | options)
    assert_results(results, [x[tokens] for x in oracle(**inputs, **options)])


@pytest.mark.memcheck
def test_missing_requests_and_pages_hide_their_keys(target, monkeypatch):
    monkeypatch.setattr("dsa_kernels.dynamic_mask.paged._SCORE_BYTES", 2 * 48 * 4)  # two rows
    inputs = make_inputs([48], 20, dtype=torch.bfloat16)
    arguments = paged(inputs, [47] * 5)
    arguments["block_table"][0, :2] = int32([3, -1])
    arguments |= {"requests": int32([0, -1, 1, 0, 0]), "ends": int32([48, 48, 48, -2, 10**6])}
    inputs["importance"][:32] = -math.inf
    out, lse = (x[[47] * 5] for x in oracle(**inputs))
    out[1:4], lse[1:4] = 0, -math.inf
    assert_results(attend(target, arguments), (out, lse))


def test_pages_beyond_32_bits(target):
    inputs = make_inputs([40], 30, dtype=torch.bfloat16)
    results = attend(target, paged(inputs, [39], gap=BEYOND_32_BITS // 2))
    assert_results(results, [x[39:] for x in oracle(**inputs)])


@pytest.mark.only("portable")
def test_a_compiled_step_replays_in_a_cuda_graph(target):
    def fresh(tokens):
        inputs = make_inputs([3000, 9], 2048, heads=(8, 2), width=128, dtype=torch.bfloat16)
        return paged(inputs, tokens), [x[tokens] for x in oracle(**inputs)]

    step = torch.compile(paged_dynamic_mask_attention, fullgraph=True, backend="aot_eager")
    captured, _ = fresh([5, 6])
    target.call(step, **captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = target.call(step, **captured)
    arguments, expected = fresh([2999, 3008])
    for name in arguments.keys() - {"keep"}:
        captured[name].copy_(arguments[name])
    graph.replay()
    assert_results(results, expected)


def test_gradients_and_strided_channels_are_refused():
    arguments = paged(make_inputs([9], 4, dtype=torch.float32), [8])
    with pytest.raises(ValueError, match="no gradient"):
        paged_dynamic_mask_attention(**arguments | {"q": arguments["q"].clone().requires_grad_()})
    swapped = arguments["k_pages"].transpose(1, 3)
    with pytest.raises(ValueError, match="last axis"):
        paged_dynamic_mask_attention(**arguments | {"k_pages": swapped})

"""The portable indexer and loss compile for each GPU, fit it, and never depend on a length."""

import contextlib
import math
import re

import pytest
import torch

from dsa_kernels import indexer_loss, indexer_scores, indexer_topk, paged_indexer_topk, top_k
from tests.kernels.compile_cases import integers, matrix
from tests.kernels.determinism import deterministic_algorithms
from tests.kernels.indexer_problem import BF16, FP8
from tests.triton_host import CAPABILITIES, recorded
from tests.triton_host.cards import CARDS, pretending

DTYPES = {"fp8": FP8, "mxfp8": FP8, "bf16": BF16, "fp16": torch.float16}
PORTABLE = {"implementation": "portable"}
STATISTICS = {"return_scores": True, "return_softmax": True, "return_lse": True}


def contiguous(name, heads, tokens=3, keys=300, skipped=0):
    q, rows = (torch.empty(*s, 128, dtype=DTYPES[name]) for s in [(tokens, heads), (keys,)])
    bounds = integers(tokens, skipped=skipped)
    arguments = {"q": q, "keys": rows, "weights": torch.empty(tokens, heads)}
    arguments |= {"starts": bounds, "ends": bounds, **PORTABLE}
    if name == "fp8":
        arguments["key_scales"] = torch.empty(keys)
    if name == "mxfp8":
        arguments["block_scales"] = tuple(x.view(torch.uint8)[..., :4] for x in (q, rows))
    return arguments


def paged(name, heads, tokens=3, pages=4, table=(2, 16), skipped=0):
    width, dtype = (132, torch.uint8) if name == "fp8" else (128, DTYPES[name])
    arguments = {"q": torch.empty(tokens, heads, 128, dtype=DTYPES[name]), **PORTABLE}
    arguments |= {"pages": torch.empty(pages, 64, width, dtype=dtype)}
    arguments |= {"weights": torch.empty(tokens, heads)}
    arguments |= {"block_table": integers(*table, skipped=skipped)}
    return arguments | dict.fromkeys(["requests", "ends"], integers(tokens, skipped=skipped))


def train(form, heads, index_heads, tokens=3, keys=300, k=64):
    shapes = [(tokens, index_heads, 128), (keys, 128), (tokens, heads, 576), (keys, 576)]
    index_q, index_keys, q, kv = (torch.empty(s, dtype=BF16, requires_grad=True) for s in shapes)
    support = {"indices": integers(tokens, k)}
    if form == "dense":
        support = dict.fromkeys(["starts", "ends"], integers(tokens))
    student = (index_q, index_keys, torch.empty(tokens, index_heads))
    with deterministic_algorithms() if form == "deterministic" else contextlib.nullcontext():
        indexer_loss(*student, q, kv, 0.1, **support, **PORTABLE).sum().backward()


def assert_streams_to_tensor_cores(kernel, tiles=1):
    """A load that loses its alignment still compiles, but is no longer fetched ahead."""
    kernel.assert_fits()
    assert re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", kernel.compiled.asm["ptx"])
    copies = r"async_copy_global_to_local .* tensor<\d+x(?:64|128)x!tt.ptr"
    assert len(re.findall(copies, kernel.compiled.asm["ttgir"])) >= 2 * tiles, kernel.name


def order_of_sums(kernel):
    """The layouts that decide how channels and heads are added."""
    ir = kernel.compiled.asm["ttgir"]
    (summed,) = set(re.findall(r"\}\) : \(tensor<\d+x\d+xf32, (#\w+)>\) ->", ir))
    return re.search(rf"^{summed} = (.*)", ir, re.M)[1], set(re.findall(r"kWidth = \d+", ir))


@pytest.mark.parametrize(
    ("capability", "name", "heads"),
    matrix(
        [(80, "fp8", 64), (89, "fp8", 32), (90, "fp8", 64), (100, "bf16", 64), (120, "bf16", 64)],
        *((name, heads) for name in ("fp8", "bf16") for heads in (5, 32, 64, 128)),
        ("fp16", 64),
    ),
)
def test_scoring_fits_and_adds_in_one_order(capability, name, heads):
    with recorded(capability) as kernels:
        indexer_topk(**contiguous(name, heads), k=2048)
        for hint in (None, 1):
            paged_indexer_topk(**paged(name, heads), k=2048, tokens_per_request=hint)
    scorers = [kernel for kernel in kernels if kernel.name == "dsa_score"]
    assert len(scorers) == 3
    for kernel in scorers:
        assert_streams_to_tensor_cores(kernel)
        assert order_of_sums(kernel) == order_of_sums(scorers[0])
        assert not re.search(r"fma\.rn\.f32|\b(add|mul)\.f32", kernel.compiled.asm["ptx"])


@pytest.mark.parametrize(
    ("capability", "heads"), matrix([(80, 64), (100, 64), (120, 32)], (5,), (32,), (64,), (128,))
)
def test_mxfp8_fits_and_uses_block_scaled_products_where_they_exist(capability, heads):
    with recorded(capability) as kernels:
        indexer_scores(**contiguous("mxfp8", heads))
    *widening, scorer, _ = kernels
    assert_streams_to_tensor_cores(scorer)
    assert len(widening) == (capability < 100)
    assert ("block_scale" in scorer.compiled.asm["ptx"]) == (capability >= 100)
    for kernel in widening:
        kernel.assert_fits()


@pytest.mark.parametrize(
    ("capability", "source"),
    matrix([(80, "indexer"), (120, "indexer")], ("indexer",), ("float32",), ("bfloat16",)),
)
def test_selection_fits(capability, source):
    with recorded(capability) as kernels:
        if source == "indexer":
            paged_indexer_topk(**paged("fp8", 64), k=2048, **STATISTICS)
        else:
            top_k(torch.empty(2, 99, dtype=getattr(torch, source)), integers(2), 9, **PORTABLE)
    assert len(kernels) >= 3
    for kernel in kernels:
        if kernel.name != "dsa_score":
            kernel.assert_fits()


@pytest.mark.parametrize(
    ("capability", "form", "heads", "index_heads"),
    matrix(
        [
            (80, "sparse", 128, 64),
            (89, "dense", 16, 64),
            (90, "sparse", 16, 32),
            (100, "dense", 64, 32),
            (120, "deterministic", 128, 64),
        ],
        *(
            (form, *sizes)
            for form in ("sparse", "deterministic", "dense")
            for sizes in [(128, 64), (16, 64), (64, 32), (16, 32), (3, 5)]
        ),
    ),
)
def test_the_loss_fits(capability, form, heads, index_heads):
    with recorded(capability) as kernels:
        train(form, heads, index_heads)
    assert len(kernels) == (7 if form == "dense" else 5)
    for kernel in (kernel for kernel in kernels if kernel.name != "dsa_kl_divergence"):
        assert_streams_to_tensor_cores(kernel, 2 if kernel.name == "dsa_recompute" else 1)


def test_lengths_never_compile_anything_new():
    def run(tokens, keys, k, skipped):
        top_k(torch.empty(tokens, keys), integers(tokens, skipped=skipped), k, **PORTABLE)
        for name in ("fp8", "mxfp8"):
            indexer_topk(**contiguous(name, 16, tokens, keys, skipped), k=k, **STATISTICS)
            indexer_scores(**contiguous(name, 16, tokens, keys, skipped))
        for hint in (None, 1):
            arguments = paged("fp8", 16, tokens, k, (tokens, keys), skipped)
            paged_indexer_topk(**arguments, k=k, tokens_per_request=hint)
        for form in ("sparse", "dense"):
            train(form, 2, 4, tokens, min(keys, 2049), k)

    with recorded(80) as kernels:
        run(2, 40, 8, 0)
        warmed = len(kernels)
        for sizes in [(1, 1, 1, 1), (16, 4096, 2048, 4), (7, 5001, 17, 3), (33, 2**17 + 1, 512, 2)]:
            run(*sizes)
    assert [kernel.name for kernel in kernels[warmed:]] == []


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_one_decoding_request_is_scored_by_the_whole_gpu(capability):
    grids = {}
    card = CARDS[capability]
    with pretending(card, lambda kernel, grid, *_: grids.setdefault(kernel.__name__, grid)):
        arguments = paged("fp8", 64, tokens=1, table=(1, 512))
        paged_indexer_topk(**arguments, k=2048, tokens_per_request=1)
    assert math.prod(grids["dsa_score"]) >= card.multiprocessors
    assert math.prod(grids["dsa_shortlist"]) > 1

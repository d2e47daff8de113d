"""The portable attention kernels compile for each GPU, fit it, and never depend on a length."""

import re
from itertools import product

import pytest
import torch

from dsa_kernels import Window, paged_sparse_attention, sparse_attention
from dsa_kernels.attention.portable import tiles
from tests.kernels.compile_cases import integers, matrix
from tests.kernels.determinism import deterministic_algorithms
from tests.triton_host import recorded

# Each has the rows' type and width, the queries' width, and whether there is a window.
FORMATS = {
    "bf16": (torch.bfloat16, 576, 576, False),
    "fp8": (torch.uint8, 656, 576, False),
    "fp8-no-rope": (torch.uint8, 656, 512, False),
    "v4-bf16": (torch.bfloat16, 512, 512, True),
    "v4-planar": (torch.uint8, 584, 512, True),
}
USUAL_FORWARD = [
    (80, "bf16", 16),
    (80, "fp8", 16),
    (80, "v4-planar", 64),
    (89, "bf16", 16),
    (89, "v4-planar", 16),
    (90, "bf16", 64),
    (100, "fp8", 64),
    (120, "v4-bf16", 16),
]
USUAL_BACKWARD = [
    (80, "bf16", True),
    (89, "bf16", False),
    (90, "v4-bf16", False),
    (100, "bf16", True),
    (120, "bf16", False),
]


def decode(name, heads, *, tokens=1, k=2048, pages=4, table=(1, 16), skipped=0):
    dtype, width, query_width, has_window = FORMATS[name]
    cache, block_table = (
        torch.empty(pages, 64, width, dtype=dtype),
        integers(*table, skipped=skipped),
    )
    per_token = integers(tokens, skipped=skipped)
    paged_sparse_attention(
        torch.empty(tokens, heads, query_width, dtype=torch.bfloat16),
        *(cache, integers(tokens, k, skipped=skipped), 0.1, block_table, per_token),
        lengths=per_token,
        sink=torch.empty(heads),
        window=Window(cache[:, :32], block_table, per_token, k // 4 + 1) if has_window else None,
        implementation="portable",
    )


def train(name, *, tokens=1, k=2048, rows=64):
    dtype, width, query_width, _ = FORMATS[name]
    q = torch.empty(tokens, 64, query_width, dtype=torch.bfloat16, requires_grad=True)
    inputs = (q, torch.empty(rows, width, dtype=dtype), integers(tokens, k), 0.1)
    out, _ = sparse_attention(*inputs, sink=torch.empty(64), implementation="portable")
    out.backward(torch.empty_like(out))


@pytest.mark.parametrize(
    ("capability", "name", "heads"), matrix(USUAL_FORWARD, *product(FORMATS, (16, 64)))
)
def test_forward_kernels_fit(capability, name, heads):
    with recorded(capability) as kernels:
        decode(name, heads)
    attend, combine = kernels
    attend.assert_fits(most_spilled=64)
    combine.assert_fits(most_spilled=0)

    is_fp8, card = FORMATS[name][0] == torch.uint8, attend.card
    resident = tiles.for_forward(card, heads, is_fp8).resident(card)
    assert resident * attend.usage["shared"] <= card.shared_bytes
    ptx = attend.compiled.asm["ptx"]
    assert not re.search(r"ld\.global\S*\.b(8|16)\b", ptx), "rows are not read 16 bytes at a time"
    assert is_fp8 or ptx.count("cp.async.cg") >= 32, "the rows' loads are not pipelined"
    assert ("cvt.rn.f16x2.e4m3x2" in ptx) == (is_fp8 and card.has_fp8)


@pytest.mark.parametrize(
    ("capability", "name", "deterministic"),
    matrix(USUAL_BACKWARD, *product(("bf16", "v4-bf16", "fp8"), (False, True))),
)
def test_backward_kernels_fit(capability, name, deterministic):
    with recorded(capability) as kernels, deterministic_algorithms(deterministic):
        train(name)
    backward = [kernel for kernel in kernels if "backward" in kernel.name]
    assert len(backward) == (1 if name == "fp8" else 2)
    for kernel in backward:
        kernel.assert_fits(most_spilled=64)


@pytest.mark.parametrize("name", ["fp8", "v4-planar"])
def test_sizes_and_slices_never_compile_a_forward_kernel(name):
    with recorded(80) as kernels:
        for trial, size in enumerate([1, 2, 3, 16, 17, 48, 255, 600]):
            sizes = {"tokens": size, "k": 2048 // size, "pages": size, "table": (size, 601 - size)}
            decode(name, 1 + size % 16, **sizes, skipped=trial)
    assert [kernel.name for kernel in kernels] == ["dsa_attend", "dsa_combine"]


def test_sizes_never_compile_a_backward_kernel():
    with recorded(80) as kernels:
        for size in (1, 2, 16, 33, 300):
            train("bf16", tokens=size, k=2048 // size, rows=size)
    assert len(kernels) == 4

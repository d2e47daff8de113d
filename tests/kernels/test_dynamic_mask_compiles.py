"""The dynamic mask kernels fit each card, and lengths never compile them again."""

import pytest
import torch

from dsa_kernels import dense_dynamic_mask_attention, dynamic_mask_attention
from dsa_kernels.dynamic_mask.call import MaskCall, PagedCall
from dsa_kernels.dynamic_mask.portable import launch as portable
from dsa_kernels.runtime.checks import out_and_lse
from tests.kernels.dynamic_mask_problem import make_inputs
from tests.kernels.pools import int32
from tests.triton_host import recorded


def train(lengths, keep, width=128, **options):
    inputs = make_inputs(lengths, keep, heads=(4, 1), width=width, dtype=torch.bfloat16)
    inputs["q"].requires_grad_()
    out, _ = dynamic_mask_attention(**inputs, **options, implementation="portable")
    out.backward(torch.empty_like(out))


def train_densely(**options):
    q = torch.empty(1, 40, 2, 256, dtype=torch.float16, requires_grad=True)
    inputs = q, q, q, q.new_ones(1, 2, 40, 40), q.new_ones(1, 2, 40, 40)
    out, _ = dense_dynamic_mask_attention(*inputs, **options, implementation="portable")
    out.backward(torch.empty_like(out))


def decode(tokens, pages, keep, width=128):
    q = torch.empty(tokens, 8, width, dtype=torch.bfloat16)
    pool, importance = q.new_empty(pages, 64, 2, width), torch.empty(pages, 64, 2)
    rows = int32([0] * tokens)
    call = PagedCall(q, pool, pool, importance, int32([range(pages)]), rows, rows, 0.1, 0.0)
    portable.gather_importance(call)
    portable.attend_pages(call, rows.new_empty(tokens, 2, keep), *out_and_lse(q))


def test_lengths_batches_and_keep_compile_nothing_new():
    with recorded(90) as kernels:
        train([300], 100)
        decode(1, 4, 128)
        assert len(kernels) == 7
        for lengths, keep in ([1], 1), ([16, 0, 48], 16), ([129, 7], 4096):
            train(lengths, keep)
            decode(len(lengths), sum(lengths), 127 + keep)
    assert len(kernels) == 7


@pytest.mark.parametrize("mask", ["causal", "whole", "dense"])
def test_no_launch_reads_a_value_on_the_host(mask):
    with recorded(90) as kernels, torch.device("meta"):
        q, lse = torch.empty(300, 1, 16, dtype=torch.bfloat16), torch.empty(300, 1)
        bias = torch.empty((1, 300, 150) if mask == "dense" else (1, 300))
        bounds = None if mask == "dense" else torch.tensor([0, 150, 300])
        call = MaskCall(q, q, q, bias, bounds, None, 100, mask == "causal", 1.0, 0.0, 0.0)
        portable.attend(call, q, lse)
        portable.backward(call, q, lse, q, lse)
        decode(1, 4, 128)
    names = {kernel.name for kernel in kernels}
    assert {"dsa_mask_attend", "dsa_mask_backward_dkv", "dsa_combine"} <= names


def test_the_benchmarks_shape_gathers_asynchronously_into_hoppers_matrix_products():
    with recorded(90) as kernels:
        train([300], 100)
        decode(1, 4, 128)
    for kernel in kernels:
        kernel.assert_fits()
    for kernel in kernels[1:4]:
        assert "wgmma.mma_async" in kernel.compiled.asm["ptx"]
        assert "cp.async.cg" in kernel.compiled.asm["ptx"]


def test_the_widest_heads_fit_the_smallest_card_with_every_option():
    with recorded(89) as kernels:
        train_densely(softcap=30.0, dropout=0.1)
        decode(1, 4, 128, width=256)
    for kernel in kernels:
        kernel.assert_fits()

"""For the models that select blocks: what compiles, and when, shown without a GPU."""

import random

import pytest
import torch

from dsa_backend.serving import open_block, pages
from dsa_backend.serving.best_blocks import best_blocks
from dsa_backend.serving.gate import apply_gate
from dsa_backend.vllm.blocks.warm_up import BlockedLayer
from dsa_backend.vllm.kernels import launch_every_variant, take_over
from dsa_kernels import Selection, paged_gqa_sparse_attention, paged_indexer_topk
from dsa_kernels.jit import compile_cache, driver
from tests.triton_host import CAPABILITIES, recorded

CPU = torch.device("cpu")
LAYERS = {
    "minimax": BlockedLayer(None, 64, 4, 128, 16, 128, fp8_cache=False),
    "minimax_rank_fp8": BlockedLayer(None, 8, 1, 128, 16, 128, fp8_cache=True),
    "qwen": BlockedLayer(4, 16, 2, 256, 512, 4, fp8_cache=False),
    "qwen_rank_fp8": BlockedLayer(4, 4, 1, 256, 512, 4, fp8_cache=True),
}


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("name", LAYERS)
def test_no_step_needs_a_kernel_that_the_warm_up_missed(name, capability):
    draw = random.Random(capability)
    with recorded(capability) as kernels:
        launch_every_variant(CPU, LAYERS[name])
        LAYERS[name].launch_helpers(CPU)
        warmed = len(kernels)
        for tokens in (1, 2, 16, 700, *draw.sample(range(3, 600), 6)):
            serve_a_segment(LAYERS[name], tokens, draw, "portable")
    assert warmed >= 3
    assert not [kernel.name for kernel in kernels[warmed:]]


@pytest.mark.rare_variant
@pytest.mark.parametrize("name", ["minimax", "qwen"])
def test_the_kernels_fit_the_smallest_card(name):
    with recorded(89) as kernels:
        serve_a_segment(LAYERS[name], 600, random.Random(0), "portable")
    assert len(kernels) >= 2
    for kernel in kernels:
        kernel.assert_fits()


@pytest.mark.parametrize("name", LAYERS)
def test_the_hopper_kernels_take_the_same_steps_with_what_was_preloaded(monkeypatch, name):
    loaded, launched, draw = set(), set(), random.Random(0)
    monkeypatch.setattr(driver, "can_implement", lambda device: True)
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(compile_cache, "ensure", lambda variant: variant)
    monkeypatch.setattr(driver, "load", lambda variant, device: loaded.add(variant))
    monkeypatch.setattr(driver, "run", lambda variant, *_: launched.add(variant))
    take_over.__wrapped__(torch.device("cuda:0"), "sm90", LAYERS[name])
    with recorded(90):
        for tokens in (1, 2, 16, 700, *draw.sample(range(3, 600), 20)):
            serve_a_segment(LAYERS[name], tokens, draw, "sm90")
    assert len(launched) >= 4
    assert launched <= loaded


def test_pages_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="do not divide into pages of 4 rows"):
        pages.subdivided(torch.empty(3, 12, 16)[:, :10], 4)


def serve_a_segment(layer, tokens, draw, implementation):
    """Call the operators as a step does, on slices of buffers and on parts of vLLM's pages."""
    first, parts = draw.randrange(40), draw.choice([2, 9])

    def rows(*shape, dtype=torch.int32):
        return torch.empty(first + tokens, *shape, dtype=dtype)[first:]

    def paged(size, *row, dtype):
        pool = torch.empty(3, (parts + 2) * size, *row, dtype=dtype)[:, : parts * size]
        table = torch.empty(60, 40, dtype=torch.int32)[first:, : draw.choice([1, 16, 37])]
        table = table[: draw.choice([1, 16])]
        return pages.subdivided(pool, size), pages.subdivided_table(table, pool, size)

    lists, q = rows(layer.kv_heads, layer.k), rows(layer.heads, layer.width, dtype=torch.bfloat16)
    if layer.index_heads is None:
        scores = torch.empty(layer.kv_heads, tokens, draw.choice([1, 16, 37]))
        best_blocks(scores, rows(), draw.choice([1, 2]), layer.block, lists.transpose(0, 1))
    else:
        keys, table = paged(128 // layer.block, 128, dtype=torch.bfloat16)
        paged_indexer_topk(
            *(rows(layer.index_heads, 128, dtype=torch.bfloat16), keys),
            *(torch.empty(tokens, layer.index_heads), table, rows(), rows(), layer.k),
            max_keys=draw.choice([None, 1, 37]),
            tokens_per_request=draw.choice([None, 1, 2, 3]),
            out=Selection(rows(layer.k)),
            implementation=implementation,
        )
        open_block.prepend(rows(layer.k), rows(dtype=torch.int64), layer.block)
        apply_gate(torch.empty_like(q), torch.empty_like(q))
        lists = rows(layer.k + 1)
    dtype = torch.float8_e4m3fn if layer.fp8_cache else torch.bfloat16
    cache, table = paged(128, layer.kv_heads, 2 * layer.width, dtype=dtype)
    scale = torch.empty(()) if layer.fp8_cache else None
    paged_gqa_sparse_attention(
        *(q, *cache.chunk(2, dim=3), lists, 0.1, table, rows()),
        lengths=rows(),
        block=layer.block,
        ends=rows(),
        k_scale=scale,
        v_scale=scale,
        implementation=implementation,
    )

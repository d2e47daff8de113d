"""What can be shown of start-up on a GPU without one: what compiles, and when."""

import importlib.util
import json
import random

import pytest
import torch

from dsa_backend.serving.pages import subdivided
from dsa_backend.vllm.kernels import launch_every_variant, take_over
from dsa_backend.vllm.warm_up import GroupedLayer, Layer
from dsa_kernels import (
    Selection,
    Window,
    paged_gqa_sparse_attention,
    paged_indexer_topk,
    paged_sparse_attention,
)
from dsa_kernels.jit import compile_cache, driver
from tests.backend.vllm import jobs
from tests.triton_host import CAPABILITIES, recorded

LAYERS = {
    "v32": Layer(64, 16, 2048, fp8_cache=False),
    "glm_fp8": Layer(32, 8, 2048, fp8_cache=True),
    "hunyuan": Layer(16, 32, 2048, fp8_cache=True, has_sink=True),
    "v4": Layer(64, 64, 512, fp8_cache=True, has_sink=True, window=128, rope=False),
    "v4_sharded": Layer(64, 8, 512, fp8_cache=True, has_sink=True, window=128, rope=False),
    "pooled": Layer(16, 8, 2176, fp8_cache=False, rope=False, pools=512),
    "pooled_fp8": Layer(32, 64, 2176, fp8_cache=True, rope=False, pools=128),
    "qwen3": GroupedLayer(8, 32, 8, 128, 2048, fp8_cache=False),
    "smollm2_fp8": GroupedLayer(8, 9, 3, 64, 512, fp8_cache=True),
}
MODES = [*((name, False) for name in LAYERS), ("v32", True), ("glm_fp8", True), ("qwen3", True)]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_our_fp8_writers_compile_for_sm80_and_write_the_same_bytes(tmp_path):
    environment = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    arguments = ["-m", "tests.backend.vllm.sm80_writers"]
    process = jobs.Process(arguments, tmp_path / "log.txt", 900, environment)
    try:
        assert process.succeeds(), jobs.tail(process.log)
    finally:
        process.stop()
    (report,) = [json.loads(x) for x in process.log.read_text().splitlines() if x.startswith("{")]
    assert len(report) == 4
    for name, result in report.items():
        assert "fp8e4nv not supported" in result["stock_error"], name
        assert (result["error"], result["different_bytes"]) == (None, 0), name


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(("name", "invariant"), MODES)
def test_no_step_needs_a_kernel_that_the_warm_up_missed(name, invariant, capability):
    draw = random.Random(capability)
    with recorded(capability) as kernels:
        launch_every_variant(torch.device("cpu"), LAYERS[name], invariant)
        warmed = len(kernels)
        for tokens in (1, 2, 16, 3000, *draw.sample(range(3, 600), 6)):
            serve_a_segment(LAYERS[name], tokens, draw, invariant)
    assert warmed >= 4
    assert not [kernel.name for kernel in kernels[warmed:]]


@pytest.mark.parametrize(("name", "invariant"), MODES)
def test_the_hopper_kernels_take_the_same_steps_with_what_was_preloaded(
    monkeypatch, name, invariant
):
    loaded, launched, draw = set(), set(), random.Random(0)
    monkeypatch.setattr(driver, "can_implement", lambda device: True)
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(compile_cache, "ensure", lambda variant: variant)
    monkeypatch.setattr(driver, "load", lambda variant, device: loaded.add(variant))
    monkeypatch.setattr(driver, "run", lambda variant, *_: launched.add(variant))
    take_over.__wrapped__(torch.device("cuda:0"), "sm90", LAYERS[name])
    for tokens in (1, 2, 16, 3000, *draw.sample(range(3, 600), 20)):
        serve_a_segment(LAYERS[name], tokens, draw, invariant, "sm90")
    assert len(launched) >= 4
    assert launched <= loaded


def serve_a_segment(layer, tokens, draw, invariant, implementation="portable"):
    """Call the operators as a step does, on slices of buffers and on pages in vLLM's layouts."""
    first, width = draw.randrange(40), draw.choice([1, 16, 37, 512])

    def rows(*shape, dtype=torch.int32):
        return torch.empty(first + tokens, *shape, dtype=dtype)[first:]

    def pages(size, row, dtype=torch.uint8):
        is_v4 = getattr(layer, "window", 0)  # which packs its layers' pages together
        stride = 576 * 203 if is_v4 else size * row
        count = draw.choice([2, 16, 33])
        return torch.empty(count * stride, dtype=dtype).as_strided(
            (count, size, row), (stride, row, 1)
        )

    table = torch.empty(40, width + draw.choice([0, 3]), dtype=torch.int32)
    table = table[first : first + draw.choice([1, 16]), :width]
    indices, pools = rows(layer.k), getattr(layer, "pools", 0)
    padded = max(layer.index_heads, 32 if pools else 0)
    paged_indexer_topk(
        rows(padded, 128, dtype=torch.float8_e4m3fn)[:, : layer.index_heads],
        pages(draw.choice([32, 64]) if pools else 64, 132),
        rows(padded, dtype=torch.float32)[:, : layer.index_heads],
        *(table, rows(), rows(), pools or layer.k),
        max_keys=draw.choice([1, 64 * width]),
        tokens_per_request=draw.choice([None, 1, 2, 3]),
        out=Selection(rows(pools) if pools else indices),
        implementation=implementation,
    )

    if isinstance(layer, GroupedLayer):
        dtype = torch.float8_e4m3fn if layer.fp8_cache else torch.bfloat16
        cache = pages(64, 2 * layer.kv_heads * layer.width, dtype)
        cache = cache.unflatten(2, (layer.kv_heads, -1))
        q = rows(layer.heads + draw.choice([0, 6]), layer.width, dtype=torch.bfloat16)
        scale = torch.empty(()) if layer.fp8_cache else None
        options = {"k_scale": scale, "v_scale": scale, "implementation": implementation}
        options["batch_invariant"] = invariant
        for lists in (indices, indices[0].expand(tokens, -1)):
            inputs = (q[:, : layer.heads], *cache.chunk(2, dim=3), lists, 0.1, table, rows())
            paged_gqa_sparse_attention(*inputs, lengths=rows(), **options)
        return
    sink = torch.empty(layer.heads) if layer.has_sink else None
    options = {"lengths": rows(), "sink": sink, "implementation": implementation}
    options["batch_invariant"] = invariant
    if layer.window:
        q = rows(layer.heads, 512, dtype=torch.bfloat16)
        options["window"] = Window(pages(64, 584), table, rows(), layer.window)
        all_keys = torch.empty(draw.choice([1, 16, 77]), dtype=torch.int32).expand(tokens, -1)
        for size, lists in ((64, indices), (2, all_keys), (64, all_keys[:, :0])):
            paged_sparse_attention(q, pages(size, 584), lists, 0.1, table, rows(), **options)
        return
    if not layer.rope:
        blocks = pages(192, 656) if layer.fp8_cache else pages(192, 512, torch.bfloat16)
        cache = subdivided(blocks, 64)
        q = rows(layer.heads, 512, dtype=torch.bfloat16)
        paged_sparse_attention(q, cache, indices, 0.1, table, rows(), **options)
        return
    cache = pages(64, 656) if layer.fp8_cache else pages(64, 576, torch.bfloat16)
    latent = torch.empty(layer.heads, tokens, 512, dtype=torch.bfloat16).transpose(0, 1)
    pair = (latent, rows(layer.heads, 64, dtype=torch.bfloat16))
    for q in (pair, rows(layer.heads, 576, dtype=torch.bfloat16)):
        paged_sparse_attention(q, cache, indices, 0.1, table, rows(), **options)
